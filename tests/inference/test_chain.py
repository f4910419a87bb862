import dataclasses
import io
import math

import getdist
import numpy as np
import pytest
from matplotlib import pyplot
from scipy.signal import lfilter

from jaxemu.inference import Chain, corner


def chain_of(**samples):
    shape = next(iter(samples.values())).shape
    bounds = dict.fromkeys(samples, (-10.0, math.inf))
    return Chain(samples, -np.ones(shape), np.zeros(shape, bool), bounds, gradients=0, seconds=0.0)


@pytest.fixture
def chain():
    x, y = np.random.default_rng(0).normal(size=(2, 4, 2000))
    return chain_of(omega_m=x, y=x + y).with_derived(S_8=lambda s: 2 * s["omega_m"])


def test_effective_sample_size_of_an_autoregressive_chain():
    noise = np.random.default_rng(0).normal(size=(4, 20_000))
    ess = chain_of(x=lfilter([1], [1, -0.8], noise)).ess["x"]
    assert ess == pytest.approx(noise.size * 0.2 / 1.8, rel=0.1)


def test_r_hat_sees_a_chain_that_is_shifted_narrow_or_stuck():
    x, first = np.random.default_rng(0).normal(size=(4, 1000)), np.eye(4)[:, :1]
    r_hat = chain_of(good=x, shifted=x + first, narrow=x * (1 - 0.6 * first), stuck=0 * x).r_hat
    assert r_hat.pop("good") < 1.005
    assert min(r_hat.values()) > 1.05


def test_summary_and_intervals(chain):
    assert chain.interval("S_8") == pytest.approx((-2, 2), abs=0.1)
    assert "omega_m" in repr(chain)
    with pytest.raises(KeyError, match="Did you mean 'S_8'"):
        chain["S8"]
    with pytest.raises(ValueError, match="already"):
        chain.with_derived(y=lambda s: s["y"])


def test_getdist_reads_the_chain(chain, tmp_path):
    chain.save_getdist(tmp_path / "new" / "run.v1")
    read = getdist.loadMCSamples(str(tmp_path / "new" / "run.v1"), no_cache=True)
    np.testing.assert_allclose(read.getMeans(), [x.mean() for x in chain.values()], rtol=1e-12)
    assert read.paramNames.getDerivedNames() == ["S_8"]
    assert (read.ranges.getLower("y"), read.ranges.getUpper("y")) == (-10, None)
    assert (read.loglikes == 1).all()
    assert read.getGelmanRubin() < 0.01


def test_an_earlier_run_is_replaced_whole_and_only_on_request(chain, tmp_path):
    chain.save_getdist(tmp_path / "run")
    chain.save_getdist(tmp_path / "run_b")
    shorter = chain_of(x=chain.samples["y"][:2])
    with pytest.raises(ValueError, match="overwrite=True"):
        shorter.save_getdist(tmp_path / "run")
    shorter.save_getdist(tmp_path / "run", overwrite=True)
    assert getdist.loadMCSamples(str(tmp_path / "run"), no_cache=True).numrows == 4000
    assert getdist.loadMCSamples(str(tmp_path / "run_b"), no_cache=True).numrows == 8000
    with pytest.raises(ValueError, match="no space"):
        dataclasses.replace(shorter, samples={"a b": chain.samples["y"]}).save_getdist(
            tmp_path / "c"
        )


def test_contours_hold_68_and_95_percent(chain):
    figure = chain.corner(["omega_m", "y"], truth={"y": 0.0})
    assert len(figure.axes) == 3
    points = np.stack([chain["omega_m"], chain["y"]], axis=1)
    (panel,) = [axes for axes in figure.axes if axes.get_ylabel() == "y"]
    assert panel.get_xlabel() == "omega_m"
    # A band's hole counts as inside it.
    bands = [path.contains_points(points).mean() for path in panel.collections[0].get_paths()]
    assert bands == pytest.approx([0.95, 0.68], abs=0.025)


def test_a_corner_plot_prints_nothing_and_leaves_no_figure_open(chain, capsys):
    before = pyplot.get_fignums()
    low, high = chain.corner(["y"], truth={"y": 20.0}).axes[0].get_xlim()
    assert low < 0 < 20 < high
    assert pyplot.get_fignums() == before
    assert not capsys.readouterr().out
    with pytest.raises(ValueError, match="one has the same value"):
        chain.with_derived(one=lambda s: s["y"] ** 0).corner()


def test_names_and_labels_are_drawn_as_text(chain):
    draws = {r"$\notlatex$": chain["y"]}
    figure = corner({r"$\nor$ this": draws, "other": draws})
    figure.savefig(io.BytesIO(), format="png")
    assert figure.legends[0].get_texts()[0].get_text() == r"$\nor$ this"
