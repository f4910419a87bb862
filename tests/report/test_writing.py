import html
from html.parser import HTMLParser

import numpy as np
import pytest

import jaxemu
from jaxemu import analysis, design, report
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
    assert tags.names.count("img") == 10
    assert all(address.startswith(("data:image/png", "#")) for address in tags.addresses)
    assert not {"b", "script"} & set(tags.names)
    assert html.escape(NAME) in page


def test_right_error_bars_are_not_condemned_by_noisy_test_runs(tmp_path):
    def noisy(theta):
        scatter = np.random.default_rng(len(theta)).normal(size=(len(theta), 12))
        return 3 + theta[:, :1] * np.linspace(0, 1, 12) + theta[:, 1:] + 0.05 * scatter

    theta, new = SPACE.sample(96, seed=1), SPACE.sample(50, seed=2)
    model = jaxemu.fit(SPACE, theta, noisy(theta), noise=0.05, method="map")

    def answer(**options):
        test = new, noisy(new)
        return report.write_report(model, tmp_path / "report.html", test=test, **options)[1].answer

    assert answer(test_noise=0.05) == "Yes."
    assert answer() == "Yes, if the test runs are as noisy as the training runs."


def test_a_shipped_model_is_judged_by_the_scores_that_it_carries(tmp_path):
    pk = jaxemu.load("mira-titan")
    accuracy, bars, *_ = report.write_report(pk, tmp_path / "report.html")
    assert (
        accuracy.answer == verdict.percent(pk.info["scores"]["nonlinear_10_fold"]["rms"]) + " rms."
    )
    assert bars.answer == "Yes."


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
