import dataclasses
import html
import re
from html.parser import HTMLParser

import numpy as np
import pytest

import jaxemu
from jaxemu import analysis, design, report
from jaxemu.core.stored import Info
from jaxemu.report import verdict

NAME = "<b>x; rm $\\oops{$"
SPACE = jaxemu.Space({NAME: jaxemu.Range(1, 2, unit="<script>"), "b": (0, 1)})
THETA = design.generate(SPACE, 24, kind="sobol")


def simulate(theta):
    a, b = theta.T[..., None]
    return a * np.exp(np.sin(3 * a * np.linspace(0, 1, 12) + 2 * b))


@pytest.fixture(scope="module")
def emulator():
    return jaxemu.fit(SPACE, THETA, simulate(THETA), "log", method="map")


@pytest.fixture
def undrawn(monkeypatch):
    """For tests of a report's words. Rendering its figures takes most of its time."""
    monkeypatch.setattr("jaxemu.report.page._png", lambda figure: "")


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.addresses = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.names.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]


def test_the_report_stands_alone_names_a_wrong_run_and_keeps_text_as_text(tmp_path):
    y = simulate(THETA)
    y[7] *= 1.2
    model = jaxemu.fit(SPACE, THETA, y, "log", method="map")
    findings = report.write_report(model, tmp_path / "report.html", title=NAME)
    page = (tmp_path / "report.html").read_text("utf-8")
    tags = Tags(page)
    assert [finding.answer for finding in findings[2:]] == ["No chains were run.", "Yes: run 7."]
    assert page.index("Yes: run 7.") < page.index("<img")
    assert tags.names.count("img") == 15
    assert all(address.startswith(("data:image/png", "#")) for address in tags.addresses)
    assert not {"b", "script"} & set(tags.names)
    assert html.escape(NAME) in page


@pytest.mark.usefixtures("undrawn")
@pytest.mark.thorough
def test_right_error_bars_are_not_condemned_by_noisy_test_runs(tmp_path):
    def noisy(theta):
        scatter = np.random.default_rng(len(theta)).normal(size=(len(theta), 12))
        return 3 + theta[:, :1] * np.linspace(0, 1, 12) + theta[:, 1:] + 0.05 * scatter

    theta, new = SPACE.sample(96, seed=1), SPACE.sample(50, seed=2)
    model = jaxemu.fit(SPACE, theta, noisy(theta), noise=0.05, method="map", networks=False)

    def answers(**options):
        test = new, noisy(new)
        found = report.write_report(model, tmp_path / "report.html", test=test, **options)
        return [finding.answer for finding in found]

    accuracy, bars, *_ = answers(test_noise=0.05)
    assert bars == "Yes."
    assert float(accuracy.removesuffix("% rms.")) < 0.4  # the noise alone is 1.3%
    assert answers()[1] == "Yes, if the test runs are as noisy as the training runs."


def test_a_shipped_model_is_judged_by_the_scores_that_it_carries(tmp_path):
    pk = jaxemu.load("mira-titan")
    accuracy, bars, *_ = report.write_report(pk, tmp_path / "report.html")
    assert (
        accuracy.answer == verdict.percent(pk.info["scores"]["nonlinear_10_fold"]["rms"]) + " rms."
    )
    assert bars.answer == "Yes."


@pytest.mark.usefixtures("undrawn")
def test_a_stored_model_of_a_design_that_fit_refuses_is_not_called_accurate(tmp_path, monkeypatch):
    line = SPACE.from_unit(np.linspace(0, 1, 24)[:, None] * [1, 1])
    monkeypatch.setattr(jaxemu.fitting.fit, "why_undetermined", lambda *_: None)
    model = jaxemu.fit(SPACE, line, simulate(line), "log", method="map")
    accuracy, bars, *_ = report.write_report(model, tmp_path / "report.html")
    assert (accuracy.answer, bars.answer) == ("Not known over the domain.", "Not checked.")


def test_the_figures_draw_the_models_own_numbers(emulator):
    points = report.plot_design(SPACE, THETA, {"sum": THETA.sum(1)}).axes[-1].lines[0]
    np.testing.assert_allclose(points.get_xydata(), np.c_[THETA[:, 1], THETA.sum(1)])

    curves = [line.get_ydata() for line in report.plot_runs(emulator).axes[0].lines]
    np.testing.assert_allclose(curves, simulate(THETA))

    mean = report.plot_basis(emulator).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(mean, np.log(simulate(THETA)).mean(0))

    validation = analysis.leave_one_out(emulator)
    highest = report.plot_errors(validation).axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(highest, 100 * validation.error.max(0))

    darkest = report.plot_sweeps(emulator).axes[1].lines[-1].get_ydata()
    top, middle = simulate(np.array([[1.5, 1.0], [1.5, 0.5]]))
    np.testing.assert_allclose(darkest, np.log(top / middle), atol=5e-3)

    line = report.plot_weights(emulator, ["b"]).axes[0].lines[0]
    np.testing.assert_allclose(line.get_ydata()[-1], emulator.weights([1.5, 1.0])[0], rtol=1e-5)

    rho = report.plot_correlations(emulator).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(rho, emulator.gp.rho[0])


@pytest.mark.parametrize(
    ("factor", "answer"), [(3, "No: multiply them by 3.0."), (1, "Yes."), (0.2, "Yes, with room")]
)
def test_the_verdict_on_error_bars(factor, answer):
    misses = factor * np.random.default_rng(0).normal(size=(400, 100))
    validation = analysis.Validation(
        "test set", np.zeros((400, 1)), misses / 100, misses, True, 0.1
    )
    assert verdict.error_bars(validation).answer.startswith(answer)
    assert verdict.accuracy(validation).answer == f"{factor}% rms."


