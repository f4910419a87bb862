"""Suites as teams keep them reach the fit as the right arrays, or are refused by their cause."""

import inspect
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxemu
from jaxemu.cli import main
from jaxemu.tables.read import Table
from jaxemu.tables.write import write_table

SPACE = jaxemu.Space({"a": (1, 2), "b": (3, 5)})
THETA = SPACE.from_unit(
    jaxemu.design.generate(jaxemu.Space({"a": (0, 1), "b": (0, 1)}), 16, criterion=None)
)
DESIGN = dict(zip(SPACE.names, THETA.T, strict=True))
RUNS = np.arange(16)
MIXED = np.random.default_rng(0).permutation(16)
X = np.geomspace(0.1, 2, 6)
USUAL = "--design design.csv --ranges ranges.toml"


def simulate(theta, x=X, z=0.0):
    """A power law, which splines in the logarithms give back exactly."""
    return 10 * theta[..., :1] * x ** (-theta[..., 1:] / 4) / (1 + z) ** 2


Y = simulate(THETA)
GAPS = np.random.default_rng(1).random(Y.shape) < 0.15
WITH_GAPS = np.where(GAPS, np.nan, Y)


class Reached(Exception):
    """Raised in place of a fit or a report, with its arguments by name."""


@pytest.fixture(autouse=True)
def in_a_folder_with_a_design(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ranges.toml").write_text("a = [1, 2]\nb = [3, 5]\n")
    write_table("design.csv", DESIGN)


@pytest.fixture
def given(capsys):
    """What a command hands to the library, and in `said` what it says."""

    def run(line):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Reached) as reached:
            for owner, name in (
                (jaxemu, "fit"),
                (jaxemu, "fit_covariance"),
                (jaxemu.cosmo, "fit_power"),
                (jaxemu.report, "write_report"),
            ):
                patch.setattr(owner, name, stand_in(getattr(owner, name)))
            main(shlex.split(line))
            pytest.fail(capsys.readouterr().err)
        return SimpleNamespace(**reached.value.args[0], said=capsys.readouterr().err)

    def stand_in(function):
        def record(*arguments, **options):
            raise Reached(inspect.signature(function).bind(*arguments, **options).arguments)

        return record

    return run


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        found = main(shlex.split(line))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def save_cells(path, values, missing, header="", delimiter=","):
    cells = np.where(np.isnan(values), missing, values.astype(str))
    Path(path).write_text(header + "".join(delimiter.join(row) + "\n" for row in cells))


@pytest.mark.parametrize(
    ("missing", "option"), [("", ""), ("NA", ""), ("0", "--missing 0"), ("-999", "--missing -999")]
)
def test_gaps_are_counted_and_reach_the_fit_as_nan(given, missing, option):
    save_cells("y.csv", WITH_GAPS, missing)
    found = given(f"fit y.csv {USUAL} --log {option}")
    np.testing.assert_array_equal(found.y, WITH_GAPS)
    assert f"{GAPS.sum()} of 96 values" in found.said


@pytest.mark.parametrize(("missing", "option"), [("0", "--log"), ("-999", ""), ("-inf", "")])
def test_a_placeholder_that_was_not_declared_is_refused_with_its_option(command, missing, option):
    save_cells("y.csv", WITH_GAPS, missing)
    assert f"pass --missing {missing}." in command(f"fit y.csv {USUAL} {option}", status=1)


def test_a_mask_in_an_array_of_its_own_must_be_declared(given, command):
    np.savez("y.npz", y=Y, mask=GAPS)
    assert "--missing mask" in command(f"fit y.npz {USUAL}", status=1)
    np.testing.assert_array_equal(given(f"fit y.npz {USUAL} --missing mask").y, WITH_GAPS)
    np.testing.assert_array_equal(given(f"fit y.npz {USUAL} --missing none").y, Y)


@pytest.mark.parametrize("missing", ["", "nan"])
@pytest.mark.parametrize("header", ["", "u,v,w,p,q,s\n"])
@pytest.mark.parametrize("run", [0, 7, 15])
def test_a_row_with_no_value_is_a_run_left_out(given, missing, header, run):
    save_cells("y.csv", np.where(RUNS[:, None] == run, np.nan, Y), missing, header)
    found = given(f"fit y.csv {USUAL}")
    np.testing.assert_array_equal(np.c_[found.theta, found.y], np.delete(np.c_[THETA, Y], run, 0))
    assert f"no outputs in y.csv: {run}." in found.said


