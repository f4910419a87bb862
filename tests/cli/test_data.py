"""Runs meet their own parameters, on one grid and in the stated units, or are refused."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table as AstropyTable

from jaxemu import Space, campaign
from jaxemu.cli.axes import power_axes
from jaxemu.cli.data import read_data
from jaxemu.cli.reading import Reader
from jaxemu.cli.selection import Selection
from jaxemu.cli.sources import Part, Source
from jaxemu.cli.units import spectrum_units
from jaxemu.tables.ranges import Ranges

pytestmark = pytest.mark.filterwarnings("ignore:Not in the ranges", "ignore:.*runs finished")

SPACE = Space({"a": (1, 2), "b": (3, 5)})
THETA = SPACE.sample(12)
ROWS = np.arange(12)
MIXED = np.random.default_rng(1).permutation(12)
REMIXED = np.random.default_rng(2).permutation(12)
X = np.geomspace(1, 10, 5)


def simulate(theta):
    return theta[..., :1] * np.exp(-theta[..., 1:] * np.array([0.1, 0.3]))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, columns, rows, labels):
    """A table of these runs. A label is "position", or a function of the run's true number."""
    own = {c: range(len(rows)) if f == "position" else map(f, rows) for c, f in labels.items()}
    table = own | {column: values[rows] for column, values in columns.items()}
    lines = [table, *zip(*table.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def read(source, rows=ROWS, labels=None):
    save("design.csv", dict(zip(SPACE.names, THETA.T, strict=True)), rows, labels or {})
    return read_data(source, Path("design.csv"), Ranges(SPACE, {}))


def read_tables(design_rows, design_labels, rows, labels):
    save("y.csv", dict(zip(("y0", "y1"), simulate(THETA).T, strict=True)), rows, labels)
    return read("y.csv", design_rows, design_labels)


def read_files(rows, labels, numbers):
    for row, number in numbers.items():
        np.savetxt(f"y{number}.txt", simulate(THETA[row]))
    return read("y{run}.txt", rows, labels)


def from_one(run):
    return run + 1


def word(run):
    return "abcdefghijkl"[run]


RUN = {"run": int}
INDEXED = {"": "position", "run": int}


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    "tables",
    [
        (ROWS, INDEXED, MIXED, INDEXED),
        (MIXED, {"index": "position", "run": int}, REMIXED, {"index": "position", "sim": int}),
        (MIXED, {"Unnamed: 0": "position", "run_id": int}, REMIXED, {"Run ID": int}),
        (ROWS, {"run": from_one, "id": int}, MIXED, {"id": int}),
        (MIXED, {"index": int}, ROWS, {"index": int}),
        (MIXED, {"name": word}, REMIXED, {"name": word}),
        (MIXED, {"": word}, REMIXED, {"": word}),
        (MIXED, {"model": "M{:03d}".format}, REMIXED, RUN),
        (MIXED, {"": int}, MIXED, {"": int}),
        (ROWS, {"run": from_one}, ROWS, {"": int}),
        (ROWS, {}, np.delete(ROWS, 4), {"": int}),
        (MIXED, RUN, REMIXED[1:], RUN),
    ],
)
def test_two_tables_are_paired_by_their_runs(tables):
    data = read_tables(*tables)
    assert len(data.theta) == len(tables[2])
    np.testing.assert_allclose(data.each_run(data.choose([])), simulate(data.theta))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ((MIXED, RUN, ROWS, {}), "design.csv are not in order"),
        ((MIXED, INDEXED, ROWS, {"": int}), "design.csv are not in order"),
        ((MIXED, {"index": "position"} | RUN, ROWS, {"index": int}), "design.csv are not in order"),
        ((MIXED, {"": int}, MIXED, {"": "position"}), "design.csv are not in order"),
        ((MIXED, {"node": int}, ROWS, {}), "to judge by the column 'node'"),
        ((ROWS, {}, MIXED, {"sim": "box_{}".format}), "y.csv are not in order"),
        ((ROWS, RUN, MIXED, {"case": from_one}), "to judge by the column 'case'"),
        ((ROWS, {"tag": word}, MIXED, {"tag": word}), "'tag' in different orders"),
        ((ROWS, {"run": from_one}, ROWS, RUN), "Number them alike"),
        ((np.delete(ROWS, 2), RUN, np.delete(ROWS, 5), {"": int}), "lack different runs"),
        ((ROWS, {}, ROWS[1:], RUN), "unclear which are missing"),
        ((ROWS, {"id": int, "sim": from_one}, ROWS, RUN), "numbers its runs in two ways"),
        ((ROWS, RUN | {"id": int}, MIXED, RUN | {"id": "position"}), "differently"),
        ((ROWS, RUN, ROWS // 2, RUN), "give each run its own number"),
    ],
)
def test_two_tables_that_may_be_mismatched_are_refused(tables, message):
    with pytest.raises(ValueError, match=message):
        read_tables(*tables)


def test_run_numbers_in_a_table_without_a_header_are_noticed():
    np.savetxt("y.txt", np.c_[MIXED, simulate(THETA[MIXED])])
    with pytest.raises(ValueError, match="not in order, to judge by the first column"):
        read("y.txt", ROWS, RUN)


@pytest.mark.parametrize(
    "files",
    [
        (MIXED, INDEXED, {run: run for run in ROWS}),
        (MIXED, {"run": from_one}, {run: run + 1 for run in ROWS}),
        (ROWS, {"run": from_one}, {run: run + 1 for run in ROWS[:-1]}),
        (ROWS, {}, {run: run for run in ROWS[1:]}),
        (MIXED, {"model": lambda run: f"M{run + 1:03d}"}, {run: run + 1 for run in ROWS}),
        (ROWS[8:], RUN, {run: run for run in ROWS}),
    ],
)
def test_files_are_paired_by_their_numbers(files):
    data = read_files(*files)
    np.testing.assert_allclose(data.each_run([""]), simulate(data.theta))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ((ROWS, {"run": from_one}, {run: run for run in ROWS}), "y0.txt, which is no run"),
        ((ROWS, {"run": from_one}, {run: run for run in ROWS[1:]}), "two ways"),
        ((MIXED, RUN, {run: row for row, run in enumerate(MIXED)}), "two ways"),
        ((ROWS, RUN, {run: run + 1 for run in ROWS}), "y12.txt, which is no run"),
        ((ROWS, {"": int}, {run: run + 1 for run in ROWS}), "may count from 1"),
        ((ROWS, {}, {run: run + 1 for run in ROWS[:-1]}), "may count from 1"),
        ((ROWS[8:], {}, {run: run for run in ROWS}), "y4.txt, which is no run"),
    ],
)
def test_files_that_may_be_mismatched_are_refused(files, message):
    with pytest.raises(ValueError, match=message):
        read_files(*files)


