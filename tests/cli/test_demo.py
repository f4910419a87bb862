import json

import jaxemu
from jaxemu.cli import main
from jaxemu.cosmo import coyote


def test_the_demo_fits_scores_and_writes_and_info_describes_its_model(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("R-hat", "Table 3", "sigma_8", "microseconds"))
    assert (tmp_path / "figure9.png").read_bytes().startswith(b"\x89PNG")
    assert "<html" in (tmp_path / "report.html").read_text(encoding="utf-8")
    model = tmp_path / "model.npz"
    assert abs(jaxemu.load(model)(coyote.TESTS) / coyote.spectra()[3] - 1).max() < 0.01

    before = model.read_bytes()
    assert main(["demo", "--out", str(tmp_path)]) == 1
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