def test_ragged_rows_need_their_own_grids(given, command):
    for name, values in (("y.txt", WITH_GAPS), ("x.txt", X + 0 * WITH_GAPS)):
        save_cells(name, values, "", delimiter=" ")
    assert "unclear which are missing" in command(f"fit y.txt {USUAL}", status=1)
    found = given(f"fit y.txt {USUAL} --x x.txt")
    np.testing.assert_array_equal(found.x, X)
    np.testing.assert_array_equal(found.y, WITH_GAPS)


def own_grid(run):
    return np.geomspace(0.1, 2, 5 + run % 3) * (1 + run / 100)


@pytest.mark.parametrize("form", ["named", "bare", "padded", "long", "long with design", "spectra"])
def test_runs_on_grids_of_their_own(given, form):
    curves = [np.c_[own_grid(run), simulate(THETA[run], own_grid(run))] for run in RUNS]
    line = f"'{{run}}.txt' {USUAL} --log"
    for run, curve in enumerate(curves):
        np.savetxt(f"{run}.txt", curve, header="" if form == "bare" else "k P")
    if form == "padded":
        padded = np.array([np.r_[curve, np.zeros((7 - len(curve), 2))] for curve in curves])
        np.savez("all.npz", k=padded[..., 0], P=padded[..., 1])
        line = f"all.npz {USUAL} --log --missing 0"
    elif form.startswith("long"):
        runs = np.concatenate([[run] * len(curves[run]) for run in MIXED])
        k, power = np.concatenate([curves[run] for run in MIXED]).T
        parameters = {name: values[runs] for name, values in DESIGN.items() if form == "long"}
        write_table("all.csv", {"run": runs, "k": k, "P": power} | parameters)
        line = f"all.csv {'--ranges ranges.toml' if parameters else USUAL} --log"
    found = given(f"fit {line} {'--kind power --z 0' * (form == 'spectra')}")
    x, y = (found.k, found.power[:, 0]) if form == "spectra" else (found.x, found.y)
    reached = np.array([(own[0, 0] <= x) & (x <= own[-1, 0]) for own in curves])
    np.testing.assert_allclose(y, np.where(reached, simulate(THETA, x), np.nan))
    np.testing.assert_array_equal(found.theta, THETA)


def test_the_first_of_two_columns_without_a_header_is_checked_as_a_grid(given, command):
    for run in RUNS:
        np.savetxt(f"{run}.txt", np.c_[X, Y[run]])
    found = given(f"fit '{{run}}.txt' {USUAL}")
    np.testing.assert_array_equal([found.x, *found.y], [X, *Y])
    assert "--k differs" in command(f"fit '{{run}}.txt' {USUAL} --k 0.1:3:6 --z 0", status=1)

    for run in RUNS:  # this first column might be a grid, or a further output
        np.savetxt(f"{run}.txt", np.c_[THETA[run, 0] + X, Y[run]])
    assert "Runs 0 and 1 have different col1" in command(f"fit '{{run}}.txt' {USUAL}", status=1)
    assert given(f"fit '{{run}}.txt' {USUAL} --coordinate none").y.shape == (16, 6, 2)
    assert given(f"fit '{{run}}.txt' {USUAL} --coordinate col1").x.min() > 1


REDSHIFTS = np.array([0, 0.5, 2, 10])
SPECTRA = simulate(THETA[:, None], z=REDSHIFTS[:, None])


