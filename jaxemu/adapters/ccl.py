"""Power spectra for pyccl (Chisari et al. 2019), in its units: 1/Mpc and Mpc^3."""

from collections.abc import Collection
from typing import Any, Literal

import jax
import numpy as np
import pyccl
from jaxtyping import ArrayLike, Float

from jaxemu.adapters.boltzmann_settings import camb_feedback, camb_physics
from jaxemu.adapters.translation import (
    FEEDBACK_NAMES,
    Source,
    Translator,
    Unsupported,
    fields_of,
    joined,
    require_total,
    sharing_species,
    spectrum,
    to_own_contrast,
)
from jaxemu.cosmo.quantities import EQUAL_MASSES, FEEDBACK, host_names

_FROM_COSMOLOGY = host_names("ccl")
_OPTIONAL = ("sigma8", "A_s", "Omega_g")
_NAMES = _FROM_COSMOLOGY | FEEDBACK_NAMES | {"mass_split": EQUAL_MASSES}
_COLD_ADVICE = 'For a tracer of cold matter, pass `pk2d(model, cosmo, matter="cold")` as p_of_k_a.'


class JaxemuPk(pyccl.EmulatorPk):
    """A model as the `matter_power_spectrum` or `transfer_function` of a `pyccl.Cosmology`.

    A cosmology that is outside the model's domain, or has physics that it lacks, raises ValueError.

    Args:
        model: A `PowerSpectrum`, its file or a shipped model's name.
        gravity_only: Leave out the model's feedback.
        linear: Serve the linear spectrum, as `transfer_function` needs.
        matter: "cold" for dark matter and baryons, which only `pk2d` serves. The result
            is the spectrum of their own contrast, as CAMB gives it.
        ignore: pyccl's names of parameters that may differ from what the model holds.
        parameters: Those that pyccl lacks, such as log10_T_agn.
    """

    def __init__(
        self,
        model: Source,
        *,
        gravity_only: bool = False,
        linear: bool = False,
        matter: Literal["total", "cold"] = "total",
        ignore: Collection[str] = (),
        **parameters: float,
    ) -> None:
        pk = spectrum(model, gravity_only or linear)
        if matter == "total":
            require_total(pk, "pyccl", _COLD_ADVICE)
        elif matter == "cold" and pk.has_cold:
            pk = fields_of(pk)[matter]
        else:
            raise ValueError(f'matter is {matter!r}; give "total", or "cold" with a cold spectrum.')
        translator = Translator(pk, _NAMES, ignore)
        self._translator = translator.for_linear() if linear else translator
        self._translator.check_known(parameters)
        self.pk = pk
        self.linear = linear
        self.parameters = parameters

    def __repr__(self) -> str:
        # pyccl hashes a cosmology by its repr, so this must tell all adapters apart.
        return f"JaxemuPk({self.pk!r} at {id(self.pk):#x}, linear={self.linear}, {self.parameters})"

    def _get_pk_at_a(
        self, cosmo: pyccl.Cosmology, a: ArrayLike
    ) -> tuple[Float[np.ndarray, " nk"], Float[np.ndarray, "*na nk"]]:
        self._check_role(cosmo)
        k = np.exp(pyccl.get_pk_spline_lk(cosmo))
        z = 1 / np.asarray(a, float) - 1
        with jax.enable_x64():
            theta = self._translator.parameters(joined(self._read(cosmo), self.parameters))
            power = (self.pk.linear if self.linear else self.pk)(theta, k, z)
            return k, to_own_contrast(self.pk, theta) * np.asarray(power)

    def _get_pk2d(self, cosmo: pyccl.Cosmology) -> pyccl.Pk2D:
        # Filling pyccl's whole grid keeps it from extrapolating the spectrum with a polynomial.
        a = pyccl.get_pk_spline_a(cosmo)
        k, power = self._get_pk_at_a(cosmo, a)
        # At times before its grid, as in CMB lensing, pyccl scales P by the growth factor.
        cosmo.compute_growth()
        return pyccl.Pk2D(a_arr=a, lk_arr=np.log(k), pk_arr=np.log(power), extrap_order_hik=1)

    def _check_role(self, cosmo: pyccl.Cosmology) -> None:
        if cosmo.lin_pk_emu is self or cosmo.nl_pk_emu is self:
            require_total(self.pk, "pyccl", _COLD_ADVICE)
        if cosmo.lin_pk_emu is self and not self.linear:
            raise Unsupported("A transfer_function must be made with linear=True.")
        has_feedback = self.pk.parameters.knows(FEEDBACK)
        if cosmo.nl_pk_emu is self and cosmo.baryons is not None and has_feedback:
            raise Unsupported(
                "The model has feedback, and baryonic_effects would apply it again. Pass "
                "gravity_only=True."
            )

    def _read(self, cosmo: pyccl.Cosmology) -> dict[str, Any]:
        # cosmo["sigma8"] is filled in once it is computed; the arguments say what the user set.
        arguments = cosmo.to_dict()
        given = {name: cosmo[name] for name in _FROM_COSMOLOGY if name not in _OPTIONAL}
        given |= {name: arguments[name] for name in _OPTIONAL if arguments[name] is not None}
        given["mass_split"] = sharing_species(np.atleast_1d(cosmo["m_nu"]))
        return joined(given, self._extra_physics(arguments["extra_parameters"]))

    def _extra_physics(self, extra: dict[str, Any]) -> dict[str, Any]:
        """What may change this spectrum among a cosmology's `extra_parameters`."""
        for_camb = extra.get("camb") or {}
        physics = camb_physics(for_camb)
        if self.linear:
            physics = {name: physics[name] for name in physics if not name.startswith("HMCode")}
        elif FEEDBACK not in map(_NAMES.get, self.parameters):
            physics = camb_feedback(for_camb) | physics
        return physics | {name: value for name, value in extra.items() if name != "camb"}


def pk2d(model: Source, cosmo: pyccl.Cosmology, **options: Any) -> pyccl.Pk2D:
    """The model at one cosmology, for any `p_of_k_a`. The options are those of `JaxemuPk`."""
    return JaxemuPk(model, **options).get_pk2d(cosmo)