def test_parameters_that_a_runs_file_repeats_must_be_the_designs():
    for run, (a, b) in enumerate(THETA[MIXED]):
        np.savez(f"{run}.npz", a=a, y=[a, b])
    with pytest.raises(ValueError, match="disagree about a"):
        read("{run}.npz")


def saved_runs(form, arrays):
    """Save `arrays(a)` for each run, and read the runs back."""
    if form == "campaign":
        campaign.run(lambda params: arrays(params["a"]), SPACE, THETA, "runs", workers=0)
        return read_data("runs", None, Ranges(SPACE, {}))
    runs = [arrays(a) for a in THETA[:, 0]]
    if form == "stacked":
        np.savez("all.npz", **{name: [run[name] for run in runs] for name in runs[0]})
        return read("all.npz")
    for number, run in enumerate(runs):
        if form == "npz":
            np.savez(f"{number}.npz", **run)
        elif form == "h5":
            with h5py.File(f"{number}.h5", "w") as file:
                file.update(run)
        else:
            AstropyTable(run).write(f"{number}.{form}")
    return read(f"{{run}}.{form}")


@pytest.mark.parametrize("form", ["csv", "fits", "h5", "npz", "stacked", "campaign"])
def test_runs_on_different_grids_are_noticed_in_every_form(form):
    data = saved_runs(form, lambda a: {"y": X**-a, "r": a * X})
    with pytest.raises(ValueError, match="Runs 0 and 1 have different r"):
        data.coordinates(["y"])
    assert data.grid(["y"], "none") == data.coordinates(["y", "r"]) == []


