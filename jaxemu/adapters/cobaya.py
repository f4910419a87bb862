"""A theory for Cobaya (Torrado & Lewis 2021), in its units: 1/Mpc and Mpc^3."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from cobaya.log import LoggedError
from cobaya.theories.camb import CAMB
from cobaya.theories.classy import classy
from cobaya.theories.cosmo import BoltzmannBase
from cobaya.theory import Provider, Theory
from cobaya.tools import combine_1d, str_to_list
from jaxtyping import Float

from jaxemu._jax.tracing import ForkedError
from jaxemu.adapters.boltzmann_settings import (
    NEUTRINO_NAMES,
    camb_feedback,
    camb_physics,
    class_feedback,
    class_physics,
    standard_names,
    with_standard_neutrinos,
)
from jaxemu.adapters.translation import (
    Translator,
    Unsupported,
    fields_of,
    spectrum,
    to_own_contrast,
    warn_of_extrapolation,
)
from jaxemu.cosmo.quantities import ASSUMED, FEEDBACK, MEANINGS, host_names, meaning

FIELDS = {"delta_tot": "total", "delta_nonu": "cold"}
K_MIN = 1e-5
_WIGGLES = (0.01, 0.6)  # the k in 1/Mpc between which the baryon wiggles need finer steps
_LN_K_STEPS = (0.1, 0.025, 0.1)  # below, across and above the wiggles
_Z_STEP = 0.1  # in ln(1 + z)
_REQUEST_OPTIONS = ("z", "k_max", "nonlinear", "vars_pairs", "hubble_units", "k_hunit")

_ACOUSTIC_SCALE = ("cosmomc_theta", "thetastar", "theta_s_100", "100*theta_s")
_NO_EFFECT = (
    *("tau", "zrei", "deltazrei", "Alens", "r", "nt", "ntrun"),
    *("tau_reio", "z_reio", "reionization_width", "A_L", "n_t", "alpha_t"),
    *_ACOUSTIC_SCALE,
)
NAMES: dict[str, str | None] = {
    **host_names("camb", preferred=("omega_c", "A_s", "ln10^10A_s")),
    **host_names("classy", preferred=("omega_c",)),
    **{name: name for name in (*MEANINGS, *ASSUMED)},
    **dict.fromkeys(_NO_EFFECT),
}
DERIVED = {name: str(NAMES[name]) for name in ("sigma8", "As", "S8", "H0", "omegam")}

# What a Boltzmann code beside the model must be given, for the background and for perturbations.
_BACKGROUND = {"omega_m", "omega_b", "omega_nu", "h", "w_0", "w_a", "Omega_k", "N_eff"}
_PRIMORDIAL = {"sigma_8", "n_s", "alpha_s", "k_pivot"}
_CAMB_DEFAULTS = {"mnu": 0.06, "num_massive_neutrinos": 1}


class JaxemuPk(Theory):
    """Provides `Pk_interpolator`, `Pk_grid`, sigma8, As, S8, H0 and omegam from a model.

    The parameters have CAMB's names, CLASS's or jaxemu's. A point outside the model's domain has
    zero likelihood, and physics that the model lacks stops the run.

    Options:
        model: A shipped model's name, a file or a `PowerSpectrum`.
        gravity_only: Leave out the model's feedback.
        ignore: Parameters that may differ from what the model holds, or that it does not know.
    """

    model: Any = None
    gravity_only: bool = False
    ignore: Sequence[str] | str | None = None
    speed: float = 1000.0

    def initialize(self) -> None:
        with self._stopping(ValueError):
            if self.model is None:
                raise ValueError('Set the option `model`, for example to "goku".')
            self._pk = spectrum(self.model, self.gravity_only)
        self._translator = Translator(self._pk, NAMES, self.ignore or ())
        self._listed = str_to_list(getattr(self, "provides", None) or [])
        # What the likelihoods have requested so far
        self._z = np.empty(0)
        self._k_max = _WIGGLES[1]
        self._interpolated = False
        self._wanted: set[tuple[tuple[str, ...], bool]] = (
            set()
        )  # a pair of fields, and if nonlinear
        self._derived: set[str] = set()

    def get_can_support_params(self) -> list[str]:
        known = [name for name, standard in self._translator.names.items() if standard]
        return [*known, *NEUTRINO_NAMES]

    def get_can_provide_params(self) -> list[str]:
        # Beside a Boltzmann code the user lists `provides`, and that code provides the rest.
        known = [name for name, own in DERIVED.items() if self._pk.parameters.knows(own)]
        return [name for name in known if name in self._listed or not self._listed]

    def must_provide(self, **requirements: Any) -> list[str]:
        super().must_provide(**requirements)
        for name, options in requirements.items():
            if name in DERIVED:
                self._derived.add(name)
            else:
                with self._stopping(ValueError):
                    self._add_request(name, options or {})
        # Where the acoustic scale is sampled, H0 comes from the Boltzmann code.
        standard = [self._translator.names.get(name) or "" for name in self.input_params]
        has_h = "h" in map(meaning, standard)
        return [] if has_h or "H0" in self.get_can_provide_params() else ["H0"]

    def initialize_with_provider(self, provider: Provider) -> None:
        super().initialize_with_provider(provider)
        inputs = [*self.input_params, *self.input_params_extra]
        with self._stopping(ValueError), jax.enable_x64():
            # This runs again when requirements are added, so it starts from the whole model.
            is_linear = self._pk.has_linear and not any(flag for _, flag in self._wanted)
            self._serving = self._translator.for_linear() if is_linear else self._translator
            self._settings: dict[str, Any] = {}
            k_max = self._k_max
            for code in provider.model.theory.values():
                if isinstance(code, BoltzmannBase):
                    self._settings |= settings_beside(code, self._serving, inputs, self._derived)
                    switch_off_transfers(code)
                    # CAMB's own spectrum would reach this far, whatever was requested.
                    k_max = max(k_max, code.extra_args.get("kmax") or 0)
            self._serving.check(standard_names([*inputs, *self._settings]))
            self._k = _wavenumbers(k_max)
            self._nodes = _filled(self._z) if self._interpolated else self._z
            spectra = fields_of(self._serving.pk)
            self._grids = {
                (field, flag): spectra[FIELDS[field]].at(self._k, self._nodes, linear=not flag)
                for pair, flag in self._wanted
                for field in pair
            }
        warn_of_extrapolation(self._pk, self._k_max, self._z.max(initial=0), "1/Mpc")

    def calculate(self, state: dict[str, Any], want_derived: bool = True, **params: float) -> bool:
        try:
            # Minimisers and Fisher matrices take steps that float32 cannot resolve.
            with self._stopping(Unsupported, ForkedError), jax.enable_x64():
                self._fill(state, with_standard_neutrinos(self._settings | params), want_derived)
        except ValueError as error:
            if self.stop_at_error:
                raise
            self.log.debug("Outside the model's domain: %s", error)
            return False
        return all(np.isfinite(power).all() for power in state["power"].values())

    def get_Pk_grid(
        self, var_pair: Sequence[str] = ("delta_tot", "delta_tot"), nonlinear: bool = True
    ) -> tuple[Float[np.ndarray, " nk"], Float[np.ndarray, " nz"], Float[np.ndarray, "nz nk"]]:
        """Ascending k in 1/Mpc, ascending z with all that were requested, and P in Mpc^3."""
        if (tuple(sorted(var_pair)), nonlinear) not in self._wanted:
            raise LoggedError(
                self.log, f"P(k, z) of {var_pair} with nonlinear={nonlinear} was not requested."
            )
        # The two contrasts are proportional at each k, as they are in CAMB.
        first, second = (self.current_state["power"][field, nonlinear] for field in var_pair)
        power = first if first is second else np.sqrt(first * second)
        return self._k.copy(), self._nodes.copy(), power

    # Only this method is borrowed. A subclass of BoltzmannBase would claim to provide distances.
    get_Pk_interpolator = BoltzmannBase.get_Pk_interpolator

    def _fill(self, state: dict[str, Any], given: Mapping[str, Any], want_derived: bool) -> None:
        theta = self._serving.parameters(given)
        scale = to_own_contrast(self._serving.pk, theta)
        state["power"] = {key: scale * np.asarray(grid(theta)) for key, grid in self._grids.items()}
        for name in self._derived if want_derived else ():
            state["derived"][name] = self._serving.derived(given, theta, DERIVED[name])

    def _add_request(self, name: str, options: Mapping[str, Any]) -> None:
        if not {"z", "k_max"} <= set(options) <= set(_REQUEST_OPTIONS):
            raise ValueError(
                f"{name} needs z and k_max, and may have {', '.join(_REQUEST_OPTIONS[2:])}; got "
                f"{list(options)}."
            )
        if options.get("hubble_units") or options.get("k_hunit"):
            raise ValueError(
                "hubble_units and k_hunit must be False: as from CAMB, k is in 1/Mpc and P in "
                "Mpc^3."
            )
        pairs = _pairs(options.get("vars_pairs") or [("delta_tot", "delta_tot")])
        served = [field for field, matter in FIELDS.items() if matter in fields_of(self._pk)]
        if lacking := sorted({field for pair in pairs for field in pair} - set(served)):
            raise ValueError(
                f"{name} is requested for {', '.join(lacking)}, but the model has only "
                f"the spectrum of {' and of '.join(served)}."
            )
        self._z = combine_1d(options["z"], self._z)
        self._k_max = max(self._k_max, options["k_max"])
        flags = map(bool, _flattened(options.get("nonlinear", True)))
        self._wanted |= set(itertools.product(pairs, flags))
        self._interpolated |= name == "Pk_interpolator"

    @contextmanager
    def _stopping(self, *kinds: type[Exception]) -> Iterator[None]:
        """Make these errors stop the run. Cobaya would take them for zero likelihood."""
        try:
            yield
        except kinds as error:
            raise LoggedError(self.log, "%s", str(error)) from None


def _flattened(option: Any) -> set[Any]:
    """The values in an option, which Cobaya takes singly or in any nesting of collections."""
    if isinstance(option, str) or not isinstance(option, Iterable):
        return {option}
    return set().union(*map(_flattened, option))


def _pairs(option: Any) -> set[tuple[str, ...]]:
    """The pairs of fields in `vars_pairs`, which is a list of pairs or a single one."""
    is_single = isinstance(next(iter(option)), str)
    return {tuple(sorted(pair)) for pair in ([option] if is_single else option)}


def _wavenumbers(k_max: float) -> Float[np.ndarray, " nk"]:
    edges = (K_MIN, *_WIGGLES, 1.1 * k_max)
    pieces = [
        np.geomspace(low, high, math.ceil(math.log(high / low) / step) + 1)
        for (low, high), step in zip(itertools.pairwise(edges), _LN_K_STEPS, strict=True)
    ]
    return np.unique(np.concatenate(pieces))


def _filled(z: Float[np.ndarray, " requested"]) -> Float[np.ndarray, " nz"]:
    """The redshifts for a cubic spline: 0, `z`, and enough between them to make four or more."""
    given = np.union1d(z, [0.0] if z.max() > 0 else [_Z_STEP])
    least = 3 if len(given) < 4 else 1
    between = [
        np.linspace(low, high, 1 + max(least, math.ceil((high - low) / _Z_STEP)))[1:-1]
        for low, high in itertools.pairwise(np.log1p(given))
    ]
    return np.union1d(given, np.expm1(np.concatenate(between)))


def settings_beside(
    code: BoltzmannBase, translator: Translator, inputs: Collection[str], derived: Collection[str]
) -> dict[str, Any]:
    """The physical settings of a Boltzmann code that Cobaya does not hand to `JaxemuPk`.

    The two must describe one cosmology. So this raises `Unsupported` if the code would miss one of
    the theory's `inputs`, or the reverse. `derived` names what the theory provides.
    """
    theirs = [
        *code.get_attr_list_with_helpers("input_params"),
        *code.get_attr_list_with_helpers("input_params_extra"),
    ]
    settings, defaults = _settings_and_defaults(code)

    def meanings(names: Collection[str]) -> set[str]:
        return {meaning(translator.names.get(name) or "") for name in names}

    seen = meanings([*theirs, *settings])
    seen |= {"h"} if set(_ACOUSTIC_SCALE) & {*theirs, *settings} else set()
    needed = _BACKGROUND | (_PRIMORDIAL if _solves_perturbations(code) else set())
    missed = [name for name in inputs if meanings([name]) <= needed - seen]
    missed += [name for name in inputs if name in NEUTRINO_NAMES and name not in theirs]
    if missed := [name for name in missed if name not in translator.ignore]:
        # Cobaya gives CLASS only the parameters that no other theory takes.
        advice = ", and list it in that code's `requires`" if isinstance(code, classy) else ""
        raise Unsupported(
            f"{code} would run without {', '.join(missed)}. Give it under that code's own "
            f"name{advice}."
        )
    unseen = [name for name in theirs if name not in (*inputs, *derived, *translator.ignore)]
    if missed := [name for name in unseen if translator.names.get(name)]:
        raise Unsupported(f"{code} takes {', '.join(missed)}; add it to this theory's `requires`.")
    given = seen | (meanings(inputs) & {FEEDBACK})
    defaults = {name: value for name, value in defaults.items() if not meanings([name]) & given}
    return dict.fromkeys(unseen) | defaults | settings


def switch_off_transfers(code: BoltzmannBase) -> None:
    """Tell a CAMB that now solves only the background that it has no transfer functions.

    Settings such as kmax turn them on, and CAMB then crashes when it looks for them.
    """
    if not isinstance(code, CAMB):
        return
    if not code.needs_perts:
        code.extra_args.pop("WantTransfer", None)
        code.extra_attrs["WantTransfer"] = False
    elif code.extra_attrs.get("WantTransfer") is False:  # a later requirement needs them
        del code.extra_attrs["WantTransfer"]


def _settings_and_defaults(code: BoltzmannBase) -> tuple[dict[str, Any], dict[str, Any]]:
    """The physics among a code's `extra_args`, and what it takes for parameters left out."""
    if isinstance(code, CAMB):
        # Cobaya moves the primordial and the nonlinear settings out of extra_args.
        arguments = code.extra_args | code.initial_power_args | code.nonlin_args
        return camb_physics(arguments), _CAMB_DEFAULTS | camb_feedback(arguments)
    if isinstance(code, classy):
        return {"N_ncdm": 0} | class_physics(code.extra_args), class_feedback(code.extra_args)
    return dict(code.extra_args), {}


def _solves_perturbations(code: BoltzmannBase) -> bool:
    if isinstance(code, CAMB):
        return code.needs_perts
    return bool(code.extra_args.get("output", True))
