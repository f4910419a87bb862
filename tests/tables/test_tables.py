import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table as AstropyTable
from hypothesis import given
from hypothesis import strategies as st

from jaxemu.tables.read import Table, read_design, read_output
from jaxemu.tables.write import BlockTable, write_table

NAMES = ("omega_m", "w_0")
THETA = np.array([[0.12, -1.25], [0.135, -1.0], [0.15, -0.75]])
COLUMNS = dict(zip(NAMES, THETA.T, strict=True))
PLAIN = "omega_m,w_0\n0.12,-1.25\n0.135,-1.0\n0.15,-0.75\n"
K_AND_P = {"k": [1, 3], "P": [2, 4]}
SUFFIXES = [".csv", ".txt", ".ecsv", ".fits", ".h5", ".npz"]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.upper(),
        PLAIN.replace("\n", "\n\n,\n"),
        PLAIN.replace("\n", ",\n"),
        PLAIN.replace("-", "\N{MINUS SIGN}"),
        PLAIN.replace("0.12", "1.2D-1"),
        "Design for omega_m, 2009\n" + PLAIN,
        "2009,\n" + PLAIN,
        PLAIN.replace("-1.0", "-1.0  # the fiducial, for now"),
        "omega_m,w_0,0.1,0.2,0.3\n0.12,-1.25,1,2,3\n0.135,-1,1,2,3\n0.15,-0.75,1,2,3\n",
        '"omega_m" "w_0"\n"1" 0.12 -1.25\n"2" 0.135 -1\n"3" 0.15 -0.75\n',
        "omega_m w_0\n1 0.12 -1.25\n2 0.135 -1\n3 0.15 -0.75\n",
        "sep=;\n" + PLAIN.replace(",", ";"),
        "# a note\n# " + PLAIN.replace(",", "   ") + "# the end\n",
        "# omega_m,w_0\n# [1] [1]\n0.12 -1.25\n0.135 -1.0\n0.15 -0.75",
        '"omega_m","w_0"\n"0,12","-1,25"\n"0,135","-1"\n"0,15","-0,75"\n',
        ',w_0,note,omega_m\n0,-1.25,low,0.12\n1,-1,,0.135\n2,-.75,"a, b",15e-2\n',
    ],
)
def test_a_design_as_people_save_it(saved, text):
    np.testing.assert_array_equal(read_design(saved(text), NAMES), THETA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("omega_m,w_0\n", "no rows"),
        (PLAIN.partition("\n")[2], "no header"),
        (PLAIN.replace("w_0", "w0"), "no column 'w_0'. If 'w0'"),
        (PLAIN.replace("omega", "Omega"), "If 'Omega_m' is the same quantity"),
        (PLAIN.replace("0.12", "O.12"), "line 2, column omega_m: 'O.12' is not a number"),
        (PLAIN.replace("0.12,-1.25", "n/a,n/a"), "line 2"),
        (PLAIN.replace("0.135", "#DIV/0!"), "line 3, column omega_m: '#DIV/0!'"),
        (PLAIN.replace("-1.0", ""), "line 3, column w_0: row 1 .* has no value"),
        (PLAIN.replace("0.15", "\nNA"), "line 5, column omega_m: row 2 .* has no value"),
        (PLAIN.replace("0.135,", ""), "line 3: expected 2 cells and found 1"),
        (PLAIN + "Made by a script\n", "line 5"),
        ("omega_m,w_0,W_0,w_0\n1,2,3,4\n", "2 columns called w_0"),
        ("omega_m;w_0\n1,250;2\n1,500;3\n", "decimals or thousands"),
    ],
)
def test_an_unclear_table_names_the_cause(saved, text, message):
    with pytest.raises(ValueError, match=message):
        read_design(saved(text), NAMES)


def test_other_encodings_are_named(saved):
    with pytest.raises(ValueError, match="UTF-8"):
        read_design(saved(PLAIN, "utf-16"), NAMES)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_back_every_bit_and_any_name(tmp_path, suffix):
    names = ["<b>x; rm", "a,b", "=1+1"]
    theta = np.random.default_rng(0).normal(size=(5, 3)) * [1e-9, 1, 1e15]
    write_table(path := tmp_path / f"design{suffix}", dict(zip(names, theta.T, strict=True)))
    np.testing.assert_array_equal(read_design(path, names[::-1]), theta[:, ::-1])