@pytest.mark.parametrize(
    ("arrays", "name"),
    [
        (lambda a: {"bin": np.arange(5), "log10M": a + X}, "log10M"),
        (lambda a: {"modes": X**3, "k": X / a}, "k"),
        (lambda a: {"pitch": a * np.array([1, 2, 5, 6, 9])}, "pitch"),
        (lambda a: {"": a * X}, "first columns"),
        (lambda a: {"edges": a * np.arange(6)}, "edges"),
        (lambda a: {"x": X[::-1] if a < 1.5 else X}, "x"),
    ],
)
def test_a_grid_is_known_by_its_name_or_its_place(arrays, name):
    data = saved_runs("npz", lambda a: arrays(a) | {"y": X**-a})
    with pytest.raises(ValueError, match=f"have different {name}"):
        data.coordinates(["y"])


def test_each_coordinate_of_a_long_table_must_be_common():
    z = np.repeat([0, 1], 5)
    data = saved_runs("csv", lambda a: {"z": z, "k": np.tile(a * X, 2), "y": a + z})
    with pytest.raises(ValueError, match="have different k"):
        data.coordinates(["y"])


def test_each_axis_of_a_square_output_needs_a_common_grid():
    data = saved_runs("npz", lambda a: {"z": X, "k": a * X, "y": np.outer(X, X**-a)})
    with pytest.raises(ValueError, match="have different k"):
        data.coordinates(["y"])


def test_a_grid_spread_over_the_columns_of_a_flat_table_must_be_common():
    np.savetxt("y.txt", np.c_[THETA, simulate(THETA)], header="x0 x1 y0 y1")
    with pytest.raises(ValueError, match="have different x"):
        read("y.txt").coordinates(["y0", "y1"])


@pytest.mark.parametrize(
    ("arrays", "found"),
    [
        (lambda a: {"x": X, "mass": a * X, "error": a * X}, ["x"]),
        (lambda a: {"k": X, "k_mean": X + a / 100}, ["k"]),
        (lambda a: {"y_linear": a * X, "sigma": a * X}, []),
        (lambda a: {"density": X**-a, "speed": a * np.sin(X), "m": a + 0 * X}, []),
    ],
)
def test_further_outputs_and_errors_are_no_grid(arrays, found):
    data = saved_runs("csv", lambda a: arrays(a) | {"y": X**-a})
    assert data.coordinates(["y"]) == [(name, -1, X.tolist()) for name in found]


def typed_axes(data, k, z):
    return power_axes(data, data.each_run(["P"]), Selection(["P"], k, z))


def test_typed_wavenumbers_must_be_those_in_the_files():
    data = saved_runs("csv", lambda a: {"k": X, "z": 0 * X, "P": X**-a})
    typed_axes(data, "1:10:5", "0")
    for k, z in (("1:20:5", "0"), ("10:1:5", "0"), ("k", "0.5")):
        with pytest.raises(ValueError, match="differs from"):
            typed_axes(data, k, z)


def test_typed_axes_are_compared_with_a_long_table_and_with_nothing_else():
    z = np.repeat([1e-16, 1], 5)
    data = saved_runs("npz", lambda a: {"z": z, "k": np.tile(X, 2), "k_nl": a, "P": a + z})
    typed_axes(data, "1:10:5", "0,1")
    with pytest.raises(ValueError, match="--k differs from k"):
        typed_axes(data, "1:20:5", "0,1")


