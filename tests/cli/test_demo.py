import json

import pytest

import jaxemu
from jaxemu.cli import main
from jaxemu.cosmo import coyote


@pytest.mark.thorough
def test_the_demo_writes_to_a_new_folder_and_info_describes_its_model(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    earlier = tmp_path / "jaxemu-demo" / "spectra.png"
    earlier.parent.mkdir()
    earlier.write_text("from an earlier demo")
    assert main(["demo"]) == 0
    assert earlier.read_text() == "from an earlier demo"
    out = tmp_path / "jaxemu-demo-2"
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("R-hat", "Table 3", "sigma_8", "microseconds"))
    assert "jaxemu-demo-2/spectra.png" in printed
    for name in ("spectra.png", "figure9.png"):
        assert (out / name).read_bytes().startswith(b"\x89PNG")
    assert "<html" in (out / "report.html").read_text(encoding="utf-8")
    model = out / "model.npz"
    assert abs(jaxemu.load(model)(coyote.TESTS) / coyote.spectra()[3] - 1).max() < 0.01

    before = model.read_bytes()
    assert main(["demo", "--out", str(out)]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert model.read_bytes() == before

    assert main(["info", str(model), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["method"], record["parameters"]["w_0"]) == ("hmc", [-1.3, -0.7])


def test_info_shows_a_shipped_models_limits_and_credits(capsys):
    assert main(["info", "mira-titan"]) == 0
    printed = capsys.readouterr().out
    assert "w_0 + w_a: [-2.76923, -0.0081]" in printed
    assert "Moran" in printed
    assert main(["info", "nowhere.npz"]) == 1