@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=6),
    st.integers(1, 3),
    st.sampled_from(SUFFIXES[:2]),
)
def test_any_small_text_table_survives(tmp_path_factory, values, width, suffix):
    path = tmp_path_factory.mktemp("any") / f"design{suffix}"
    columns = {f"p {i}": np.array(values) for i in range(width)}
    write_table(path, columns)
    assert read_design(path, list(columns)).T.tolist() == [values] * width


def test_tables_that_other_libraries_wrote(tmp_path):
    table = AstropyTable(COLUMNS)
    table.write(tmp_path / "a.fits")
    table.write(tmp_path / "b.ecsv")
    table.write(tmp_path / "c.hdf5", path="data")
    np.save(tmp_path / "d.npy", table.as_array())
    np.savez(tmp_path / "e.npz", names=NAMES[::-1], theta=THETA[:, ::-1], unread=np.array([{}]))
    np.savetxt(tmp_path / "f.dat", THETA, header=" ".join(NAMES))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_design(path, NAMES), THETA)


def test_blocks_are_read_by_other_libraries(tmp_path):
    y, k = np.arange(30, dtype=np.float32).reshape(5, 2, 3) / 7, np.array([0.1, 0.2, 0.3])
    for suffix in SUFFIXES:
        blocks = ({"a": np.arange(5.0)[rows], "y": y[rows]} for rows in (slice(2), slice(2, 5)))
        BlockTable(blocks, {"k": k}).write(tmp_path / f"t{suffix}")
    with np.load(tmp_path / "t.npz") as npz, h5py.File(tmp_path / "t.h5") as hdf5:
        for file in (npz, hdf5):
            np.testing.assert_array_equal(file["y"], y)
            np.testing.assert_array_equal(file["k"], k)
    np.testing.assert_array_equal(fits.getdata(tmp_path / "t.fits", -1)["y"], y)
    np.testing.assert_array_equal(fits.getdata(tmp_path / "t.fits", "k"), k)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "t.txt", "f4")[:, 1:], y.reshape(5, 6))
    ecsv = AstropyTable.read(tmp_path / "t.ecsv")
    np.testing.assert_array_equal(np.float32(ecsv["y[1,2]"]), y[:, 1, 2])
    assert ecsv.meta["k"] == k.tolist()