def spectra(header):
    for run in range(2):
        np.savetxt(f"{run}.txt", np.c_[X, 1 / X], header=header)
    return read("{run}.txt", ROWS[:2])


def units_of(data, given=None):
    k, power = sorted(data.names, key=lambda name: name.startswith("P"))
    reader = Reader(SPACE, "power", Selection([power], k, "0"), "log", lambda _: [power])
    return spectrum_units(reader, [[Part(Source(data.source), data)]], given)


@pytest.mark.parametrize(
    ("header", "units"),
    [
        *((f"{k} P", "h/Mpc") for k in ("k/h", "k_h", "kh", "k_hMpc", "k[h/Mpc]", "k(h/Mpc)")),
        ("1:k (h/Mpc)  2:P (Mpc/h)^3", "h/Mpc"),
        ("k [h Mpc^-1]  P(k) [h^-3 Mpc^3]", "h/Mpc"),
        (r"k [$h\,{\rm Mpc}^{-1}$] P", "h/Mpc"),
        ("k/h [1/Mpc]  P", "h/Mpc"),
        ("k P\nh/Mpc (Mpc/h)^3", "h/Mpc"),
        ("k in units of h/Mpc\nk P", "h/Mpc"),
        ("k P [Mpc^3/h^3]", "h/Mpc"),
        ("k [1/Mpc] P_h [Mpc^3]", "1/Mpc"),
        ("k P\nMpc^-1 Mpc^3", "1/Mpc"),
        ("k_invMpc P", "1/Mpc"),
        ("A box of 500 Mpc/h\nk P_hh", None),
        ("kfmpc P", None),
        ("k_high P_h", None),
    ],
)
def test_the_units_that_a_header_states(header, units):
    data = spectra(header)
    assert units_of(data) == units
    for given in ("1/Mpc", "h/Mpc"):
        if units in (None, given):
            assert units_of(data, given) == given
        else:
            with pytest.raises(ValueError, match=f"--units is {given}, but 0.txt"):
                units_of(data, given)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("k P\nh/Mpc Mpc^3", "units disagree"),
        ("k [h/kpc] P", "must be in Mpc"),
        ("Cut at 10 h/Mpc\nk P", "Pass --units"),
    ],
)
def test_mixed_or_unclear_units_are_refused(header, message):
    with pytest.raises(ValueError, match=message):
        units_of(spectra(header))


@pytest.mark.parametrize("place", ["column", "metadata"])
@pytest.mark.parametrize("form", ["ecsv", "fits", "h5"])
def test_the_units_that_metadata_state(form, place):
    table = AstropyTable({"k": X, "P": 1 / X})
    if place == "column":
        table["k"].unit = "h/Mpc"
    else:
        table.meta["KUNIT"] = "h/Mpc"
    for run in range(2):
        table.write(
            f"{run}.{form}", **{"path": "t", "serialize_meta": True} if form == "h5" else {}
        )
    assert units_of(read(f"{{run}}.{form}", ROWS[:2])) == "h/Mpc"


def test_the_units_of_arrays():
    with h5py.File("y.h5", "w") as file:
        file.update(k=X, P=np.ones((12, 5)))
        file["k"].attrs["units"] = "h Mpc**-1"
    np.savez("y.npz", k=X, P=np.ones((12, 5)), k_units="h/Mpc")
    images = [fits.ImageHDU(X, fits.Header({"BUNIT": "h/Mpc"}), "k"), fits.ImageHDU(X, name="P")]
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto("y.fits")
    for name in ("y.h5", "y.npz", "y.fits"):
        assert units_of(read(name)) == "h/Mpc"


def test_the_units_that_a_campaigns_command_printed():
    command = r"printf '# 1:k (h/Mpc) 2:P\n0.1 {a}\n0.2 {b}\n'"
    campaign.run(command, SPACE, THETA[:2], "runs", workers=0)
    assert units_of(read_data("runs", None, Ranges(SPACE, {}))) == "h/Mpc"