@pytest.mark.parametrize(
    "files",
    [
        "'pk_z{z}.txt'",
        "pk_z0.5.txt pk_z0.txt pk_z10.txt pk_z2.txt --z 0,0.5,2,10",
        "'a_{a}.txt'",
        "'snap_{snap}.txt' --z 10,2,0.5,0",
        "'run{run}_z{z}.txt'",
    ],
)
def test_one_file_for_each_redshift(given, command, files):
    np.savetxt("k.txt", np.log10(X))
    for place, z in enumerate(REDSHIFTS):
        for name in (f"pk_z{z:g}.txt", f"a_{1 / (1 + z)}.txt", f"snap_{3 - place}.txt"):
            np.savetxt(name, np.log(SPECTRA[:, place]))
        for run in RUNS:
            np.savetxt(f"run{run}_z{z:g}.txt", np.log(SPECTRA[run, place]))
    options = f"{USUAL} --k k.txt --stored-as ln"
    assert "--x-stored-as" in command(f"fit {files} {options}", status=1)
    options += " --x-stored-as log10"
    found = given(f"fit {files} {options}")
    for values, truth in ((found.z, REDSHIFTS), (found.k, X), (found.power, SPECTRA)):
        np.testing.assert_allclose(values, truth)
    if "snap" in files:
        assert "rises with redshift" in command(f"fit {files} {options} --z 0,0.5,2,10", status=1)
    else:
        assert "--z differs" in command(f"fit {files} {options} --z 0,0.5,1,10", status=1)


@pytest.mark.parametrize("form", ["long", "a column for each z", "a column for each k"])
def test_all_redshifts_in_one_text_file_for_each_run(given, form):
    expected = SPECTRA.copy()
    expected[:, -1, -1] = np.nan
    options = "--kind power"
    for run, spectra in enumerate(expected):
        if form == "long":
            rows = np.c_[np.repeat(REDSHIFTS, 6), np.tile(X, 4), spectra.ravel()][-2::-1]
            np.savetxt(f"{run}.txt", rows, header="z k P")
        elif form == "a column for each z":
            np.savetxt(f"{run}.txt", np.c_[X, spectra.T])
            options = "--kind power --z 0,0.5,2,10"
        else:
            np.savetxt(f"{run}.txt", np.c_[REDSHIFTS, spectra], header="z P0 P1 P2 P3 P4 P5")
            options = "--output P* --k 0.1:2:6"
    found = given(f"fit '{{run}}.txt' {USUAL} {options}")
    for values, truth in ((found.z, REDSHIFTS), (found.k, X), (found.power, expected)):
        np.testing.assert_allclose(values, truth)


def test_values_beyond_the_highest_k_need_no_logarithm(given):
    np.savez("pk.npz", k=X[::-1], z=[0], power=np.where(X < 1, Y, -0.5)[:, ::-1])
    np.testing.assert_array_equal(given(f"fit pk.npz {USUAL} --k-max 1").power[:, 0], Y[:, X < 1])


def test_files_of_the_same_runs_may_lack_runs_and_bins(given):
    expected = SPECTRA[:, :2].copy()
    expected[:, 1, 4:] = expected[MIXED[-1], 1] = np.nan
    np.savez("z0.npz", **DESIGN, mass=X, n=SPECTRA[:, 0])
    some = {name: values[MIXED[:-1]] for name, values in DESIGN.items()}
    np.savez("z0.5.npz", **some, mass=X[:4], n=SPECTRA[MIXED[:-1], 1, :4])
    np.testing.assert_array_equal(given("fit z0.5.npz z0.npz --ranges ranges.toml").y, expected)


def test_outputs_of_different_kinds_are_put_side_by_side(given):
    np.savez("xi.npz", r=X[:2], xi=Y[:, :2])
    write_table("halo.csv", {"run": MIXED, "mass": Y[MIXED, 2], "spin": Y[MIXED, 3]})
    write_table("design.csv", DESIGN | {"run": RUNS})
    found = given(f"fit xi.npz halo.csv {USUAL}")
    np.testing.assert_array_equal(found.y, Y[:, :4])
    assert found.output_names == ["xi[r=0.1]", f"xi[r={X[1]:.9g}]", "mass", "spin"]


@pytest.mark.parametrize("design", ["within", "one for each", "one for all"])
def test_files_with_more_runs(given, command, design):
    write_table("design.csv", DESIGN | {"run": RUNS})
    for part, rows, order in (("1", RUNS[:9], "uvw"), ("2", RUNS[9:], "wuv")):
        own = {name: values[rows] for name, values in DESIGN.items()}
        write_table(f"d{part}.csv", own)
        beside = {"within": own, "one for each": {}, "one for all": {"run": rows}}[design]
        write_table(f"y{part}.csv", beside | {n: Y[rows, "uvw".index(n)] for n in order})
    designs = {"within": "", "one for each": "--design d1.csv --design d2.csv"}
    line = f"fit y1.csv y2.csv --ranges ranges.toml {designs.get(design, '--design design.csv')}"
    found = given(line)
    np.testing.assert_array_equal(np.c_[found.theta, found.y], np.c_[THETA, Y[:, :3]])
    assert found.output_names == ["u", "v", "w"] and "Left out" not in found.said

    Path("y2.csv").write_text(Path("y2.csv").read_text().replace("w,", "t,"))
    assert "only one has t, w" in command(line, status=1)


