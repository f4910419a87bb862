"""The parts of the `camb` model, each fitted in the inputs and coordinates that suit it.

    ln P_linear = shape + tilt,    ln P = shape + boost + feedback

The shape is the linear spectrum at a set amplitude and n_s = 1, so it needs only the six parameters
of the Boltzmann equations. The tilt restores sigma_8 and n_s. The boost is HMcode without feedback
over the shape; it includes the tilt, which spares a call one emulator. These three share a grid
that moves with the sound horizon.
"""

import jax
import numpy as np
import shipping
from camb_runs import SPACE, K, Z, design
from scipy.special import spherical_jn

import jaxemu
from jaxemu import Range, Space
from jaxemu.cosmo.approximate import PIVOT
from jaxemu.cosmo.eisenstein_hu import sound_horizon
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.terms import Term
from jaxemu.emulator.alignment import Alignment, Axis
from jaxemu.emulator.surface import Surface
from jaxemu.numerics.spline import Spline

K_RANGE, Z_RANGE = (1e-4, 30.0), (0.0, 4.0)
LN_K, TIME = Spline(np.log(K)), Spline(np.log1p(Z))

# Boxes around the domain. In these inputs the boost's error is half that in the model's own.
INPUTS = {
    "omega_cb": Range(0.0839, 0.2401, "log"),
    "f_b": Range(0.079, 0.289, "log"),
    "Omega_m": Range(0.1245, 0.667, "log"),
    "f_nu": Range(-1e-6, 0.0667),
    "w_pivot": Range(-1.731, -0.399, "log"),
    "w_early": Range(-2.501, -0.399, "log"),
    "sigma_8": Range(0.549, 1.101, "log"),
    "n_s": Range(0.839, 1.101, "linear"),
    "log10_T_agn": Range(7.299, 8.301, "linear"),
}
SOLVED = ("omega_cb", "f_b", "Omega_m", "f_nu", "w_pivot", "w_early")
TILT = ("omega_cb", "f_b", "Omega_m", "f_nu", "sigma_8", "n_s")
GROWTH = ("Omega_m", "w_pivot", "w_early")

# Seven nodes to each period of the baryon wiggles.
WIGGLE_NODES = np.concatenate(
    [
        np.geomspace(1e-4, 0.02, 20, endpoint=False),
        np.geomspace(0.02, 0.06, 11, endpoint=False),
        np.arange(0.06, 0.385, 0.006),
        [0.392, 0.403, 0.42, 0.445, 0.48],
        np.geomspace(0.53, 30, 22),
    ]
)
FEEDBACK_NODES = np.concatenate([[1e-4, 1e-3, 4e-3, 0.012], np.geomspace(0.03, 30, 24)])
KINK_NODES = np.array([-0.19, -0.1, -0.045, -0.015, 0.015, 0.045, 0.1, 0.19])
KINK_ROUNDING = 0.03  # in ln of the stellar share, so about as much in z

BOOST_DRAWS, FEEDBACK_DRAWS, AMPLITUDE_DRAWS = 3, 3, 2
GROWTH_RUNS = 416
SMOOTH = "squared_exponential"


def named(theta):
    return PowerParameters(SPACE).values(theta)


def inputs(names, theta):
    """The space of `names`, and their values at `theta`."""
    values = named(theta.reshape(-1, theta.shape[-1]))
    return Space({name: INPUTS[name] for name in names}), {name: values[name] for name in names}


def fit(names, theta, logarithms, **options):
    """One kernel for each part gives up a little accuracy for twice the speed."""
    y = np.exp(logarithms.reshape(-1, *logarithms.shape[theta.ndim - 1 :]))
    emulator = jaxemu.fit(*inputs(names, theta), y, "log", method="map", kernels=1, **options)
    print(emulator, emulator.info["scores"], flush=True)
    return shipping.compact(emulator)


def wiggle_axis():
    """ln k plus ln of the sound horizon, in which the baryon wiggles stand still."""
    theta = np.vstack([SPACE.sample(512), SPACE.from_unit(np.indices([2] * 9).reshape(9, -1).T)])
    values = named(theta)
    with jax.enable_x64():
        positions = -np.log(sound_horizon(values["omega_cb"], values["omega_b"]))
    alignment = Alignment.fit(*inputs(("omega_cb", "f_b"), theta), positions)
    return Axis(Spline(np.log(WIGGLE_NODES)), alignment).covering(alignment.shift(values))


def ln_variance(linear, h):
    """ln sigma_8^2 of spectra at z = 0, on K."""
    x = K * 8 / h[:, None]
    integrand = K**3 * linear * (3 * spherical_jn(1, x) / x) ** 2 / (2 * np.pi**2)
    return np.log(np.trapezoid(integrand, np.log(K)))