@pytest.mark.parametrize("suffix", [".fits", ".h5", ".npz"])
def test_a_file_cut_short_is_named(tmp_path, suffix):
    write_table(path := tmp_path / f"t{suffix}", {name: np.ones(2000) for name in NAMES})
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(ValueError, match="cannot be read"):
        read_design(path, NAMES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3.5\n", [3.5]),
        ("1 2 3\n", [1, 2, 3]),
        ("Finished in good time\n1\n2\n", [1, 2]),
        ("# from the first run\n1 2\n3 4\n", [[1, 2], [3, 4]]),
        ("# a run\n# k P\n1 2\n3 4\n", {"k": [1, 3], "P": [2, 4]}),
        ("run,0.1,0.2\n0,5,6\n1,7,8\n", {"run": [0, 1], "0.1": [5, 7], "0.2": [6, 8]}),
        (",0,1\n0,5,6\n1,7,8\n", {"": [0, 1], "0": [5, 7], "1": [6, 8]}),
        ("# k P\n# [1/Mpc] [Mpc^3]\n1 2\n3 4\n", {"k": [1, 3], "P": [2, 4]}),
        ("PK,k,note\n1,2,\n3,4,\n", {"PK": [1, 3], "k": [2, 4]}),
        ("1,2,\n3,4,\n", [[1, 2], [3, 4]]),
        ("0,1,2\n0.5,5.0,7\n0.25,6.0,8\n", [[0.5, 5, 7], [0.25, 6, 8]]),
        (",0\n1,0.5\n0,0.25\n", {"": [1, 0], "0": [0.5, 0.25]}),
        ("0\n0.5\n1\n", [0, 0.5, 1]),
        (",0.1,0.2\n0,5,6\n1,7,8\n", {"": [0, 1], "0.1": [5, 7], "0.2": [6, 8]}),
        ("mass P\n# first run\n1 2\n3 4\n", {"mass": [1, 3], "P": [2, 4]}),
        ("2\n1 0.5\n2 0.25\n", [[1, 0.5], [2, 0.25]]),
        ("0\n5\n6\n", [0, 5, 6]),
        ("0.0\n0.5\n", [0, 0.5]),
        ("# y\n0\n0.5\n", {"y": [0, 0.5]}),
        ("y\n1,5\n2\n-3,25\n", {"y": [1.5, 2, -3.25]}),
        ("bin,count\n1,5\n2,25\n", {"bin": [1, 2], "count": [5, 25]}),
        ("# bin count\n1,5\n2,25\n", {"bin": [1, 2], "count": [5, 25]}),
        ('"k" "P"\n"1" 1 2\n"2" 3 4\n', K_AND_P),
        ('"k","P"\n"low",1,2\n"high",3,4\n', K_AND_P),
        ('"P"\n"1" 2\n"2" 4\n', {"P": [2, 4]}),
        ("# k P\n# h/Mpc (Mpc/h)^3\n1 2\n3 4\n", K_AND_P),
        ("# k P\n# linear theory\n1 2\n3 4\n", K_AND_P),
        ("k,P\n1/Mpc,-\n1,2\n3,4\n", K_AND_P),
        ("mass,P\n# first run\n1,2\n3,4\n", {"mass": [1, 3], "P": [2, 4]}),
        ("# P(k) at z=0\n#    1:k (h/Mpc)   2:P (Mpc/h)^3  \n1 2\n3 4\n", K_AND_P),
        ("# 1:z  2:proper time [Gyr]\n1 2\n3 4\n", {"z": [1, 3], "proper time": [2, 4]}),
        ("# Columns: k [h / Mpc] P [(Mpc/h)^3]\n1 2\n3 4\n", K_AND_P),
        ("# Source: Gadget\n1 2\n3 4\n", [[1, 2], [3, 4]]),
        ("k,P\n-,-\n1,2\n3,4\n", K_AND_P),
        ("model,0.1,0.2\nM1,5,\nM2,7,8\n", {"0.1": [5, 7], "0.2": [np.nan, 8]}),
        ("k,P,hash\n1,2,1a\n3,4,2f\n", K_AND_P),
        ("k\tP\n1\t\t2\n3\t\t4\n", K_AND_P),
        ("\t1\t2\n\t3\t4\n", [[1, 2], [3, 4]]),
        ("1\n2\n\n3\n4\n\n", [1, 2, 3, 4]),
        ("y\nNA\n1.5\n2.5\n", {"y": [np.nan, 1.5, 2.5]}),
        ('y\n1.5\n""\n2.5\n', {"y": [1.5, np.nan, 2.5]}),
        ("k,P\n1,\n3,\n", {"k": [1, 3], "P": [np.nan, np.nan]}),
        ("1.5,2,,\n", [1.5, 2, np.nan, np.nan]),
        (
            "1.5,,,\n2.5,,,\n3.5,4,5,\n",
            [[1.5, *[np.nan] * 3], [2.5, *[np.nan] * 3], [3.5, 4, 5, np.nan]],
        ),
        ("2\n1.5 2.5 0.1-100\n3.5 4.5 2.0+100\n", [[1.5, 2.5, 1e-101], [3.5, 4.5, 2e100]]),
    ],
)
def test_the_output_of_one_run(saved, text, expected):
    output = read_output(saved(text))
    if "Finished" in text:
        (output,) = output.values()
    np.testing.assert_equal(output, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0\n0.1\n0.2\n", "line 1: '0' may be data, or the header that pandas"),
        ("0,1\n0.1,5\n0.2,6\n", "line 1: '0,1' may be data"),
        ("0,1,2\n4,5,6\n", "line 1: '0,1,2' may be data"),
        ("1,5\n2,25\n", "line 1: '1,5' may be two numbers, or one with a decimal comma"),
        ("y\n1,250\n2,500\n", "decimals or thousands"),
        ("k P\n1 0.1 5\n2 0.2 6\n", "line 1: this may be a title, or a header"),
        ("1.0E-04-4.0E+02\n1.0E-3 3.0E3\n2.0E-3 3.0E3\n", "line 1: expected 2 cells"),
        ("0.00011234.5678\n0.001 300.0\n0.002 200.0\n", "line 1: expected 2 cells"),
        ("0.1 0.2-0.3-0.4\n0.5 0.6 0.7 0.8\n0.5 0.6 0.7 0.9\n", "line 1: expected 4 cells"),
        (" k P\n0 0.1 5\n1 0.2 6\n", "line 1: this may be a title, or a header"),
        ("0.1-Infinity\n1.0 2.0\n1.0 2.0\n", "line 1: expected 2 cells"),
        ("********\n1.5\n2.5\n", "line 1, column 1"),
        ("y\n#DIV/0!\n1.5\n2.5\n", "line 2, column y"),
        ("y\nabout 0.5\n1.5\n2.5\n", "line 2: expected 1 cells"),
        ("y\n1.5\n\n2.5\n3.5\n", "line 3: this empty row may stand for missing values"),
        ("a,b\n5,1\n,\n2,2\n7,3\n", "line 3: this empty row may stand"),
        ("1.5 2.5 3.5\n1.5     3.5\n1.5 2.5 3.5\n", "line 2: .* unclear which are missing"),
        ("k,P\n0.1,5 Mpc^3\n0.2,6 Mpc^3\n", "line 2, column P: .* Write the unit once"),
        ("k P\n0.1 5kpc\n0.2 6Mpc\n", "line 2, column P"),
        ("k,P\n0.1,5%\n0.2,\n0.3,6%\n", "line 2, column P"),
    ],
)
def test_an_unclear_or_damaged_output_is_refused_with_its_line(saved, text, message):
    with pytest.raises(ValueError, match=message):
        read_output(saved(text))