@pytest.mark.parametrize("flaw", [{}, {"r_hat": 1.2}, {"ess": 10}, {"divergences": 30}])
def test_the_verdict_on_chains(flaw):
    sound = {"r_hat": 1.01, "ess": 300, "divergences": 0, "chains": 2, "draws": 250}
    assert verdict.chains(sound | flaw).status == ("warning" if flaw else "good")


def test_a_logarithmic_parameter_is_drawn_on_that_scale():
    space = jaxemu.Space({"a": (0, 1), "mass": jaxemu.Range(1e12, 1e15, "log")})
    (panel,) = report.plot_design(space, space.sample(5)).axes
    assert (panel.get_xscale(), panel.get_yscale()) == ("linear", "log")


def test_one_number_is_swept_against_the_parameter_itself():
    line = report.plot_sweeps(lambda theta: theta.prod(-1), space=SPACE).axes[1].lines[0]
    np.testing.assert_allclose(line.get_ydata(), 1.5 * (line.get_xdata() - 0.5), atol=1e-12)


def cells(page):
    """The rows of all the page's tables."""
    rows = re.findall(r"<tr>(.*?)</tr>", re.sub("</?span>", "", page))
    return [[html.unescape(cell) for cell in re.findall(r"<t[dh]>(.*?)</t", row)] for row in rows]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_the_worst_named_output_and_the_gaps_are_reported(emulator, tmp_path, monkeypatch):
    names = (NAME, "long " * 60, "重子\n", *"defghijkl")
    y = np.array(emulator.y)
    y[:, 11] = y[[2, 8], 1] = np.nan
    model = dataclasses.replace(
        emulator,
        runs=dataclasses.replace(emulator.runs, y=y),
        output_names=names,
        empty=np.arange(12) == 11,
        info=Info(dict(emulator.info), empty_runs=[5], empty_outputs=[11]),
    )
    monkeypatch.setattr(analysis, "suspect_runs", lambda _: np.array([8]))
    monkeypatch.setattr("jaxemu.report.layout.MOST_APART", 3)
    monkeypatch.setattr("jaxemu.report.of_outputs.MOST_APART", 3)
    new = SPACE.sample(24, seed=1)
    truth = simulate(new)
    truth[17, :3] /= [1.5, 1.4, 1.3]
    truth[:4, 0] = np.nan
    accuracy, _, _, runs = report.write_report(model, tmp_path / "report.html", test=(new, truth))
    page = (tmp_path / "report.html").read_text("utf-8")
    rows = cells(page)

    assert f"The worst output, with 11% rms, is {NAME}." in accuracy.detail  # 50% / sqrt(20)
    assert "260 of the 288 values" in accuracy.detail
    assert re.findall("<h3>(.*?)</h3>", page, re.S) == [html.escape(name) for name in names[:3]]
    assert [NAME, "20", "11%", "50%"] in [row[:4] for row in rows]
    assert ["17", f"{truth[17, 0]:.5g}"] in [row[:2] for row in rows]
    assert not {"b", "script"} & set(Tags(page).names)
    assert not any("nan" in cell for row in rows for cell in row)
    assert "26 of the 288 training values are missing" in page
    assert "predicted as NaN: l." in page
    # The fit dropped row 5, so its run 8 is the user's row 9.
    assert runs.answer == "Yes: run 9."
    assert ["9", "2", "10"] in rows


def test_one_output_with_narrow_error_bars_is_named_among_many_sound_ones():
    misses = np.random.default_rng(0).normal(size=(60, 40))
    misses[:, 7] *= 4
    validation = analysis.Validation("test set", np.zeros((60, 1)), misses / 100, misses, True, 0.1)
    finding = verdict.error_bars(validation)
    assert (finding.status, finding.answer) == ("warning", "Not for 1 output.")
    assert "output[7]" in finding.detail


def test_predicted_is_drawn_against_true(emulator):
    validation = analysis.leave_one_out(emulator)
    above = report.plot_predicted(validation, "output[3]").axes[0]
    points = np.vstack([line.get_xydata() for line in above.lines[1:]])
    expected = np.c_[simulate(THETA)[:, 3], emulator.leave_one_out().mean[:, 3]]
    np.testing.assert_allclose(np.sort(points, 0), np.sort(expected, 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "given", "lengths"),
    [
        ([1e14, 0.3, 70], {}, [1, 1, 1]),
        ([1, 2, 3], {}, [3]),
        ([1, 2, 3], {"names": ("a", "b", "c")}, [1, 1, 1]),
        ([1e14, 0.3, 70], {"x": np.arange(3.0)}, [3]),
        (np.exp(-(np.linspace(0, 8, 20) ** 2)), {}, [20]),
        (np.r_[np.geomspace(1e4, 10, 20), np.geomspace(1e-5, 1e-7, 15)], {}, [20, 15]),
        (10.0 ** np.random.default_rng(0).integers(-9, 9, 40), {}, [1] * 12),
        ([np.nan, 1e14, 0.3], {}, [1, 1]),
        (np.ones(100_000), {}, [619]),
    ],
)
def test_only_outputs_of_one_kind_share_a_curve(sizes, given, lengths):
    layout = report.Layout.of_outputs(np.outer([1, 1.1], sizes), **given)
    assert [len(curve.outputs) for curve in layout.curves] == lengths


def test_curves_are_drawn_against_the_models_coordinate_in_its_order(emulator):
    x = np.geomspace(100, 0.1, 12)
    (panel,) = report.plot_runs(dataclasses.replace(emulator, coordinate=(*x.tolist(),))).axes
    np.testing.assert_allclose(panel.lines[0].get_xydata(), np.c_[x, simulate(THETA)[0]][::-1])
    assert panel.get_xscale() == "log"
