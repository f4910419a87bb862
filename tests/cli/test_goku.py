"""The manual's recipe for Goku, on a made-up suite in the layout of its published tables."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxemu
from jaxemu.cli import main

MANUAL = Path(__file__).parents[2] / "docs" / "commands.md"
LIMITS = {
    "omega0": (0.22, 0.4),
    "omegab": (0.04, 0.055),
    "hubble": (0.6, 0.76),
    "scalar_amp": (1e-9, 3e-9),
    "ns": (0.8, 1.1),
    "w0": (-1.3, 0.25),
    "wa": (-3.0, 0.5),
    "mnu": (0.0, 0.6),
    "Neff": (2.2, 4.5),
    "alphas": (-0.05, 0.05),
}
SPACE = jaxemu.Space(LIMITS | {"wa": jaxemu.Range(-4.3, -0.2, plus={"w0": 1}, alone=LIMITS["wa"])})
K = np.geomspace(0.025, 8, 12)
Z = np.array([0, 0.2, 1])


def high_fidelity(theta):
    """Spectra (n, nz, nk) that vary by tens of percent."""
    unit = SPACE.to_unit(theta)[:, None, None, :]
    amplitude = unit[..., 3] + 0.5 * np.sin(3 * unit[..., 0]) + 0.05 * unit[..., 5:].sum(axis=-1)
    tilt = -1.5 + 0.2 * unit[..., 4] + 0.1 * unit[..., 2] ** 2
    return 300 * np.exp(amplitude) * K**tilt / (1 + Z[:, None]) ** 2


def publish(theta, high):
    """One box lacks power on small scales, and the other on large ones."""
    for box, loss in ((1000, 1 / (1 + (K / 10) ** 2)), (250, 1 / (1 + 0.005 / K))):
        for place, z in enumerate(Z):
            folder = Path(f"matter_power_1128_Box{box}_Part750_36_Box1000_Part3000_z{z:g}")
            folder.mkdir()
            np.savetxt(folder / "input_limits.txt", SPACE.bounds, "%e")
            np.savetxt(folder / "kf.txt", np.log10(K), "%.10e")
            for fidelity, (rows, factor) in enumerate(((theta, loss), (theta[high], 1))):
                power = np.log10(factor * high_fidelity(rows)[:, place])
                np.savetxt(folder / f"train_output_fidelity_{fidelity}.txt", power, "%.10e")
                inputs = folder / f"train_input_fidelity_{fidelity}.txt"
                np.savetxt(inputs, rows, "%e", newline=" \n", header=" ".join(LIMITS))


def commands_of_the_recipe():
    """The arguments of each `jaxemu` in the manual, as a shell expands them."""
    recipe = re.search(r"```sh\n(# Goku\n.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    script = f'jaxemu() {{ echo "$@"; }}\n{recipe}'
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    return [line.split() for line in printed.stdout.splitlines()]


@pytest.mark.thorough
def test_goku_goes_from_its_tables_to_a_validated_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    publish(SPACE.sample(60), high=slice(16))
    for arguments in commands_of_the_recipe():
        assert main(arguments + ["--method", "map", "--no-networks"] * (arguments[0] == "fit")) == 0
    assert capsys.readouterr().out.startswith("How accurate is it?")
    assert Path("report.html").is_file()
    tests = SPACE.sample(60, seed=1)
    errors = jaxemu.load("goku.npz")(tests, K, Z, "h/Mpc") / high_fidelity(tests) - 1
    assert np.sqrt(np.mean(errors**2)) < 0.01
