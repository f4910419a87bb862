"""A process's posterior mean, arranged so that a prediction takes the fewest operations.

The textbook form is sum_i k(x, x_i) alpha_i. Here everything that does not depend on the point is
multiplied out beforehand, in terms of the vector

    a = log1p(slope * (0, point) + offset).

Its first entry is 1. The others are the warped, centred coordinates, each times its warp, so the
kernel's x is linear in a. The trend is then a quadratic form in a. The scaled squared distance to
a run is a quadratic form that all runs share, plus a term for that run which is linear in a.
"""

import equinox as eqx
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray, namespace, on_cpu
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import GaussianProcess, InputMap, normalised

# Up to this size, one block-diagonal alpha costs less than a separate product for each kernel.
_MERGED_ENTRIES = 2**13


class Mean(eqx.Module):
    """The q component weights at a point of the unit cube. Needs float64."""

    slope: Float[AnyArray, " d+1"]
    offset: Float[AnyArray, " d+1"]
    quadratic: Float[AnyArray, "(d+1)*(d+1) forms"]  # the q trends, and then one for each kernel
    # These two hold one entry for each kernel, or one for all, or none if there is only a trend.
    linear: tuple[Float[AnyArray, "d+1 kernels n"], ...]
    alpha: tuple[Float[AnyArray, "kernels*n _size"], ...]
    kernel: str = eqx.field(static=True)

    @classmethod
    def of(cls, inputs: InputMap, process: GaussianProcess) -> "Mean":
        """Do all that does not depend on the point, with NumPy unless the process is traced."""
        xp = namespace((inputs, process))
        x = process.x
        warps = inputs.nonzero_warps
        to_x = xp.pad(inputs.matrix / warps[:, None], ((1, 0), (0, 0)))  # x = a @ to_x
        to_one = np.eye(len(to_x), 1)  # 1 = a @ to_one
        affine = xp.hstack([to_one, normalised(to_x)])
        trend = process.coefficients.T.reshape(-1, affine.shape[1], affine.shape[1])

        forms = [affine @ trend @ affine.T]
        linear, alpha = [], []
        if xp is jnp or process.hyper.variance.any():
            for group, beta in enumerate(process.hyper.beta):
                forms.append(((to_x * beta) @ to_x.T)[None])
                linear.append(to_one * (x**2 @ beta) - 2 * (to_x * beta) @ x.T)
                alpha.append(process.hyper.variance[group] * process.alpha[group])
        if 0 < len(alpha) * len(x) * len(trend) <= _MERGED_ENTRIES:
            linear = [xp.hstack(linear)]
            alpha = [(jax.scipy if xp is jnp else scipy).linalg.block_diag(*alpha)]
        return cls(
            slope=xp.append(0.0, 2 * xp.sinh(warps / 2)),
            offset=xp.expm1(xp.append(1.0, -warps / 2)),
            quadratic=xp.concatenate(forms).reshape(-1, len(to_x) ** 2).T,
            linear=tuple(block.reshape(len(to_x), -1, len(x)) for block in linear),
            alpha=tuple(alpha),
            kernel=process.kernel,
        )

    def __call__(self, unit: Float[Array, " d"]) -> Float[Array, " q"]:
        a = jnp.log1p(self.slope * jnp.pad(unit, (1, 0)) + self.offset)
        forms = matmul(jnp.outer(a, a).ravel(), self.quadratic)
        if not self.alpha:
            return forms
        q = sum(alpha.shape[1] for alpha in self.alpha)
        stationary = []
        for start, (linear, alpha) in enumerate(zip(self.linear, self.alpha, strict=True), q):
            distance = forms[start : start + linear.shape[1], None] + _linear_term(a, linear)
            stationary.append(matmul(PROFILES[self.kernel](distance).ravel(), alpha))
        return forms[:q] + jnp.concatenate(stationary)


def _linear_term(a: Float[Array, " d+1"], linear: Float[AnyArray, "d+1 kernels n"]) -> Array:
    # Written as a sum, a GPU can fuse this into the exponential that follows.
    if not on_cpu():
        return (a[:, None, None] * linear).sum(0)
    return matmul(a, linear.reshape(len(a), -1)).reshape(linear.shape[1:])