@pytest.mark.parametrize("kind", ["i2", "i8", "u1", "u2"])
def test_a_masked_value_is_nan_in_fits_as_in_ecsv(tmp_path, kind):
    table = AstropyTable({"N": np.ma.array([5, 6, 0], kind, mask=[0, 1, 0], fill_value=99)})
    for name in ("t.fits", "t.ecsv"):
        table.write(tmp_path / name)
        np.testing.assert_array_equal(read_output(tmp_path / name)["N"], [5, np.nan, 0])


def test_the_null_of_a_fits_table_in_ascii_is_nan(tmp_path):
    column = fits.Column("N", "I4", null="-99", array=[5, -99, 0])
    fits.TableHDU.from_columns([column]).writeto(tmp_path / "t.fits")
    np.testing.assert_array_equal(read_output(tmp_path / "t.fits")["N"], [5, np.nan, 0])


@pytest.mark.parametrize("header", ["", "k;P\n"])
@pytest.mark.parametrize("cell", ["#DIV/0!", "about 0.1", "1,500.5", "1.500,5"])
def test_a_damaged_first_row_is_neither_a_header_nor_a_title(saved, header, cell):
    with pytest.raises(ValueError, match=f"line {1 + bool(header)}, column"):
        read_output(saved(f"{header}{cell};1500.5\n0.2;900\n0.3;410\n"))


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_a_missing_value_in_any_spelling_and_place_moves_no_other(saved, header, delimiter):
    spellings = ["NA", "N/A", "#N/A", "<NA>", "nan", "-nan(ind)", "null", "None", "-", "--", '""']
    for spelling in spellings + [""] * (delimiter != " "):
        for gaps in ([0], [2], [4], [8], [0, 1], [0, 3], [1, 2, 4, 5], [2, 5, 6]):
            expected = np.arange(9) + 0.5
            expected[gaps] = np.nan
            cells = np.where(np.isnan(expected), spelling, expected.astype(str)).reshape(3, 3)
            lines = [["u", "v", "w"]] * header + cells.tolist()
            output = read_output(saved("\n".join(map(delimiter.join, lines))))
            found = np.transpose([output[name] for name in "uvw"]) if header else output
            np.testing.assert_array_equal(found, expected.reshape(3, 3), f"{spelling} {gaps}")