def test_files_that_could_belong_together_in_several_ways_are_refused(command):
    for run in RUNS:
        np.savetxt(f"run{run}.txt", np.ones(16) * run)
    names = " ".join(sorted(f"run{run}.txt" for run in RUNS))
    assert "'pk_{run}.txt'" in command(f"fit {names} {USUAL}", status=1)
    for name, rows in (("A", RUNS[:8]), ("B", RUNS[:8]), ("C", RUNS[8:])):
        np.savez(name, a=THETA[rows, 0], b=THETA[rows, 1], y=Y[rows])
        np.savetxt(f"{name}.txt", Y[rows])
    assert "some hold others" in command("fit A.npz B.npz C.npz --ranges ranges.toml", status=1)
    assert "its own --design" in command(f"fit A.txt C.txt {USUAL}", status=1)
    line = "fit A.npz B.npz --ranges ranges.toml --kind realizations"
    assert "--join runs if they hold more mocks" in command(line, status=1)


def test_noise_in_each_form(given):
    write_table("design.csv", DESIGN | {"run": RUNS})
    columns = {f"y{i}": column for i, column in enumerate(Y.T)}
    write_table("y.csv", columns)
    write_table("rows.csv", {"run": MIXED} | {n: columns[n][MIXED] / 50 for n in reversed(columns)})
    np.savetxt("bins.txt", np.c_[X, X / 7], header="k sigma")
    np.savetxt("runs.txt", RUNS / 9)
    for run in RUNS:
        np.savetxt(f"error{run}.txt", Y[run] / 3)
    forms = {"0.5": 0.5, "2%": Y / 50, "rows.csv": Y / 50, "bins.txt": X / 7}
    forms |= {"runs.txt": RUNS[:, None] / 9, "error{run}.txt": Y / 3}
    for noise, expected in forms.items():
        np.testing.assert_allclose(
            given(f"fit y.csv {USUAL} --noise {noise}").noise, expected + 0 * Y
        )


def test_logarithms_are_undone_with_their_noise_names_and_empty_bins(given):
    for run in RUNS:
        values = np.c_[np.log(X), np.where(GAPS[run], -np.inf, np.log10(Y[run])), 0.01 + 0 * X]
        np.savetxt(f"{run}.txt", values, header="lnM log10_n error")
    found = given(f"fit '{{run}}.txt' {USUAL} --stored-as log10 --x-stored-as ln --noise error")
    np.testing.assert_allclose([found.x, *found.y], [X, *WITH_GAPS])
    np.testing.assert_allclose((found.noise / Y)[~GAPS], 0.01 * np.log(10))
    assert found.transform == "log" and "on M" in found.said


def test_ranges_from_the_design_or_from_a_table_of_limits(given, command):
    np.savetxt("y.txt", Y)
    write_table("d.csv", {"run": RUNS + 1, "seed": MIXED * 7, "h": np.full(16, 0.7)} | DESIGN)
    space = given("fit y.txt --design d.csv").space
    assert space.names == ("a", "b")
    np.testing.assert_array_equal(space.bounds.T, [THETA.min(axis=0), THETA.max(axis=0)])

    np.savetxt("limits.txt", SPACE.bounds)
    Path("named.csv").write_text("name,min,max\na,1,2\nb,3,5\n")
    for limits in ("limits.txt", "named.csv"):
        assert given(f"fit y.txt --design design.csv --ranges {limits}").space == SPACE
    assert "limits for 2 parameters" in command("fit y.txt --design d.csv --ranges limits.txt", 1)


