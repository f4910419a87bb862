"""The built-in simulator: matter power spectra from CAMB (Lewis, Challinor & Lasenby 2000)."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Float
from scipy.interpolate import CubicSpline

from jaxemu.cosmo.background import hubble_from_cmb
from jaxemu.cosmo.parameters import NAMES as COSMOLOGY
from jaxemu.cosmo.parameters import Cosmology, checked, require_choice, standard_parameters
from jaxemu.cosmo.quantities import (
    FEEDBACK,
    NEUTRINO_EV_PER_OMEGA,
    STANDARD_N_EFF,
    T_CMB,
    by_meaning,
    unknown_cosmological_name,
)

TRIAL_A_S = 2e-9  # rescaled to give the wanted sigma_8
NAMES = (*COSMOLOGY, FEEDBACK)
LEAST_NORMAL_MASS = 0.06  # eV; a smaller sum is given to one neutrino
K_LIMITS = (5e-5, 200.0)  # 1/Mpc; CAMB starts just below the first, and the last takes minutes
MAX_REDSHIFTS = 255  # CAMB holds 256, and z = 0 is always among them
FEEDBACK_LIMITS = (6.5, 9.5)
MATTER = {"total": "delta_tot", "cold": "delta_nonu"}
# Beyond this redshift CAMB's nonlinear models need the linear spectrum to this wavenumber.
EARLY_Z = 4.0
EARLY_K_MAX = 20.0

_ONE_AT_A_TIME = threading.Lock()  # CAMB's Fortran has global state


@dataclass(frozen=True)
class CambRecipe:
    """CAMB's settings for one family of spectra."""

    gravity_only: str  # CAMB's name of the nonlinear model without feedback
    k_max: float
    k_per_logint: int
    T_cmb: float
    normal_ordering: bool = False  # of the neutrinos' masses, in place of three equal ones


RECIPES = {
    "halofit": CambRecipe("takahashi", k_max=10.0, k_per_logint=20, T_cmb=2.725),
    "hmcode": CambRecipe("mead2020", k_max=35.0, k_per_logint=0, T_cmb=2.7255),
}


