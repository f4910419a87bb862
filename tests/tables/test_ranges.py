import pytest

from jaxemu import Range, Space
from jaxemu.tables.ranges import read_ranges

FULL = """
[parameters]
w_0 = [-1.3, -0.7]
w_a = { range = [-2.5, -0.4], transform = 0.25, plus = { w_0 = 1 } }
"<b>x; rm" = { min = 0, max = 1, unit = "eV" }

[parameters.mass]
low = 1e12
high = 1e15
transform = "log"

[fixed]
h = "cmb"
"""


@pytest.mark.parametrize("text", [FULL, "\ufeff" + FULL.replace("\n", "\r\n")])
def test_every_way_to_write_a_range(tmp_path, text):
    (path := tmp_path / "ranges.toml").write_bytes(text.encode())
    space, fixed = read_ranges(path)
    assert fixed == {"h": "cmb"}
    assert space == Space(
        {
            "w_0": (-1.3, -0.7),
            "w_a": Range(-2.5, -0.4, 0.25, {"w_0": 1}),
            "<b>x; rm": Range(0, 1, unit="eV"),
            "mass": Range(1e12, 1e15, "log"),
        }
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "give each parameter"),
        ("a: [0, 1]", "not TOML"),
        ("a = 0.5", r"under \[fixed\]"),
        ("a = [1, 0]", "Parameter a: .*low < high"),
        ("a = [0, 1, 2]", "not a range"),
        ('a = ["0", "1"]', "not a range"),
        ("a = {range = [0, 1], log = true}", "unknown key 'log'"),
        ("a = {range = [0, 1], transform = 'log'}", "exclude zero"),
        ("a = [0, 1]\n[fixed]\na = 1", "both varied and fixed"),
        ("a = [0, 1]\n[fixed]\nh = '0.7'", "without quotes"),
        ("b = [0, 1]\n[parameters]\na = [0, 1]", "b must stand under"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "ranges.toml").write_text(text)
    with pytest.raises(ValueError, match=f"ranges.toml.*{message}"):
        read_ranges(path)