@pytest.mark.parametrize("ids", [False, True])
def test_a_design_without_a_header(given, command, ids):
    np.savetxt("y.txt", Y)
    np.savetxt("d.txt", np.c_[RUNS + 1, THETA][:, 1 - ids :])
    np.savetxt("all.txt", np.c_[RUNS + 1, THETA, Y][:, 1 - ids :])
    np.savez("all.npz", theta=THETA, y=Y)
    for line, names in (
        ("y.txt --design d.txt --ranges ranges.toml", ("a", "b")),
        ("y.txt --design d.txt", ("p1", "p2")),
        ("all.txt --parameters u,v", ("u", "v")),
        ("all.npz --parameters u,v", ("u", "v")),
    ):
        found = given(f"fit {line}")
        np.testing.assert_array_equal(np.c_[found.theta, found.y], np.c_[THETA, Y])
        assert found.space.names == names
    assert "Add a header" in command("fit y.txt --design all.txt --ranges ranges.toml", status=1)


def test_one_mock_at_each_point(given):
    np.savetxt("y.txt", Y)
    for run in RUNS:
        np.savetxt(f"{run}.txt", np.c_[X, Y[run]], header="k P")
    for data in ("y.txt", "'{run}.txt'"):
        found = given(f"fit {data} {USUAL} --kind realizations --log")
        np.testing.assert_allclose(found.realizations, np.log(Y[:, None]))


def test_a_fit_with_gaps_is_predicted_and_validated_from_the_same_files(given, command):
    np.savetxt("design.txt", np.c_[RUNS + 1, THETA[:, ::-1]])
    np.savetxt("x.txt", np.log10(X), header="log10_r")
    for place, z in enumerate(REDSHIFTS[:2]):
        np.savetxt(f"xi_z{z:g}.txt", np.where(GAPS, -999, np.log10(SPECTRA[:, place])))
    options = "--x x.txt --stored-as log10 --x-stored-as log10 --missing -999 --method map"
    command(f"fit 'xi_z{{z}}.txt' --design design.txt --parameters b,a {options}")

    command("predict model.npz --table design.txt --x 0.15,1.5 -o at.csv")
    predicted = Table("at.csv").design(["run", "a", "output[z=0.5,r=1.5]"])
    expected = np.c_[RUNS + 1, THETA[:, 0], simulate(THETA, 1.5, 0.5)]
    np.testing.assert_allclose(predicted, expected, rtol=0.01)
    assert command("predict model.npz a=1.5 b=4").startswith("z,r,output\n0.0,0.1")

    # The test runs have another grid and gaps, and one lies outside the design's extent.
    tests = np.r_[SPACE.from_unit(np.random.default_rng(0).uniform(0.1, 0.9, (8, 2))), [[2.1, 4]]]
    fine = np.geomspace(0.05, 1.5, 9)
    np.savetxt("tests.txt", np.c_[1:10, tests[:, ::-1]])
    np.savetxt("fine.txt", np.log10(fine))
    for z in REDSHIFTS[:2]:
        np.savetxt(f"test_z{z:g}.txt", np.log10(simulate(tests, fine, z)))
    line = "validate model.npz --test 'test_z{z}.txt' --design tests.txt --x fine.txt"
    found = given(line)
    truth = simulate(tests[:8, None], z=REDSHIFTS[:2, None])
    np.testing.assert_allclose(found.test[1], np.where(X > 1.5, np.nan, truth))
    assert (found.layout.x_label, found.layout.slices) == ("r", ("z=0", "z=0.5"))
    assert "outside the model's ranges: 9" in found.said
    Path("test_z0.5.txt").rename("test_z1.txt")
    assert "other z than the training runs" in command(line, status=1)


def test_names_survive_to_predict_and_a_baseline_must_have_the_same(given, command):
    labels = np.array([f"M{run:03d}" for run in MIXED])
    outputs = {"mass": Y[:, 0], "spin": Y[:, 1]}
    write_table("all.csv", {"model": labels, "seed": RUNS, "b": THETA[:, 1]} | outputs | DESIGN)
    options = "--ranges ranges.toml --log --method map"
    command(f"fit all.csv {options} --output mass --output spin")
    assert jaxemu.load("model.npz").output_names == ("mass", "spin")
    command("predict model.npz --table all.csv -o y.csv")
    assert Table("y.csv").words("model") == labels.tolist()
    np.testing.assert_allclose(Table("y.csv").design(["mass", "spin"]), Y[:, :2], rtol=1e-3)

    line = f"fit all.csv {options} -o new.npz --baseline model.npz"
    assert len(given(f"{line} --baseline model.npz --output mass --output spin").baseline) == 2
    assert "in that order" in command(f"{line} --output spin --output mass", status=1)