@dataclass(frozen=True, eq=False)
class CambSimulator:
    """A picklable function from named parameters to one run's spectra.

    It returns the nonlinear "power" and the "linear" one, each (nz, nk) in Mpc^3, with "k", "z"
    and the run's "A_s", "sigma_8" and "h".

    The parameters are omega_m, omega_b, n_s and one of sigma_8 and A_s, or survey names for them.
    Without h, it follows from the CMB's acoustic scale. w_0, w_a, omega_nu (three equal masses),
    N_eff and alpha_s default to -1, 0, 0, 3.044 and 0.

    Args:
        k: wavenumbers in 1/Mpc, in any order.
        z: redshifts, in any order. Above z = 5 Halofit is off by a few percent unless k reaches
            the nonlinear scale, and near z = 10 CAMB turns it off.
        recipe: "halofit" (Takahashi et al. 2012) or "hmcode" (Mead et al. 2021), which adds
            feedback if the parameters hold log10_T_agn.
        matter: "total", or "cold" for the contrast of dark matter and baryons, to which CAMB
            applies the total's nonlinear boost. sigma_8 is always the total's.
        fixed: values of parameters that the calls leave out; h may be "cmb".
    """

    k: Float[np.ndarray, " nk"]
    z: Float[np.ndarray, " nz"]
    recipe: Literal["halofit", "hmcode"] = "halofit"
    matter: Literal["total", "cold"] = "total"
    fixed: Mapping[str, float | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("recipe", self.recipe, RECIPES)
        require_choice("matter", self.matter, MATTER)
        k, z = (np.array(axis, dtype=float, ndmin=1) for axis in (self.k, self.z))
        if k.ndim > 1 or not k.size or not np.all((k >= K_LIMITS[0]) & (k <= K_LIMITS[1])):
            raise ValueError(f"k must be a list of wavenumbers in {list(K_LIMITS)} /Mpc.")
        if z.ndim > 1 or not 0 < z.size <= MAX_REDSHIFTS or not np.all((z >= 0) & (z <= 1000)):
            raise ValueError(f"z must be a list of up to {MAX_REDSHIFTS} redshifts in [0, 1000].")
        self._check(self.fixed)
        object.__setattr__(self, "k", k)
        object.__setattr__(self, "z", z)

    def __call__(self, params: Mapping[str, float]) -> dict[str, np.ndarray]:
        values = self.complete(params)
        free = {name: values[name] for name in ("sigma_8", "A_s", FEEDBACK) if name in values}
        return self.transfer(params).spectra(values["n_s"], alpha_s=values["alpha_s"], **free)

    def transfer(self, params: Mapping[str, float]) -> "Transfer":
        """Solve the Boltzmann equations. This slow step serves any amplitude, tilt and feedback."""
        import camb

        recipe = RECIPES[self.recipe]
        settings = camb_settings(self.complete(params), recipe.T_cmb, recipe.normal_ordering)
        k_max = max(recipe.k_max, self.k.max(), EARLY_K_MAX if self.z.max() > EARLY_Z else 0)
        settings.set_matter_power(
            redshifts=_solved_redshifts(self.z)[::-1].tolist(),
            kmax=k_max,
            k_per_logint=recipe.k_per_logint,
            nonlinear=False,
            silent=True,
        )
        with _camb_to_ourselves():
            return Transfer(self, camb.get_results(settings))

    def complete(self, params: Mapping[str, float]) -> dict[str, float]:
        """One run's parameters with the defaults, or ValueError for a wrong name or value."""
        if twice := [name for name in params if name in self.fixed]:
            raise ValueError(f"{', '.join(twice)} cannot be both varied and fixed.")
        given: dict[str, Any] = {**self.fixed, **params}
        self._check(given)
        feedback = {FEEDBACK: given.pop(FEEDBACK)} if FEEDBACK in given else {}
        if "h" not in by_meaning(given) or given.get("h") == "cmb":
            given["h"] = _hubble_from_cmb(given)
        p = standard_parameters(given, spectrum=True)
        Cosmology.of(p)
        return {name: float(value) for name, value in (p | feedback).items()}

    def _check(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            if name not in NAMES:
                raise ValueError(unknown_cosmological_name(name, NAMES))
            if np.ndim(value):
                raise ValueError(f"{name} must be one number: a call is one run.")
        if FEEDBACK in params:
            if RECIPES[self.recipe].gravity_only != "mead2020":
                raise ValueError('Halofit has no feedback: log10_T_agn needs recipe="hmcode".')
            checked(FEEDBACK, params[FEEDBACK], *FEEDBACK_LIMITS)


def _hubble_from_cmb(given: Mapping[str, Any]) -> Any:
    if any(name.startswith("Omega_") for name in given):
        raise ValueError("The acoustic scale gives h only from physical densities; give h itself.")
    p = standard_parameters({**given, "h": 0.7}, spectrum=True)
    if p["w_a"] or p["N_eff"] != STANDARD_N_EFF:
        raise ValueError(
            "The acoustic scale gives h only for w_a = 0 and the standard N_eff; give h itself."
        )
    with jax.enable_x64():
        return hubble_from_cmb(p["omega_m"], p["omega_b"], p["w_0"])


def camb_settings(
    p: Mapping[str, float], T_cmb: float = T_CMB, normal_ordering: bool = False
) -> Any:
    """CAMB's parameters for the background of a cosmology, which is given in the standard names."""
    import camb

    mass = NEUTRINO_EV_PER_OMEGA * p["omega_nu"]
    is_ordered = normal_ordering and mass >= LEAST_NORMAL_MASS
    massive = 1 if normal_ordering and not is_ordered else 3
    helium = camb.bbn.get_predictor().Y_He(
        p["omega_b"] * (T_CMB / T_cmb) ** 3, p["N_eff"] - STANDARD_N_EFF
    )
    settings = camb.set_params(
        H0=100 * p["h"],
        ombh2=p["omega_b"],
        omch2=p["omega_m"] - p["omega_b"] - p["omega_nu"],
        mnu=mass,
        num_massive_neutrinos=massive if mass else 0,
        neutrino_hierarchy="normal" if is_ordered else "degenerate",
        nnu=STANDARD_N_EFF,
        YHe=helium,
        TCMB=T_cmb,
        w=p["w_0"],
        wa=p["w_a"],
        dark_energy_model="ppf",  # crosses w = -1, and is much faster than the fluid at high k
        WantCls=False,
    )
    # CAMB's own `nnu` would also cool the massive neutrinos, and so change their density.
    settings.num_nu_massless += p["N_eff"] - STANDARD_N_EFF
    # CAMB's own neutrino density differs slightly from m / 93.14 eV; omega_m stays exact.
    settings.omch2 = p["omega_m"] - p["omega_b"] - settings.omnuh2
    return settings


@dataclass(frozen=True, eq=False)
class Transfer:
    """One cosmology's transfer functions, from which further spectra come cheaply."""

    simulator: CambSimulator
    results: Any

    def spectra(
        self,
        n_s: float,
        sigma_8: float | None = None,
        A_s: float = TRIAL_A_S,
        log10_T_agn: float | None = None,
        alpha_s: float = 0.0,
    ) -> dict[str, np.ndarray]:
        """The simulator's output for this tilt and feedback. sigma_8, if given, overrides A_s."""
        import camb

        if log10_T_agn is not None:
            self.simulator._check({FEEDBACK: log10_T_agn})
        results = self.results
        primordial = partial(camb.InitialPowerLaw, ns=n_s, nrun=alpha_s)
        with _camb_to_ourselves():
            results.power_spectra_from_transfer(primordial(As=A_s), silent=True)
            if sigma_8 is not None:
                A_s *= (sigma_8 / results.get_sigma8_0()) ** 2
                results.power_spectra_from_transfer(primordial(As=A_s), silent=True)

            model = results.Params.NonLinearModel
            if log10_T_agn is None:
                model.set_params(RECIPES[self.simulator.recipe].gravity_only)
            else:
                model.set_params("mead2020_feedback", HMCode_logT_AGN=log10_T_agn)
            model.Min_kh_nonlinear = 1e-5  # the default leaves a step at 0.005 h/Mpc
            results.Params.NonLinear = camb.model.NonLinear_pk
            return {
                "linear": self._on_grid(nonlinear=False),
                "power": self._on_grid(nonlinear=True),
                "k": self.simulator.k,
                "z": self.simulator.z,
                "A_s": np.asarray(A_s),
                "sigma_8": np.asarray(results.get_sigma8_0()),
                "h": np.asarray(results.Params.H0 / 100),
            }

    def _on_grid(self, nonlinear: bool) -> Float[np.ndarray, "nz nk"]:
        matter = MATTER[self.simulator.matter]
        nodes, _, power = self.results.get_linear_matter_power_spectrum(
            matter, matter, hubble_units=False, k_hunit=False, nonlinear=nonlinear
        )
        rows = np.searchsorted(_solved_redshifts(self.simulator.z), self.simulator.z)
        spline = CubicSpline(np.log(nodes), np.log(power[rows]), axis=1)
        return np.exp(spline(np.log(self.simulator.k)))


def _solved_redshifts(z: np.ndarray) -> np.ndarray:
    """The redshifts in ascending order, without repeats, and with z = 0 for sigma_8."""
    return np.union1d(z, 0.0)


@contextmanager
def _camb_to_ourselves() -> Iterator[None]:
    """CAMB at its default accuracy, which pyccl lowers for the whole process when it runs."""
    from camb import config

    with _ONE_AT_A_TIME:
        theirs = config.AccuracyTarget
        config.AccuracyTarget = 1
        try:
            yield
        finally:
            config.AccuracyTarget = theirs
