import numpy as np
import pytest

import jaxemu
from jaxemu import cosmo
from jaxemu.cosmo import coyote
from jaxemu.cosmo.power.fit import physical_inputs
from jaxemu.cosmo.power.parameters import PowerParameters

K, Z, TRAINING, TESTS = coyote.spectra()
FEW = (..., slice(None, None, 5), slice(None, None, 4))


@pytest.mark.thorough
def test_the_physics_baseline_gives_ten_times_the_papers_accuracy_in_any_order_of_k_and_z():
    k, z, power = K[::4][::-1], Z[::5][::-1], TRAINING[FEW][:, ::-1, ::-1]
    pk = cosmo.fit_power(coyote.SPACE, coyote.DESIGN, k, z, power, {"h": "cmb"}, method="map")
    assert abs(pk(coyote.TESTS, K[::4], Z[::5]) / TESTS[FEW] - 1).max() < 1e-3
    assert pk.info["physics"] == min(pk.info["physics_trials"], key=pk.info["physics_trials"].get)
    assert pk.info["physics"] != "none"


def test_without_a_whole_cosmology_it_fits_plainly_and_says_what_is_missing():
    with pytest.warns(UserWarning, match="without the physics baseline.*needs h"):
        pk = cosmo.fit_power(coyote.SPACE, coyote.DESIGN, K, 0.0, TRAINING[:, 0], method="map")
    assert pk.info["physics"] == "none"
    assert abs(pk(coyote.TESTS, K, 0.0) / TESTS[:, 0] - 1).max() < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"power": TRAINING.swapaxes(1, 2)}, r"must have shape \(37, 11, 200\)"),
        ({"power": -TRAINING}, "positive, but run 0"),
        ({"k": np.r_[K[1], K[1:]]}, "without repeats"),
        ({"units": "Mpc"}, "units must be"),
        ({"baseline": "camb"}, "baseline must be"),
        ({"matter": "cb"}, "matter must be"),
        ({"names": {"w": "w_0"}}, "Unknown parameter 'w'"),
    ],
)
def test_bad_input_is_refused_with_the_cause(change, message):
    given = {"space": coyote.SPACE, "theta": coyote.DESIGN, "k": K, "z": Z, "power": TRAINING}
    with pytest.raises(ValueError, match=message):
        cosmo.fit_power(**given | change)


@pytest.mark.reference
@pytest.mark.thorough
def test_measured_spectra_in_other_names_and_units(reference, assert_error_bars_hold):
    data = np.load(reference / "mfbox/mfbox.npz")
    names = dict(
        zip(["omega0", "omegab", "hubble", "amp", "ns"], data["names"].tolist(), strict=True)
    )
    space = jaxemu.Space(dict(zip(names, data["bounds"], strict=True)))
    k, power, truth = (data[name][..., data["k"] <= 6.3] for name in ("k", "y", "y_test"))
    pk = cosmo.fit_power(space, data["theta"], k, data["z"], power, names=names, units="h/Mpc")
    prediction = pk.predict(data["theta_test"], k, data["z"], units="h/Mpc")
    assert np.sqrt(np.mean((prediction.mean / truth - 1) ** 2)) <= 6e-3
    assert_error_bars_hold(prediction, truth)


def test_the_physical_inputs_are_those_that_the_space_lacks():
    limits = {"omega_m": (0.12, 0.15), "A_s": (1e-9, 3e-9), "w_0": (-1.3, -0.7), "w_a": (-1, 1)}
    space = jaxemu.Space(limits)
    fixed = {"omega_b": 0.022, "h": 0.7, "n_s": 0.96}
    theta = np.array([[0.14, 2e-9, -1.0, 0.0], [0.14, 1e-9, -1.0, 0.0], [0.13, 2e-9, -0.9, -0.7]])
    decay, ln_sigma_8 = physical_inputs(PowerParameters(space, fixed), theta)(theta).T
    np.testing.assert_allclose(decay, [1, 1, 1.6**0.25])
    assert ln_sigma_8[0] - ln_sigma_8[1] == pytest.approx(np.log(2) / 2)
    assert np.exp(ln_sigma_8[0]) == pytest.approx(0.79, abs=0.02)
    assert physical_inputs(PowerParameters(coyote.SPACE, {"h": "cmb"}), coyote.DESIGN) is None


def test_a_point_of_the_grid_that_no_run_holds_is_refused():
    power = np.where(K[-3] < K, np.nan, TRAINING)
    with pytest.raises(ValueError, match=r"Too few runs have a value at 22 points.*Cut k or z"):
        cosmo.fit_power(coyote.SPACE, coyote.DESIGN, K, Z, power)
