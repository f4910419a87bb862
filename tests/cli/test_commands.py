import contextlib
import dataclasses
import io
import json
import re
import resource
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest

import jaxemu
from jaxemu.cli import main
from jaxemu.core.stored import Info
from jaxemu.cosmo import CambSimulator
from jaxemu.tables.read import Table, read_design
from jaxemu.tables.write import write_table

NAMES = ("<b>x; rm", "b")
RANGES = '[parameters]\n"<b>x; rm" = [1, 2]\nb = [0, 1]\n[fixed]\nspeed = 3\n'
SIMULATOR = """
import numpy as np

def curve(params):
    a, b = params["<b>x; rm"], params["b"]
    return a * np.exp(np.sin(params["speed"] * a * np.linspace(0, 1, 12) + 2 * b))

def fragile(params):
    if params["b"] == 1:
        raise RuntimeError("did not converge")
    return curve(params)
"""


class Done(NamedTuple):
    status: int
    out: str
    err: str


def command(line, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        done = Done(main(shlex.split(line)), out.getvalue(), err.getvalue())
    assert done.status == status, done.err
    return done


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder in which the first three commands have run, and one run has failed."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "ranges.toml").write_text(RANGES)
    (folder / "toy_simulator.py").write_text(SIMULATOR)
    with contextlib.chdir(folder):
        command("design ranges.toml --runs 25 --criterion none")
        ran = command("run ranges.toml design.csv --function toy_simulator.py:fragile --workers 1")
        fitted = command("fit runs --log --method map")
    assert "RuntimeError: did not converge" in ran.err
    assert "24 of 25 runs finished, 1 failed" in fitted.err
    return folder


@pytest.fixture
def model(project, monkeypatch):
    monkeypatch.chdir(project)
    return jaxemu.load("model.npz")


def test_validate_scores_a_test_campaign_and_names_the_failed_run(model):
    command("design ranges.toml -n 24 --kind sobol -o test.ecsv")
    command("run ranges.toml test.ecsv --function toy_simulator.py:curve --workers 0 -o test")
    verdict = command("validate model.npz --test test").out.splitlines()
    failed = read_design("design.csv", NAMES)[:, 1].argmax()
    assert "(test set, 24 runs)" in verdict[0]
    assert verdict[3].endswith(f"not fitted: run {failed}.")


def test_predict_at_one_point(model):
    printed = command("predict model.npz b=0.5 '<b>x; rm=1.25' --errors").out
    assert printed.startswith("index,output,std\n0,")
    _, mean, std = np.loadtxt(io.StringIO(printed), delimiter=",", skiprows=1).T
    expected = model.predict([1.25, 0.5])
    np.testing.assert_allclose([mean, std], [expected.mean, expected.std], rtol=1e-5)


def test_predict_streams_a_table(model, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxemu.cli.evaluation.CHECKED_ROWS", 12)
    points = {"id": np.arange(24) + 5, "B": model.theta[:, 1], NAMES[0]: model.theta[:, 0]}
    write_table(tmp_path / "points.txt", points)
    command(f"predict model.npz --table {tmp_path}/points.txt -o {tmp_path}/y.h5")
    with h5py.File(tmp_path / "y.h5") as file:
        np.testing.assert_allclose(file["output"], model(model.theta), rtol=1e-5)
        np.testing.assert_array_equal([file["id"], file["b"]], [points["id"], points["B"]])

    write_table(tmp_path / "points.txt", points | {"N_eff": np.full(24, 4.04)})
    assert "'N_eff'" in command(f"predict model.npz --table {tmp_path}/points.txt", 1).err


def test_proposed_runs_extend_the_campaign(model):
    command("design ranges.toml -n 3 --augment model.npz --extend design.csv -o more.csv")
    more = read_design("more.csv", NAMES)
    np.testing.assert_array_equal(more[:25], read_design("design.csv", NAMES))
    np.testing.assert_array_equal(more[25:], jaxemu.design.augment(model, 3))


def save_as_spreadsheet(path, header, rows):
    lines = ["My design", ";".join(header).upper(), ";;", *(";".join(map(repr, r)) for r in rows)]
    path.write_bytes(("\ufeff" + "\r\n".join(lines)).replace(".", ",").encode())


@pytest.mark.parametrize("form", ["one table", "two tables", "bare matrix", "files", "arrays"])
def test_every_form_of_the_same_runs_gives_the_same_model(model, tmp_path, form):
    theta, y, runs = model.theta, model.y, np.arange(1.0, 25)
    design = tmp_path / "design.csv"
    save_as_spreadsheet(
        design, ["b", "run", '"<b>x; rm"'], np.c_[theta[:, 1], runs, theta[:, 0]].tolist()
    )
    columns = {f"y{i}": column for i, column in enumerate(y.T)}
    data, options = tmp_path / "y.txt", f"--design {design}"
    if form == "one table":
        data, options = tmp_path / "all.fits", ""
        write_table(data, dict(zip(NAMES, theta.T, strict=True)) | columns)
    elif form == "two tables":
        write_table(data, {name: c[::-1] for name, c in ({"run": runs} | columns).items()})
    elif form == "bare matrix":
        np.savetxt(data, y)
    elif form == "files":
        data, options = tmp_path / "y{run:02d}.txt", f"{options} --output y"
        for run, values in enumerate(y, 1):
            np.savetxt(tmp_path / f"y{run:02d}.txt", np.c_[:12, values], header="x y")
    else:
        data, options = tmp_path / "all.npz", ""
        np.savez(data, names=NAMES, theta=theta, y=y, x=np.arange(12))
    command(f"fit {data} {options} --ranges ranges.toml --log --method map -o {tmp_path}/m.npz")
    np.testing.assert_array_equal(jaxemu.load(tmp_path / "m.npz")(theta), model(theta))


def test_a_run_with_no_row_of_outputs_is_left_out_and_noise_is_not_an_output(model, tmp_path):
    runs, design = np.array(model.info["data"]["runs"]), read_design("design.csv", NAMES)
    write_table(tmp_path / "d.csv", dict(zip(NAMES, design.T, strict=True), run=np.arange(25)))
    write_table(tmp_path / "y.csv", {"run": runs, "y": model.y, "error": 0 * model.y})
    line = f"fit {tmp_path}/y.csv --design {tmp_path}/d.csv --ranges ranges.toml --noise error*"
    assert "Left out" in command(f"{line} --log --method map -o {tmp_path}/m.npz").err
    fitted = jaxemu.load(tmp_path / "m.npz")
    np.testing.assert_array_equal(np.c_[fitted.theta, fitted.y], np.c_[model.theta, model.y])
    assert fitted.info["data"]["left_out"] == model.info["data"]["left_out"]

    write_table(tmp_path / "y.csv", {"run": np.arange(1, 26), "y": design})
    assert "Number them alike" in command(f"{line} -o {tmp_path}/n.npz", status=1).err


@pytest.fixture
def refitted(model, tmp_path, monkeypatch):
    """Run `jaxemu fit` in an empty folder, with the fit itself replaced by the project's model."""
    (tmp_path / "ranges.toml").write_text(RANGES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxemu.fit", lambda *_, **__: model)
    return lambda line: command(f"fit {line} --ranges ranges.toml")


def test_predict_takes_the_fits_design_and_names_the_outputs(model, refitted):
    names = ["=mass", "speed, mean", *(f"y{i}" for i in range(10))]
    theta = model.space.sample(24)  # at the training runs, rounding blurs the tiny error bars
    design = dict(zip(NAMES, theta.T, strict=True), derived=theta.prod(axis=1))
    write_table("d.csv", design | {"speed": np.full(24, 3)})
    write_table("y.csv", dict(zip(names, model.y.T, strict=True)))
    refitted("y.csv --design d.csv")
    expected = model.predict(theta)

    for suffix in ("csv", "txt", "ecsv"):
        assert "derived" in command(f"predict model.npz --table d.csv --errors -o t.{suffix}").err
        columns = Table(f"t.{suffix}").design([*names, "y9_std"])
        np.testing.assert_allclose(columns, np.c_[expected.mean, expected.std[:, -1]], rtol=1e-4)
    for suffix in ("fits", "h5", "npz"):
        command(f"predict model.npz --table d.csv -o t.{suffix}")
        assert Table(f"t.{suffix}").words("output_names") == names
    point = "predict model.npz b=0.5 '<b>x; rm=1.25'"
    assert command(point).out.startswith("name,output\n'=mass,")
    for suffix in ("csv", "txt", "ecsv", "fits", "h5", "npz"):
        command(f"{point} -o one.{suffix}")
        assert Table(f"one.{suffix}").words("name")[1:] == names[1:]

    write_table("d.csv", design | {"speed": np.full(24, 4)})
    assert "had speed = 3" in command("predict model.npz --table d.csv", status=1).err


def test_the_grid_of_a_fit_is_printed_and_required_of_a_test_set(model, refitted):
    x = np.arange(1, 13) / 4
    design = dict(zip(NAMES, model.theta.T, strict=True))
    np.savez("train.npz", **design, r=x, xi=model.y)
    np.savez("test.npz", **design, r=2 * x, xi=model.y)
    refitted("train.npz --output xi")
    assert command("predict model.npz b=0.5 '<b>x; rm=1.25'").out.startswith("r,xi\n0.25,")
    assert ",b,xi[r=0.25],xi[r=0.5]," in command("predict model.npz --table train.npz").out
    assert "other r than the training" in command("validate model.npz --test test.npz", 1).err


def test_a_test_set_must_have_the_columns_of_the_fit(model, refitted):
    design = dict(zip(NAMES, model.theta.T, strict=True))
    for name, step in (("train.csv", 0.25), ("test.csv", 0.5)):
        write_table(name, design | {str(step * i): y for i, y in enumerate(model.y.T)})
    refitted("train.csv")
    said = command("validate model.npz --test test.csv --output '*'", status=1).err
    assert "Put all runs on one grid" in said


def test_spectra_in_cambs_own_layout_are_read_in_its_units(tmp_path, monkeypatch):
    def power(n_s, k):
        """In Mpc^3, at k in 1/Mpc."""
        return 1e3 * k ** (n_s - 2)

    monkeypatch.chdir(tmp_path)
    k, h, tilts = np.geomspace(0.1, 1, 8), 0.7, np.linspace(0.9, 1, 6)
    Path("ranges.toml").write_text(f"n_s = [0.9, 1.0]\n[fixed]\nh = {h}\n")
    write_table("design.csv", {"n_s": tilts, "w0": -tilts})
    for run, n_s in enumerate(tilts):
        np.savetxt(f"pk_{run}.dat", np.c_[k, h**3 * power(n_s, h * k)], header="k/h P")
        np.savetxt(f"test_{run}.dat", np.c_[k, power(n_s, k)], header="k [1/Mpc] P")
    fit = "fit pk_{run}.dat --design design.csv --ranges ranges.toml --k k/h --z 0 --baseline none"
    assert "--units is 1/Mpc, but pk_0.dat" in command(f"{fit} --units 1/Mpc", status=1).err
    command(f"{fit} --method map")
    command("predict model.npz --table design.csv --k 0.3 -o p.npz")
    np.testing.assert_allclose(np.load("p.npz")["power"], power(tilts, 0.3), rtol=1e-3)
    said = command("validate model.npz --test test_{run}.dat --design design.csv --k k", 1).err
    assert "have k in 1/Mpc, but the model was fitted in h/Mpc" in said

    write_table("design.csv", {"n_s": tilts, "m_nu": np.full(6, 0.06)})
    assert "would take omega_nu = 0" in command(f"{fit} -o new.npz", status=1).err


def test_a_column_of_the_design_never_hides_a_parameter_with_a_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coyote = jaxemu.load("coyote")
    record = Info(coyote.info, data={"unused": {"w0": None}})
    dataclasses.replace(coyote, info=record).save("model.npz")
    write_table("t.csv", {"sigma_8": np.array([0.8]), "w0": np.array([-0.9])})
    line = "predict model.npz --table t.csv omega_m=0.14 omega_b=0.022 n_s=0.96 --k 0.1"
    assert "'w0'" in command(line, status=1).err


@pytest.mark.parametrize("mishap", ["folder is now a file", "name is now taken"])
def test_a_finished_fit_outlives_an_output_that_cannot_be_written(
    model, tmp_path, monkeypatch, mishap
):
    out = tmp_path / "folder" / "m.npz"
    obstacle = out if mishap == "name is now taken" else out.parent

    def fit(*_, **__):
        obstacle.parent.mkdir(exist_ok=True)
        obstacle.write_text("not ours")
        return model

    monkeypatch.setattr("jaxemu.fit", fit)
    monkeypatch.setattr("jaxemu.core.atomic.SPARE_PLACES", (tmp_path,))
    spare = re.search("kept as (.*):", command(f"fit runs -o {out}", status=1).err)[1]
    np.testing.assert_array_equal(jaxemu.load(spare)(model.theta), model(model.theta))
    assert obstacle.read_text() == "not ours"


@contextlib.contextmanager
def files_limited_to(size):
    """As on a full disk, a write past `size` bytes fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("suffix", [".csv", ".fits", ".h5", ".npz"])
def test_predict_leaves_the_old_file_on_a_full_disk_or_ctrl_c(model, tmp_path, monkeypatch, suffix):
    def stream(function, theta, progress):
        yield np.ones((len(theta) // 2, 1, 5000))
        raise KeyboardInterrupt

    (out := tmp_path / f"y{suffix}").write_text("old")
    line = f"predict model.npz --table design.csv --overwrite -o {out}"
    monkeypatch.setattr("jaxemu.cli.evaluation.stream", stream)
    assert command(line, status=130).err.endswith("Interrupted.\n")
    monkeypatch.setattr("jaxemu.cli.evaluation.stream", lambda *_, **__: [np.ones((25, 1, 5000))])
    with files_limited_to(100_000):
        said = command(line, status=1).err
    assert said.endswith(f"{out} cannot be written: File too large.\n") and "Traceback" not in said
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_predict_refuses_a_table_in_which_one_h_takes_k_out_of_range(tmp_path):
    write_table(tmp_path / "t.csv", {"h": np.array([0.6, 0.85])})
    rest = "omega_m=0.14 omega_b=0.022 n_s=0.96 sigma_8=0.8 --k 7 --units h/Mpc"
    done = command(f"predict mira-titan --table {tmp_path}/t.csv {rest}", status=1)
    assert "k = 5.95" in done.err and not done.out


def test_a_command_becomes_a_job_array_and_receives_the_fixed_values(model):
    template = "'echo {run} {speed:.1f}'"
    said = command(f"run ranges.toml design.csv -o jobs --export --command {template}").err
    assert "sbatch --array=0-24" in said
    assert json.loads(Path("jobs/work/000004/params.json").read_text())["speed"] == 3
    subprocess.run(["jobs/job.sh", "4"], check=True)
    assert jaxemu.campaign.collect("jobs").y.tolist() == [[4, 3]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("design ranges.toml -n 9", "design.csv exists"),
        ("design ranges.toml -n 9 -o new.xlsx", "Cannot tell the format"),
        ("design ranges.toml -n 7 --kind orthogonal -o new.csv", "nearest possible sizes are 4"),
        ("design design.csv -n 9 -o new.csv", "not TOML"),
        ("run ranges.toml design.csv", "Choose one simulator"),
        ("run ranges.toml design.csv --function toy_simulator.py:other", "no function 'other'"),
        ("run ranges.toml design.csv --camb halofit -o new", "Unknown parameter"),
        ("fit runs", "model.npz exists"),
        ("fit runs -o design.csv/new.npz", "is not a folder"),
        ("fit nowhere -o new.npz", "No file or folder nowhere"),
        ("fit design.csv -o new.npz", "pass --ranges"),
        ("fit design.csv --ranges ranges.toml -o new.npz", "nothing but the parameters"),
        ("fit runs --repair -o new.npz", "--repair goes with --kind covariance"),
        ("validate design.csv -o new.html", "design.csv"),
        ("predict model.npz", "Give NAME=VALUE"),
        ("predict model.npz b=0.5", "Missing parameters"),
        ("predict model.npz b=2 '<b>x; rm=1'", "b = 2 is outside the range [0, 1]"),
        ("predict model.npz b=half", "'half' is not a number"),
        ("predict model.npz b=1 --k 1", "need a power spectrum"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(model, project, line, message):
    before = {file: file.stat().st_mtime_ns for file in project.iterdir()}
    *warnings, error = command(line, status=1).err.splitlines()
    assert error.startswith("Error: ") and message in error
    assert not warnings or line.startswith("fit runs")
    assert before == {file: file.stat().st_mtime_ns for file in project.iterdir()}


def test_a_misspelt_option_gives_one_line():
    assert command("design ranges.toml --rnus 5", status=2).err.count("\n") == 1


def test_help_imports_no_numerical_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "jaxemu", "fit", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--ranges" in done.stdout
    assert not imported & {"jax", "numpy"}


def covariance(theta):
    lag = abs(np.arange(3)[:, None] - np.arange(3))
    return theta[:, 0, None, None] ** 2 * (0.2 + 0.5 * theta[:, 1, None, None]) ** lag


def test_a_covariance_from_matrices(model, tmp_path):
    theta, data, out = model.theta, tmp_path / "c.h5", tmp_path / "c.npz"
    write_table(data, dict(zip(NAMES, theta.T, strict=True), covariance=covariance(theta)))
    command(f"fit {data} --ranges ranges.toml --method map -o {out}")
    assert "KL divergence" in command(f"validate {out} -o {tmp_path}/r.html").out
    command(f"predict {out} b=0.5 '<b>x; rm=1.5' -o {tmp_path}/one.csv")
    expected = covariance(np.array([[1.5, 0.5]])).ravel()
    np.testing.assert_allclose(Table(tmp_path / "one.csv")["covariance"], expected, rtol=1e-2)


def test_a_covariance_from_files_of_realizations(model, tmp_path):
    rng = np.random.default_rng(0)
    for run, matrix in enumerate(covariance(read_design("design.csv", NAMES))):
        np.save(tmp_path / f"{run}.npy", rng.multivariate_normal(np.zeros(3), matrix, 20 + run))
    options = f"--design design.csv --ranges ranges.toml --kind realizations -o {tmp_path}/c.npz"
    command(f"fit {tmp_path}/{{run}}.npy {options}")
    verdict = command(f"validate {tmp_path}/c.npz --strict -o {tmp_path}/r.html").out
    assert "better than one pooled matrix" in verdict


@pytest.mark.thorough
def test_the_five_commands_build_a_camb_emulator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fixed = {"omega_m": 0.14, "omega_b": 0.022, "h": 0.7}
    held = "".join(f"{name} = {value}\n" for name, value in fixed.items())
    (tmp_path / "ranges.toml").write_text(
        f"n_s = [0.94, 0.98]\nsigma_8 = [0.75, 0.85]\n[fixed]\n{held}"
    )
    command("design ranges.toml --runs 6 --kind sobol")
    command("run ranges.toml design.csv --camb halofit --k 0.3:1:8 --z 0,0.5,1 --workers 0")
    command("fit runs --baseline none --method map")
    assert command("validate model.npz").out.startswith("How accurate is it? 0.")

    command("design ranges.toml --runs 2 --augment model.npz -o more.csv")
    assert read_design("more.csv", ["n_s", "sigma_8"]).shape == (2, 2)

    k, point = np.array([0.5, 0.6]), "n_s=0.96 sigma_8=0.8 --k 0.5,0.6 --z 0.5 --units h/Mpc"
    truth = CambSimulator(0.7 * k, 0.5, fixed=fixed)({"n_s": 0.96, "sigma_8": 0.8})
    for name, option in (("power", ""), ("linear", "--linear")):
        command(f"predict model.npz {point} {option} -o {name}.txt")
        found = Table(f"{name}.txt")
        np.testing.assert_array_equal(found["k"], k)
        np.testing.assert_allclose(found[name], 0.7**3 * truth[name][0], rtol=0.01)


@pytest.mark.reference
@pytest.mark.thorough
def test_the_published_mfbox_file_fits_as_it_is(reference, tmp_path):
    names = {
        "omega0": "Omega_m",
        "omegab": "Omega_b",
        "hubble": "h",
        "scalar_amp": "A_s",
        "ns": "n_s",
    }
    command(
        f"fit {reference}/mfbox/as_published_24_runs.hdf5 --output powerspecs --k kfmpc --z zout "
        f"--units h/Mpc --k-max 6.3 --baseline none --method map -o {tmp_path}/m.npz "
        + " ".join(f"--rename {own}={standard}" for own, standard in names.items())
    )
    test = np.load(reference / "mfbox" / "mfbox.npz")
    kept = test["k"] <= 6.3
    power = jaxemu.load(tmp_path / "m.npz")(test["theta_test"], test["k"][kept], test["z"], "h/Mpc")
    assert np.sqrt(np.mean((power / test["y_test"][..., kept] - 1) ** 2)) < 0.01