def test_the_masks_of_hdf5_are_nan(tmp_path):
    table = AstropyTable({"N": np.ma.array([5, 6, 0], mask=[0, 1, 0])})
    table.write(tmp_path / "astropy.h5", path="runs", serialize_meta=True)
    with h5py.File(tmp_path / "netcdf.h5", "w") as file:
        file["N"] = np.float32([5, 1e36, 0])
        file["N"].attrs["_FillValue"] = 1e36
    for path in tmp_path.iterdir():
        np.testing.assert_equal(read_output(path), {"N": [5, np.nan, 0]})


def test_a_binary_table_names_a_missing_parameter_and_cells_with_units(tmp_path):
    columns = COLUMNS | {"w_0": [-1, np.nan, -1], "r": ["1 Mpc", "2 Mpc", "3 Mpc"]}
    AstropyTable(columns).write(path := tmp_path / "t.fits")
    with pytest.raises(ValueError, match="column w_0: row 1"):
        read_design(path, NAMES)
    with pytest.raises(ValueError, match="column r: '1 Mpc' is not a number"):
        read_output(path)


def test_a_name_is_never_written_as_a_spreadsheets_formula(tmp_path):
    write_table(path := tmp_path / "t.csv", {"=1+1": np.ones(1), "@a": np.ones(1)})
    assert path.read_text().startswith("'=1+1,'@a\n")


def test_a_table_of_twenty_thousand_columns(tmp_path):
    y = np.arange(60_000.0).reshape(3, -1)
    write_table(path := tmp_path / "t.csv", {"y": y})
    np.testing.assert_array_equal(np.transpose(list(read_output(path).values())), y)


@pytest.fixture(scope="module", params=SUFFIXES)
def sound_file(request, tmp_path_factory):
    write_table(path := tmp_path_factory.mktemp("sound") / f"t{request.param}", COLUMNS)
    return path


@pytest.mark.filterwarnings("ignore")
@given(st.floats(0, 1), st.integers(0, 20), st.binary(max_size=8))
def test_a_damaged_file_is_read_or_refused_by_name(sound_file, where, lost, added):
    sound, path = sound_file.read_bytes(), sound_file.with_stem("damaged")
    place = int(where * len(sound.rstrip(b"\0")))
    for rest in (b"", sound[place + len(added) :], sound[place + lost :]):
        path.write_bytes(sound[:place] + added + rest)
        try:
            found = read_design(path, NAMES)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert found.shape[1:] == (2,)
            assert path.suffix != ".npz" or (found == THETA).all()  # it has checksums


@given(st.integers(0, 2), st.integers(0, 1), st.text("0123456789.-eNAn/ ?", max_size=5))
def test_a_damaged_cell_never_moves_or_drops_another(tmp_path_factory, row, column, cell):
    cells = THETA.astype(str).astype(object)
    cells[row, column] = cell
    path = tmp_path_factory.mktemp("cell") / "t.csv"
    path.write_text("\n".join(map(",".join, [NAMES, *cells])))
    if cell.strip().lower() in ("", "-", "--", "na", "n/a", "n.a."):
        cells[row, column] = "nan"
    try:
        expected = cells.astype(float)
    except ValueError:
        with pytest.raises(ValueError, match=f"line {row + 2}, column {NAMES[column]}"):
            read_output(path)
    else:
        np.testing.assert_array_equal(list(read_output(path).values()), expected.T)


@pytest.mark.reference
def test_the_published_mfbox_file(reference):
    table = Table(reference / "mfbox" / "as_published_24_runs.hdf5")
    tidy = np.load(reference / "mfbox" / "mfbox.npz")
    np.testing.assert_allclose(table.design(table.listed), tidy["theta"])
    np.testing.assert_allclose(table["powerspecs"], tidy["y"], rtol=1e-6)
