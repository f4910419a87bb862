"""A theory for Cobaya (Torrado & Lewis 2021), in its units: 1/Mpc and Mpc^3."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from cobaya.log import LoggedError
from cobaya.theories.cosmo import BoltzmannBase
from cobaya.theory import Provider, Theory
from cobaya.tools import combine_1d, str_to_list
from jaxtyping import Float

from jaxemu._jax.tracing import ForkedError
from jaxemu.adapters.class_settings import NEUTRINO_NAMES, standard_names, with_standard_neutrinos
from jaxemu.adapters.cobaya_names import DERIVED, NAMES, settings_beside, spare_transfers
from jaxemu.adapters.spectra import spectrum, to_own_contrast, warn_of_tails
from jaxemu.adapters.translation import Translator, Unsupported, meaning

K_MIN = 1e-5
# Steps in ln k: fine across the baryon wiggles, between these two wavenumbers.
_WIGGLES, _FINE_STEP, _COARSE_STEP = (0.01, 0.6), 0.025, 0.1
_TIME_STEP = 0.1  # in ln(1 + z)
_REQUEST_OPTIONS = ("z", "k_max", "nonlinear", "vars_pairs", "hubble_units", "k_hunit")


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
                raise ValueError('Set the option `model`, for example to "mira-titan".')
            self._pk = spectrum(self.model, self.gravity_only)
        self._translator = Translator(self._pk, NAMES, self.ignore or ())
        self._pair = ("delta_nonu" if self._pk.is_cold else "delta_tot",) * 2
        self._listed = str_to_list(getattr(self, "provides", None) or [])
        self._z, self._k_max, self._interpolated = np.empty(0), _WIGGLES[1], False
        self._nonlinear: set[bool] = set()
        self._derived: set[str] = set()

    def get_can_support_params(self) -> list[str]:
        known = [name for name, standard in self._translator.names.items() if standard]
        return [*known, *NEUTRINO_NAMES]

    def get_can_provide_params(self) -> list[str]:
        # `provides` is needed beside a Boltzmann code. What it leaves out is then that code's.
        known = [name for name, (own, _) in DERIVED.items() if self._pk.parameters.knows(own)]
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
            is_linear = True not in self._nonlinear and self._pk.has_linear
            self._serving = self._translator.for_linear() if is_linear else self._translator
            self._settings: dict[str, Any] = {}
            k_max = self._k_max
            for code in provider.model.theory.values():
                if isinstance(code, BoltzmannBase):
                    self._settings |= settings_beside(code, self._serving, inputs, self._derived)
                    spare_transfers(code)
                    # CAMB's own spectrum would reach this far, whatever was requested.
                    k_max = max(k_max, code.extra_args.get("kmax") or 0)
            self._serving.check(standard_names([*inputs, *self._settings]))
            self._k = _wavenumbers(k_max)
            self._nodes = _filled(self._z) if self._interpolated else self._z
            self._grids = {
                nonlinear: self._serving.pk.at(self._k, self._nodes, linear=not nonlinear)
                for nonlinear in self._nonlinear
            }
        warn_of_tails(self._pk, self._k_max, self._z.max(initial=0), "1/Mpc")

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
        if tuple(var_pair) != self._pair or nonlinear not in self._grids:
            raise LoggedError(
                self.log, f"P(k, z) of {var_pair} with nonlinear={nonlinear} was not requested."
            )
        return self._k.copy(), self._nodes.copy(), self.current_state["power"][nonlinear]

    # Cobaya's own, which is built on get_Pk_grid; the rest of that class would claim distances.
    get_Pk_interpolator = BoltzmannBase.get_Pk_interpolator

    def _fill(self, state: dict[str, Any], given: Mapping[str, Any], want_derived: bool) -> None:
        theta = self._serving.parameters(given)
        scale = to_own_contrast(self._serving.pk, theta)
        state["power"] = {
            nonlinear: scale * np.asarray(grid(theta)) for nonlinear, grid in self._grids.items()
        }
        for name in self._derived if want_derived else ():
            standard, unit = DERIVED[name]
            state["derived"][name] = unit * self._serving.derived(given, theta, standard)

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
        fields = _flattened(options.get("vars_pairs") or "delta_tot")
        if fields != set(self._pair):
            raise ValueError(
                f"{name} is requested for {', '.join(sorted(fields))}, but the model has only "
                f"the spectrum of {self._pair[0]}."
            )
        self._z = combine_1d(options["z"], self._z)
        self._k_max = max(self._k_max, options["k_max"])
        self._nonlinear |= set(map(bool, _flattened(options.get("nonlinear", True))))
        self._interpolated |= name == "Pk_interpolator"

    @contextmanager
    def _stopping(self, *kinds: type[Exception]) -> Iterator[None]:
        """Cobaya takes any error but its own for a point of zero likelihood, and goes on."""
        try:
            yield
        except kinds as error:
            raise LoggedError(self.log, "%s", str(error)) from None


def _flattened(option: Any) -> set[Any]:
    """The values in an option, which Cobaya takes singly or in any nesting of collections."""
    if isinstance(option, str) or not isinstance(option, Iterable):
        return {option}
    return set().union(*map(_flattened, option))


def _wavenumbers(k_max: float) -> Float[np.ndarray, " nk"]:
    edges, steps = (K_MIN, *_WIGGLES, 1.1 * k_max), (_COARSE_STEP, _FINE_STEP, _COARSE_STEP)
    pieces = [
        np.geomspace(low, high, math.ceil(math.log(high / low) / step) + 1)
        for (low, high), step in zip(itertools.pairwise(edges), steps, strict=True)
    ]
    return np.unique(np.concatenate(pieces))


def _filled(z: Float[np.ndarray, " requested"]) -> Float[np.ndarray, " nz"]:
    """Zero and `z`, with enough between them for a cubic spline: four or more in all."""
    given = np.union1d(z, [0.0] if z.max() > 0 else [_TIME_STEP])
    least = 3 if len(given) < 4 else 1
    between = [
        np.linspace(low, high, 1 + max(least, math.ceil((high - low) / _TIME_STEP)))[1:-1]
        for low, high in itertools.pairwise(np.log1p(given))
    ]
    return np.union1d(given, np.expm1(np.concatenate(between)))
