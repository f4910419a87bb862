"""Power spectra for jax-cosmo (Campagne et al. 2023), in its units: h/Mpc and (Mpc/h)^3."""

from collections.abc import Callable, Collection
from typing import Any

from jaxtyping import Array, ArrayLike

from jaxemu._jax.tracing import namespace
from jaxemu.adapters.translation import (
    FEEDBACK_NAMES,
    Source,
    Translator,
    joined,
    require_total,
    spectrum,
)
from jaxemu.cosmo.parameters import floats
from jaxemu.cosmo.quantities import host_names

_FROM_COSMOLOGY = host_names("jax_cosmo")
_NAMES = _FROM_COSMOLOGY | FEEDBACK_NAMES | {"omega_nu": "omega_nu", "m_nu": "m_nu"}


def nonlinear_fn(
    model: Source,
    *,
    gravity_only: bool = False,
    linear: bool = False,
    ignore: Collection[str] = (),
    **parameters: ArrayLike,
) -> Callable[..., Array]:
    """The `nonlinear_fn` of jax-cosmo's `angular_cl` and `nonlinear_matter_power`.

    It is differentiable in the cosmology and in `parameters`. A cosmology that is outside the
    model's domain, or has physics that it lacks, raises ValueError, or gives NaN if it is traced.

    Args:
        model: A `PowerSpectrum`, its file or a shipped model's name.
        gravity_only: Leave out the model's feedback.
        linear: Serve the linear spectrum.
        ignore: jax-cosmo's names of parameters that may differ from what the model holds.
        parameters: Those that jax-cosmo lacks, such as log10_T_agn, and omega_nu or m_nu.
            Neutrinos are then a part of Omega_c, so that the background has all the matter.
    """
    pk = spectrum(model, gravity_only)
    require_total(pk, "jax-cosmo")
    translator = Translator(pk, _NAMES, ignore)
    if linear:
        translator = translator.for_linear()
        pk = translator.pk
    translator.check_known(parameters)
    on_grid = pk.linear if linear else pk

    def power(cosmo: Any, k: ArrayLike, a: ArrayLike, transfer_fn: Any = None) -> Array:
        """P at k and a, which broadcast. The model replaces `transfer_fn` too."""
        given = {name: getattr(cosmo, name) for name in _FROM_COSMOLOGY}
        given |= {} if cosmo.gamma is None else {"gamma": cosmo.gamma}
        given = {name: floats(name, value) for name, value in joined(given, parameters).items()}
        theta = translator.parameters(given)
        h = given["h"]
        k_mpc = floats("k", k) * h
        z = 1 / floats("a", a) - 1
        if z.size == 1:
            return h**3 * on_grid(theta, k_mpc.ravel(), z.ravel()).reshape(k_mpc.shape).squeeze()
        k_mpc, z = namespace((k_mpc, z)).broadcast_arrays(k_mpc, z)
        at_pairs = pk.along(theta, k_mpc.reshape(-1, 1), z.ravel(), linear=linear)
        return h**3 * at_pairs.reshape(z.shape).squeeze()

    return power
