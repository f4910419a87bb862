"""How far a spectrum's source lies from other N-body suites, as smooth modes in k and z.

scripts/build_simulator_errors.py estimates them where Goku, Mira-Titan and Kun overlap.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxemu.core.prediction import Prediction
from jaxemu.core.stored import Stored
from jaxemu.cosmo.power.tails import Limits, remoteness, soft_clip
from jaxemu.cosmo.power.terms import LN_K_REACH, TIME_REACH, Query
from jaxemu.numerics.spline import Spline


class SimulatorError(Stored, kind="simulator-error"):
    """The error of ln P is the sum of the `modes`, each times an independent standard normal.

    They level off beyond their nodes. Far from the observed cosmology they grow by `when_remote`.
    """

    modes: Float[np.ndarray, "r times wavenumbers"]  # the coefficients of the two splines
    times: Spline  # in ln(1 + z)
    wavenumbers: Spline  # in ln k, with k in h/Mpc
    limits: tuple[Limits, Limits] = eqx.field(static=True)  # the ends of those two
    source: str = eqx.field(static=True)  # models of one source share the error
    when_remote: float = eqx.field(static=True, default=1.0)

    def at(self, query: Query) -> Prediction:
        """The error of ln P, about zero."""
        time = soft_clip(jnp.log1p(query.z), list(self.limits[0]), TIME_REACH)
        ln_k = jnp.log(query.k * query.k_unit("h/Mpc"))
        ln_k = soft_clip(ln_k, list(self.limits[1]), LN_K_REACH)
        modes = self.wavenumbers(self.times.blend(jnp.asarray(self.modes), time), ln_k)
        size = 1 + (self.when_remote - 1) * remoteness(query.values)
        sources = ((("simulator", self.source), len(modes)),)
        amplitudes = jnp.full(len(modes), size)
        return Prediction.of_error(amplitudes, modes, jnp.zeros_like(modes[0]), sources)