def matter_terms(runs):
    """The linear spectrum, and the nonlinear one without feedback."""
    theta, axis = runs["draws"], wiggle_axis()
    first, n_s = named(theta[:, 0]), named(theta)["n_s"]
    primordial = np.log(runs["A_s"])[..., None] + (n_s[..., None] - 1) * np.log(K / PIVOT)
    transfer = np.log(runs["linear"]) - primordial[:, :1]
    variance = ln_variance(np.exp(transfer[:, 0]), first["h"])

    def aligned(curves):
        pairs = zip(curves, axis.nodes(first), strict=True)
        return np.array([LN_K.resample(curve, nodes) for curve, nodes in pairs])

    shape = transfer - variance[:, None, None]
    tilt = np.repeat(primordial[:, :1] + variance[:, None, None], len(Z), axis=1)
    boost = np.log(runs["gravity"][:, :BOOST_DRAWS], dtype=float) - shape[:, None]
    shared = fit(SOLVED, theta[:, 0], aligned(shape), components=32, kernel=SMOOTH)
    rest = {
        "linear": fit(TILT, theta[:, 0], aligned(tilt), components=2),
        "nonlinear": fit(
            (*SOLVED, "sigma_8", "n_s"),
            theta[:, :BOOST_DRAWS],
            aligned(boost),
            components=32,
            kernel=SMOOTH,
        ),
    }
    return [
        Term(Surface.of([shared, own], Axis(TIME), axis), role, K_RANGE, Z_RANGE)
        for role, own in rest.items()
    ]


def ln_stellar_share(values, z):
    """ln of the stars' share of a halo's baryons, before its cap (Mead et al. 2021, Table 4)."""
    heating = values["log10_T_agn"][..., None] - 7.8
    stars = (0.0201 - 0.0030 * heating) * 10 ** ((0.409 + 0.0224 * heating) * z)
    return np.log(stars / values["f_b"][..., None])


def across_kink(curves, values, time):
    """Interpolate (nz, nk) curves in time, across the kink where the stars use up the gas.

    The curves are a smooth function plus a quadratic in the gas that is left. The quadratic is the
    one that leaves the smallest sixth differences. The result has its kink slightly rounded.
    """

    def gas_terms(ln_share):
        return (-np.expm1(ln_share)[:, None]) ** [1, 2]

    known = gas_terms(np.minimum(ln_stellar_share(values, Z), 0))
    weights = np.linalg.lstsq(np.diff(known, 6, axis=0), np.diff(curves, 6, axis=0))[0]
    ln_share = ln_stellar_share(values, np.expm1(time))
    ramp = np.clip(ln_share + KINK_ROUNDING, 0, 2 * KINK_ROUNDING)
    capped = np.minimum(ln_share, KINK_ROUNDING) - ramp**2 / (4 * KINK_ROUNDING)
    return TIME.resample(curves - known @ weights, time, axis=0) + gas_terms(capped) @ weights


def kink_axis():
    """ln(1 + z), warped so that the feedback's kink, between z = 1.5 and 2.9, stands still."""
    theta = SPACE.sample(512)
    today, earlier = ln_stellar_share(named(theta), np.array([0.0, 1.0])).T
    end, positions = TIME.nodes[-1], np.log1p(today / (today - earlier))
    alignment = Alignment.fit(*inputs(("f_b", "log10_T_agn"), theta), positions, ends=(0, end))
    near = alignment.home + KINK_NODES
    below, above = np.linspace(0, near[0], 8)[:-1], np.linspace(near[-1], end, 4)[1:]
    return Axis(Spline(np.concatenate([below, near, above])), alignment)


def feedback_term(runs):
    """HMcode with feedback over HMcode without."""
    rows, columns = kink_axis(), Axis(Spline(np.log(FEEDBACK_NODES)))
    draws = slice(-FEEDBACK_DRAWS, None)
    theta = runs["draws"][:, draws].reshape(-1, len(SPACE.names))
    ratio = np.log(runs["feedback"][:, draws] / runs["gravity"][:, draws], dtype=float)
    curves = LN_K.resample(ratio.reshape(-1, len(Z), len(K)), columns.spline.nodes)
    aligned = [
        across_kink(own, named(point), time)
        for own, point, time in zip(curves, theta, rows.nodes(named(theta)), strict=True)
    ]
    emulator = fit(tuple(INPUTS), theta, np.array(aligned), components=20, kernel=SMOOTH)
    return Term(Surface.of([emulator], rows, columns), "baryons", K_RANGE, Z_RANGE)


def amplitude(runs):
    """A_s / sigma_8^2: the growth factor, which costs nothing to sample, times the rest."""
    free, theta = design(GROWTH_RUNS), runs["draws"][:, :AMPLITUDE_DRAWS]
    ratio = np.log(runs["A_s"][:, :AMPLITUDE_DRAWS] / named(theta)["sigma_8"] ** 2)
    names = (*SOLVED, "n_s")
    parts = [
        fit(GROWTH, free, -2 * shipping.ln_growth(named(free)), kernel=SMOOTH),
        fit(names, theta, ratio + 2 * shipping.ln_growth(named(theta))),
    ]
    return jaxemu.combine(inputs(names, theta)[0], parts)
