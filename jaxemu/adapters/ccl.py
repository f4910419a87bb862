"""Power spectra for pyccl (Chisari et al. 2019), in its units: 1/Mpc and Mpc^3."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyccl
from jaxtyping import ArrayLike, Float

from jaxemu.adapters.spectra import Source, spectrum
from jaxemu.adapters.translation import EQUAL_MASSES, Translator, Unsupported, joined
from jaxemu.cosmo.power import FEEDBACK

_FROM_COSMOLOGY = {
    **{name: name for name in ("Omega_c", "Omega_b", "h", "n_s", "Omega_k", "T_ncdm", "mu_0")},
    "Omega_nu_mass": "Omega_nu",
    "w0": "w_0",
    "wa": "w_a",
    "Neff": "N_eff",
    "T_CMB": "T_cmb",
}
_NAMES = _FROM_COSMOLOGY | {
    "sigma8": "sigma_8",
    "A_s": "A_s",
    "mass_split": EQUAL_MASSES,
    FEEDBACK: FEEDBACK,
    "HMCode_logT_AGN": FEEDBACK,
}


class JaxemuPk(pyccl.EmulatorPk):
    """A model as the `matter_power_spectrum` or `transfer_function` of a `pyccl.Cosmology`.

    A cosmology that is outside the model's domain, or has physics that it lacks, raises ValueError.

    Args:
        model: A `PowerSpectrum`, its file or a shipped model's name.
        linear: Serve the linear spectrum, as `transfer_function` needs.
        ignore: pyccl's names of parameters that may differ from what the model holds.
        parameters: Those that pyccl lacks, such as log10_T_agn.
    """

    def __init__(
        self,
        model: Source,
        *,
        linear: bool = False,
        ignore: Collection[str] = (),
        **parameters: float,
    ) -> None:
        self.pk, self.linear, self.parameters = spectrum(model, linear), linear, parameters
        if linear and not self.pk.has_linear:
            raise ValueError("This model has no linear spectrum.")
        self._translator = Translator(self.pk, _NAMES, ignore)

    def __repr__(self) -> str:
        # pyccl hashes a cosmology by its repr, so this must tell all adapters apart.
        return f"JaxemuPk({self.pk!r} at {id(self.pk):#x}, linear={self.linear}, {self.parameters})"

    def _get_pk_at_a(
        self, cosmo: pyccl.Cosmology, a: ArrayLike
    ) -> tuple[Float[np.ndarray, " nk"], Float[np.ndarray, "*na nk"]]:
        self._check_role(cosmo)
        theta = self._translator.parameters(joined(self._read(cosmo), self.parameters))
        k, z = np.exp(pyccl.get_pk_spline_lk(cosmo)), 1 / np.asarray(a, float) - 1
        return k, np.asarray((self.pk.linear if self.linear else self.pk)(theta, k, z), float)

    def _get_pk2d(self, cosmo: pyccl.Cosmology) -> pyccl.Pk2D:
        # On pyccl's own grid the model's tails, and not a polynomial, cover all that it integrates.
        a = pyccl.get_pk_spline_a(cosmo)
        k, power = self._get_pk_at_a(cosmo, a)
        return pyccl.Pk2D(a_arr=a, lk_arr=np.log(k), pk_arr=np.log(power), extrap_order_hik=1)

    def _check_role(self, cosmo: pyccl.Cosmology) -> None:
        if cosmo.lin_pk_emu is self and not self.linear:
            raise Unsupported("A transfer_function must be made with linear=True.")
        has_feedback = self.pk.parameters.knows(FEEDBACK)
        if cosmo.nl_pk_emu is self and cosmo.baryons is not None and has_feedback:
            raise Unsupported(
                "The model has feedback, and baryonic_effects would apply it again. Pass the "
                "model's `gravity_only()`."
            )

    def _read(self, cosmo: pyccl.Cosmology) -> dict[str, Any]:
        # cosmo["sigma8"] is filled in once it is computed; the arguments say what the user set.
        arguments, masses = cosmo.to_dict(), np.atleast_1d(cosmo["m_nu"])
        given = {name: cosmo[name] for name in _FROM_COSMOLOGY}
        given |= {n: arguments[n] for n in ("sigma8", "A_s", "Omega_g") if arguments[n] is not None}
        given["mass_split"] = len(masses) if np.allclose(masses, masses[:1]) else 0
        if not self.linear:
            for_camb = arguments["extra_parameters"].get("camb", {})
            given |= {name: value for name, value in for_camb.items() if name.startswith("HMCode")}
        return given


def pk2d(model: Source, cosmo: pyccl.Cosmology, **options: Any) -> pyccl.Pk2D:
    """The model at one cosmology, for any `p_of_k_a`. The options are those of `JaxemuPk`."""
    return JaxemuPk(model, **options).get_pk2d(cosmo)
