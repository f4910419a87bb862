"""A process's posterior mean, arranged so that a prediction takes the fewest operations.

The textbook form is sum_i k(x, x_i) alpha_i. Here everything that does not depend on the point is
multiplied out beforehand, in terms of the vector

    a = log1p(slope * (0, point) + offset).

Its first entry is 1. The others are the warped, centred coordinates, each times its warp. Any
features are appended, so the kernel's x is linear in a. The trend is then a quadratic form in a.
The scaled squared distance to a run is a quadratic form that all runs share, plus a term for that
run which is linear in a.
"""

import itertools

import equinox as eqx
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray, is_traced, namespace, on_cpu
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.network import Network
from jaxemu.gp.process import GaussianProcess, InputMap, normalised

# Up to this size, one block-diagonal alpha costs less than a separate product for each kernel.
_MERGED_ENTRIES = 2**13


class Mean(eqx.Module):
    """The q component weights at a point of the unit cube. Needs float64."""

    slope: Float[AnyArray, " d+1"]
    offset: Float[AnyArray, " d+1"]
    quadratic: Float[AnyArray, "a*a forms"]  # the q trends, and then one for each kernel
    # These two hold one entry for each kernel, or one for all, or none if there is only a trend.
    linear: tuple[Float[AnyArray, "a kernels n"], ...]
    alpha: tuple[Float[AnyArray, "kernels*n _size"], ...]
    kernel: str = eqx.field(static=True)
    features: Network | None
    network: Network | None  # an ensemble, from a to the weights

    @classmethod
    def of(cls, inputs: InputMap, process: GaussianProcess) -> "Mean":
        """Do all that does not depend on the point, with NumPy unless the process is traced."""
        xp = namespace((inputs, process))
        x = process.x
        warps = inputs.nonzero_warps
        block_diag = (jax.scipy if xp is jnp else scipy).linalg.block_diag
        to_x = block_diag(inputs.matrix / warps[:, None], np.eye(inputs.feature_count))
        to_x = xp.pad(to_x, ((1, 0), (0, 0)))  # x = a @ to_x
        to_one = np.eye(len(to_x), 1)  # 1 = a @ to_one
        affine = xp.hstack([to_one, normalised(to_x)])
        trend = process.coefficients.T.reshape(-1, affine.shape[1], affine.shape[1])

        forms = [affine @ trend @ affine.T]
        linear, alpha = [], []
        if xp is jnp or process.hyper.variance.any():
            for groups in _sharing_a_kernel(process):
                beta = process.hyper.beta[groups[0]]
                forms.append(((to_x * beta) @ to_x.T)[None])
                linear.append(to_one * (x**2 @ beta) - 2 * (to_x * beta) @ x.T)
                alpha.append(
                    xp.hstack([process.hyper.variance[i] * process.alpha[i] for i in groups])
                )
        if 0 < len(alpha) * len(x) * len(trend) <= _MERGED_ENTRIES:
            linear = [xp.hstack(linear)]
            alpha = [block_diag(*alpha)]
        return cls(
            slope=xp.append(0.0, 2 * xp.sinh(warps / 2)),
            offset=xp.expm1(xp.append(1.0, -warps / 2)),
            quadratic=xp.concatenate(forms).reshape(-1, len(to_x) ** 2).T,
            linear=tuple(block.reshape(len(to_x), -1, len(x)) for block in linear),
            alpha=tuple(alpha),
            kernel=process.kernel,
            features=inputs.features,
            network=None if process.network is None else process.network.after(to_x),
        )

    def __call__(self, unit: Float[Array, " d"]) -> Float[Array, " q"]:
        a = jnp.log1p(self.slope * jnp.pad(unit, (1, 0)) + self.offset)
        if self.features is not None:
            a = jnp.concatenate([a, self.features(unit - 0.5)])
        weights = self._of_processes(a)
        return weights if self.network is None else weights + self.network.of_members(a).mean(0)

    def _of_processes(self, a: Float[Array, " a"]) -> Float[Array, " q"]:
        forms = matmul(jnp.outer(a, a).ravel(), self.quadratic)
        if not self.alpha:
            return forms
        q = sum(alpha.shape[1] for alpha in self.alpha)
        stationary = []
        for start, (linear, alpha) in enumerate(zip(self.linear, self.alpha, strict=True), q):
            distance = forms[start : start + linear.shape[1], None] + _linear_term(a, linear)
            stationary.append(matmul(PROFILES[self.kernel](distance).ravel(), alpha))
        return forms[:q] + jnp.concatenate(stationary)


def _sharing_a_kernel(process: GaussianProcess) -> list[list[int]]:
    """The groups, with neighbours joined if they differ only in their known noise."""
    beta = process.hyper.beta
    if is_traced(beta):
        return [[group] for group in range(len(beta))]
    alike = itertools.groupby(range(len(beta)), key=lambda group: np.asarray(beta)[group].tobytes())
    return [list(groups) for _, groups in alike]


def _linear_term(a: Float[Array, " a"], linear: Float[AnyArray, "a kernels n"]) -> Array:
    # Written as a sum, a GPU can fuse this into the exponential that follows.
    if not on_cpu():
        return (a[:, None, None] * linear).sum(0)
    return matmul(a, linear.reshape(len(a), -1)).reshape(linear.shape[1:])
