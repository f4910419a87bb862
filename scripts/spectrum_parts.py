"""The parts of a model of CAMB, each fitted in the inputs and coordinates that suit it.

    ln P_linear = shape + tilt,    ln P = shape + boost + feedback

The shape is the linear spectrum at a set amplitude and n_s = 1, so it needs only the parameters of
the Boltzmann equations. The tilt restores sigma_8, n_s and the running. The boost is HMcode without
feedback over the shape; it includes the tilt, which spares a call one emulator. These three share a
grid that moves with the sound horizon. `camb` is made of these parts, and `goku` starts from them.
"""

import dataclasses
from functools import cached_property
from unittest import mock

import camb_runs
import jax
import numpy as np
import shipping
from scipy.special import spherical_jn

import jaxemu
from jaxemu import Range, Space, cosmo
from jaxemu._jax.precision import Float64
from jaxemu.cosmo.approximate import PIVOT
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.terms import Term
from jaxemu.cosmo.quantities import FEEDBACK
from jaxemu.emulator.alignment import Alignment, Axis
from jaxemu.emulator.surface import Surface
from jaxemu.gp.uncertainty import ANCHORS, Uncertainty, chosen_runs
from jaxemu.numerics.spline import Spline

# In these inputs the boost's error is half that in a model's own parameters.
SHAPE = ("omega_cb", "f_b", "Omega_m", "f_nu")
DARK_ENERGY = ("w_pivot", "w_early")
HISTORY = (
    "Omega_de_at_z_1",
    "Omega_de_at_z_4",
)  # where dark energy is slight, its w matters little
MARGIN = 1e-3  # of each input's box around the domain, as a share of its range
SIGMA_8_MARGIN = 1.1  # a factor, where sigma_8 is emulated
SIMPLE_RUNS = 192  # enough for cold matter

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

COLD_INPUTS = ("omega_cb", "Omega_m", "softened_omega_nu", *DARK_ENERGY)
COLD_NODES = np.geomspace(1e-4, 30, 28)
GROWTH_RUNS = 416
SMOOTH = "squared_exponential"


