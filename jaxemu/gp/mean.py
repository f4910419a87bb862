"""A process's posterior mean, arranged so that a prediction takes the fewest operations."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import AnyArray, namespace, on_cpu
from jaxemu.gp.inputs import InputMap
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import GaussianProcess, spans, standard

# Up to this size, multiplying by zeros costs less than a separate product for each kernel.
_MERGED_ENTRIES = 2**13


class Mean(eqx.Module):
    """The component weights at a point of the unit cube. Needs float64.

    Let a = log1p(slope * (0, point) + offset), whose first entry is 1 and whose others are the
    bent coordinates times their bends. The trend is a quadratic form in a. So is each kernel's
    squared distance to the centre, and that to a run differs from it by a term linear in a.
    """

    slope: Float[AnyArray, " d+1"]
    offset: Float[AnyArray, " d+1"]
    quadratic: Float[AnyArray, "(d+1)*(d+1) forms"]
    linear: tuple[Float[AnyArray, "d+1 kernels n"], ...]  # one for each kernel, or one for all
    alpha: tuple[Float[AnyArray, "kernels*n _size"], ...]
    kernel: str = eqx.field(static=True)

    @classmethod
    def of(cls, inputs: InputMap, process: GaussianProcess) -> "Mean":
        """Do all that does not depend on the point, with NumPy unless the process is traced."""
        xp, x, hyper = namespace((inputs, process)), process.x, process.hyper
        bend = inputs.nonzero_bend
        lift = xp.pad(inputs.matrix / bend[:, None], ((1, 0), (0, 0)))  # x = a @ lift
        one = np.eye(len(lift), 1)
        affine = xp.hstack([one, standard(lift)])
        trend = process.coefficients.T.reshape(-1, affine.shape[1], affine.shape[1])
        groups = range(len(process.alpha) if xp is jnp or hyper.variance.any() else 0)
        lengths = [((lift * hyper.beta[i]) @ lift.T)[None] for i in groups]
        forms = xp.concatenate([affine @ trend @ affine.T, *lengths])
        linear = [one * (x**2 @ hyper.beta[i]) - 2 * (lift * hyper.beta[i]) @ x.T for i in groups]
        alpha = [hyper.variance[i] * process.alpha[i] for i in groups]
        if 0 < len(groups) * len(x) * len(trend) <= _MERGED_ENTRIES:
            linear, alpha = [xp.hstack(linear)], [_block_diagonal(alpha, spans(process.sizes))]
        return cls(
            xp.append(0.0, 2 * xp.sinh(bend / 2)),
            xp.expm1(xp.append(1.0, -bend / 2)),
            forms.reshape(len(forms), -1).T,
            tuple(own.reshape(len(lift), -1, len(x)) for own in linear),
            tuple(alpha),
            process.kernel,
        )

    def __call__(self, unit: Float[Array, " d"]) -> Float[Array, " q"]:
        a = jnp.log1p(self.slope * jnp.pad(unit, (1, 0)) + self.offset)
        forms = matmul(jnp.outer(a, a).ravel(), self.quadratic)
        if not self.alpha:
            return forms
        count, stationary = sum(alpha.shape[1] for alpha in self.alpha), []
        for start, (linear, alpha) in enumerate(zip(self.linear, self.alpha, strict=True), count):
            distance = forms[start : start + linear.shape[1], None] + _short_product(a, linear)
            stationary.append(matmul(PROFILES[self.kernel](distance).ravel(), alpha))
        return forms[:count] + jnp.concatenate(stationary)


def _block_diagonal(blocks: list[Any], columns: list[slice]) -> Any:
    xp, width = namespace(blocks), columns[-1].stop
    pairs = zip(blocks, columns, strict=True)
    return xp.vstack([xp.pad(own, ((0, 0), (at.start, width - at.stop))) for own, at in pairs])


def _short_product(a: Float[Array, " d+1"], linear: Float[AnyArray, "d+1 kernels n"]) -> Array:
    # A GPU fuses the sum into the exponential, which halves the memory traffic of a batch.
    if not on_cpu():
        return (a[:, None, None] * linear).sum(0)
    return matmul(a, linear.reshape(len(a), -1)).reshape(linear.shape[1:])