@dataclasses.dataclass(frozen=True)
class Family:
    """The CAMB `runs` of one model, on their grid `k` in 1/Mpc and `z`."""

    space: Space
    runs: dict
    k: np.ndarray
    z: np.ndarray
    k_range: tuple[float, float]
    units: str = "1/Mpc"
    radiation: tuple[str, ...] = ()  # N_eff, if it varies
    primordial: tuple[str, ...] = ("n_s",)

    @property
    def solved(self):
        """The inputs of the Boltzmann equations."""
        return (*SHAPE, *self.radiation, *DARK_ENERGY)

    @property
    def every_input(self):
        return (*self.solved, *HISTORY, "sigma_8", *self.primordial)

    def named(self, theta):
        return PowerParameters(self.space).values(theta)

    def at_draws(self, draws):
        """Every quantity at these draws of each run, with CAMB's own amplitudes."""
        values = self.named(self.runs["draws"][:, draws])
        amplitudes = {
            name: self.runs[name][:, draws] for name in ("A_s", "sigma_8") if name in self.runs
        }
        return {**values, **amplitudes}

    @cached_property
    def _everywhere(self):
        """The quantities at every corner of the domain and at random points."""
        count = len(self.space.names)
        corners = self.space.from_unit(np.indices([2] * count).reshape(count, -1).T)
        return self.named(np.r_[corners, self.space.sample(4096)])

    def over_domain(self, name):
        """One quantity at those points. Where sigma_8 is no parameter, it is emulated."""
        if name in self._everywhere:
            return self._everywhere[name]
        with jax.enable_x64():
            ratio = self.amplitude(
                {own: self._everywhere[own] for own in self.amplitude.space.names}
            )
        return np.sqrt(self._everywhere["A_s"] / np.asarray(ratio))

    def box(self, name):
        """A range of the input `name` that holds the whole domain."""
        low, high = np.sort(self.over_domain(name))[[0, -1]]
        if name not in self._everywhere:
            return Range(low / SIGMA_8_MARGIN, high * SIGMA_8_MARGIN, "log")
        margin = MARGIN * (high - low)
        return Range(low - margin, high + margin)

    def inputs(self, names, values):
        """The space of `names`, and their columns."""
        space = Space({name: self.box(name) for name in names})
        return space, {name: np.ravel(values[name]) for name in names}

    def fit(self, names, values, logarithms, **options):
        leading = np.ndim(values[names[0]])
        y = np.exp(logarithms.reshape(-1, *logarithms.shape[leading:]))
        options = {"method": "map", "one_basis": True, "kernel": SMOOTH} | options
        # Some inputs follow from the others, so the domain is a small part of their box. The runs
        # need not fill the box, and the error bars must be right on the domain alone.
        probes = np.column_stack([self.over_domain(name)[-512:] for name in names])
        with (
            mock.patch("jaxemu.fitting.fit.why_undetermined", return_value=None),
            mock.patch("jaxemu.fitting.training.probes_of", return_value=probes),
        ):
            emulator = jaxemu.fit(*self.inputs(names, values), y, "log", **options)
        emulator = calibrated_at_runs(emulator) if len(y) > ANCHORS else emulator
        print(emulator, emulator.info["scores"], emulator.info["chosen"], flush=True)
        return shipping.compact(emulator)

    def term(self, role, emulators, columns, rows=None):
        surface = Surface.of(emulators, rows or Axis(self.time), columns)
        return Term(surface, role, self.k_range, (0.0, round(float(self.z[-1]), 12)), self.units)

    @cached_property
    def time(self):
        return Spline(np.log1p(self.z))

    def ln_unit(self, values):
        """ln of the model's unit of k, in 1/Mpc."""
        return np.log(values["h"]) if self.units == "h/Mpc" else 0 * values["h"]

    def fixed_axis(self, nodes):
        """The `nodes` within the model's range, and its end."""
        last = self.k_range[1]
        return Axis(Spline(np.log(np.r_[nodes[nodes < 0.85 * last], last])))

    def resampled(self, curves, columns):
        """Each run's curves (runs, ..., k) at its own place on the axis `columns`."""
        values = self.at_draws(0)
        ln_k = columns.nodes(values) + self.ln_unit(values)[:, None]
        spline = Spline(np.log(self.k))
        return np.array([spline.resample(*run) for run in zip(curves, ln_k, strict=True)])

    @cached_property
    def wiggle_axis(self):
        """ln k plus ln of the sound horizon, in which the baryon wiggles stand still."""
        values = self._everywhere
        names = ("omega_m", "omega_b", "omega_nu", "h", "N_eff")
        with jax.enable_x64():
            horizon = cosmo.r_drag({name: values[name] for name in names})
        positions = -np.log(horizon) - self.ln_unit(values)
        inputs = ("omega_cb", "omega_b", *self.radiation, *["h"] * (self.units == "h/Mpc"))
        alignment = Alignment.fit(*self.inputs(inputs, values), positions)
        nodes = WIGGLE_NODES * np.exp(alignment.home) * 147
        low, high = self.k_range
        nodes = np.r_[low, nodes[(nodes > 1.15 * low) & (nodes < 0.9 * high)], high]
        return Axis(Spline(np.log(nodes)), alignment).covering(alignment.shift(values))

    @cached_property
    def _shape_and_tilt(self):
        """The two parts of ln P_linear on the runs' grid, in the model's units."""
        values = self.at_draws(0)
        A_s, n_s, alpha_s, h = (
            np.reshape(values[name], (-1, 1)) for name in ("A_s", "n_s", "alpha_s", "h")
        )
        ln_k = np.log(self.k / PIVOT)
        primordial = np.log(A_s) + (n_s - 1 + alpha_s / 2 * ln_k) * ln_k
        transfer = np.log(self.runs["linear"]) - primordial[:, None]
        x = self.k * 8 / h
        integrand = self.k**3 * np.exp(transfer[:, 0]) * (3 * spherical_jn(1, x) / x) ** 2
        variance = np.log(np.trapezoid(integrand, ln_k) / (2 * np.pi**2))[:, None, None]
        volume = 3 * self.ln_unit(values)[:, None, None]
        tilt = np.repeat(primordial[:, None] + variance, len(self.z), axis=1)
        return transfer - variance + volume, tilt

    def shape(self, **options):
        curves = self.resampled(self._shape_and_tilt[0], self.wiggle_axis)
        names = (*self.solved, *HISTORY, "Omega_de_early")
        return self.fit(names, self.at_draws(0), curves, networks=False, **options)

    def tilt(self):
        # Beyond the runs' grid, a straight line would miss the curvature that the running gives.
        values = self.at_draws(0)
        ln_k = self.wiggle_axis.nodes(values) + self.ln_unit(values)[:, None]
        parabolas = np.polynomial.polynomial.polyfit(
            np.log(self.k), self._shape_and_tilt[1][:, 0].T, 2
        )
        curves = np.einsum("pr,rkp->rk", parabolas, ln_k[..., None] ** np.arange(3))
        curves = np.repeat(curves[:, None], len(self.z), axis=1)
        names = (*SHAPE, *self.radiation, "sigma_8", *self.primordial)
        count = 1 + len(self.primordial)
        return self.fit(names, values, curves, components=count, kernels=1, networks=False)

    def boost(self, **options):
        values = self.at_draws(slice(None))
        volume = 3 * self.ln_unit(values)[..., None, None]
        curves = np.log(self.runs["gravity"], dtype=float) + volume
        curves -= self._shape_and_tilt[0][:, None]
        return self.fit(
            self.every_input, values, self.resampled(curves, self.wiggle_axis), **options
        )

    def cold_term(self):
        """Cold matter over all matter. CAMB gives both the same nonlinear boost."""
        columns = self.fixed_axis(COLD_NODES)
        ratio = self.resampled(np.log(self.runs["cold"] / self.runs["linear"]), columns)
        values = self.at_draws(0)
        first = {name: values[name][:SIMPLE_RUNS] for name in COLD_INPUTS}
        return self.term("cold", [self.cold_emulator(first, ratio[:SIMPLE_RUNS])], columns)

    def cold_emulator(self, values, ratio):
        """The emulator of a `ratio` that is 1 without neutrinos, which free runs also teach it."""
        theta = camb_runs.sobol_design(self.space, len(ratio) // 3, [], seed=2)
        theta[:, [name.endswith("_nu") for name in self.space.names]] = 0
        massless = self.named(theta)
        joined = {name: np.r_[values[name], massless[name]] for name in values}
        ratio = np.r_[ratio, np.zeros((len(theta), *ratio.shape[1:]))]
        return self.fit(tuple(values), joined, ratio, components=10, kernels=1, networks=False)

    def ln_stellar_share(self, values, z):
        """ln of the stars' share of a halo's baryons, uncapped (Mead et al. 2021, Table 4)."""
        heating = values[FEEDBACK][..., None] - 7.8
        stars = (0.0201 - 0.0030 * heating) * 10 ** ((0.409 + 0.0224 * heating) * z)
        return np.log(stars / values["f_b"][..., None])

    def across_kink(self, curves, values, time):
        """Interpolate (nz, nk) curves in time, across the kink where the stars use up the gas.

        The curves are a smooth function plus a quadratic in the gas that is left. The quadratic is
        the one that leaves the smallest sixth differences. The kink is then slightly rounded.
        """

        def gas_terms(ln_share):
            return (-np.expm1(ln_share)[:, None]) ** [1, 2]

        known = gas_terms(np.minimum(self.ln_stellar_share(values, self.z), 0))
        weights = np.linalg.lstsq(np.diff(known, 6, axis=0), np.diff(curves, 6, axis=0))[0]
        ln_share = self.ln_stellar_share(values, np.expm1(time))
        ramp = np.clip(ln_share + KINK_ROUNDING, 0, 2 * KINK_ROUNDING)
        capped = np.minimum(ln_share, KINK_ROUNDING) - ramp**2 / (4 * KINK_ROUNDING)
        smooth = self.time.resample(curves - known @ weights, time, axis=0)
        return smooth + gas_terms(capped) @ weights

    def kink_axis(self):
        """ln(1 + z), warped so that the feedback's kink stands still."""
        values = self._everywhere
        today, earlier = self.ln_stellar_share(values, np.array([0.0, 1.0])).T
        end = self.time.nodes[-1]
        positions = np.log1p(today / (today - earlier))
        inputs = self.inputs(("f_b", FEEDBACK), values)
        inputs = inputs[0].with_transforms({"f_b": "log"}), inputs[1]
        alignment = Alignment.fit(*inputs, positions, ends=(0, end))
        near = alignment.home + KINK_NODES
        below = np.linspace(0, near[0], 8)[:-1]
        above = np.linspace(near[-1], end, 1 + int(np.ceil((end - near[-1]) / 0.1)))[1:]
        return Axis(Spline(np.concatenate([below, near, above])), alignment)

    def feedback_term(self, **options):
        """HMcode with feedback over HMcode without."""
        rows = self.kink_axis()
        columns = self.fixed_axis(FEEDBACK_NODES)
        draws = slice(-self.runs["feedback"].shape[1], None)
        values = self.at_draws(draws)
        ratio = np.log(self.runs["feedback"] / self.runs["gravity"][:, draws], dtype=float)
        curves = self.resampled(ratio, columns)
        times = rows.nodes(values)
        aligned = np.empty((*times.shape, curves.shape[-1]))
        for at in np.ndindex(times.shape[:2]):
            point = {name: values[name][at] for name in ("f_b", FEEDBACK)}
            aligned[at] = self.across_kink(curves[at], point, times[at])
        emulator = self.fit((*self.every_input, FEEDBACK), values, aligned, **options)
        return self.term("baryons", [emulator], columns, rows)

    @cached_property
    def amplitude(self):
        """A_s / sigma_8^2: the growth factor, which costs nothing to sample, times the rest."""
        free = self.named(camb_runs.sobol_design(self.space, GROWTH_RUNS, []))
        values = self.at_draws(slice(2))
        ratio = np.log(values["A_s"] / values["sigma_8"] ** 2)
        growth = ("Omega_m", *DARK_ENERGY, *HISTORY, "Omega_de_early")
        names = (*self.solved, "Omega_de_early", *self.primordial)
        parts = [
            self.fit(growth, free, -2 * shipping.ln_growth(free), networks=False),
            self.fit(names, values, ratio + 2 * shipping.ln_growth(values), networks=False),
        ]
        return jaxemu.combine(self.inputs((*names, *HISTORY), values)[0], parts)


def calibrated_at_runs(emulator):
    """The emulator with bars that hold about 68% and 95% of each component's held-out errors."""
    (layer,) = emulator.layers
    uncertainty = layer.uncertainty.value
    runs = emulator.runs
    with jax.enable_x64():
        x = layer.input_map.on_host(layer.space.to_unit(emulator.theta))
        if uncertainty.learned is None:  # the exact variance would be most of the file
            uncertainty = Uncertainty.of(
                layer.process, x, runs.weights, runs.weight_noise, (), ANCHORS
            )
        variance = uncertainty.unscaled(layer.process, x)
    squares = (layer.held_out[0] - emulator.runs.weights) ** 2 / variance
    if len(uncertainty.anchors):  # the variance falls to the nugget at these
        squares = np.delete(squares, chosen_runs(len(squares), len(uncertainty.anchors)), 0)
    one, two = np.quantile(squares, [0.6827, 0.9545], 0)
    scaled = dataclasses.replace(uncertainty, scale=np.sqrt(one * two / 4))
    return dataclasses.replace(
        emulator, layers=(dataclasses.replace(layer, uncertainty=Float64(scaled)),)
    )
