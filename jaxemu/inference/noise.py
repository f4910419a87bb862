"""The covariance of the data: fixed, emulated or computed, behind one interface."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.frame import Frame
from jaxemu.emulator import Emulator
from jaxemu.precision import matmul

EMULATORS = (Emulator, CovarianceEmulator)

Named = Mapping[str, Any]
Whitened = tuple[Float[Array, "n m"], Float[Array, ""]]


@jax.tree_util.register_static
class Opaque:
    """Any object as a constant of a jitted function, which is compiled once for that object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value


def own_parameters(model: Any, params: Named) -> Named:
    """Those that an emulator's space names. Any other model gets them all, and checks them."""
    if isinstance(model, EMULATORS):
        return {name: params[name] for name in model.space.names}
    return params


class Noise(eqx.Module):
    """A covariance C of the bins that are kept."""

    def whiten(self, vectors: Float[Array, "n k"], params: Named) -> Whitened:
        """Rows whose inner products are u^T C^-1 v, and ln det C."""
        return whiten_by(self.cholesky(params), vectors)

    def cholesky(self, params: Named) -> Float[Array, "k k"]:
        raise NotImplementedError


class FixedNoise(Noise):
    frame: Frame

    def __init__(self, matrix: Float[np.ndarray, "k k"]) -> None:
        self.frame = Frame.of(np.linalg.cholesky(matrix))

    def whiten(self, vectors: Float[Array, "n k"], params: Named) -> Whitened:
        return matmul(vectors, self.frame.inverse), jnp.asarray(self.frame.log_det)

    def cholesky(self, params: Named) -> Any:
        return self.frame.root


class EmulatedNoise(Noise):
    emulator: Opaque

    def whiten(self, vectors: Float[Array, "n k"], params: Named) -> Whitened:
        return self.emulator.value.whiten(vectors, own_parameters(self.emulator.value, params))

    def cholesky(self, params: Named) -> Float[Array, "k k"]:
        return self.emulator.value.cholesky(own_parameters(self.emulator.value, params))


class ComputedNoise(Noise):
    function: Opaque
    keep: Int[np.ndarray, " k"]
    bins: int = eqx.field(static=True)

    def cholesky(self, params: Named) -> Float[Array, "k k"]:
        matrix = jnp.asarray(self.function.value(own_parameters(self.function.value, params)))
        if matrix.shape != (self.bins, self.bins):
            raise ValueError(f"The covariance has shape {matrix.shape} for {self.bins} data.")
        matrix = matrix[self.keep][:, self.keep]
        # In the data's own units, the derivative of the factor can overflow float32.
        sigma = jax.lax.stop_gradient(jnp.sqrt(jnp.diag(matrix)))[:, None]
        return sigma * jnp.linalg.cholesky(matrix / sigma / sigma.T)


def whiten_by(lower: Float[Array, "k k"], vectors: Float[Array, "n k"]) -> Whitened:
    return solve_triangular(lower, vectors.T, lower=True).T, 2 * jnp.log(jnp.diag(lower)).sum()


def whiten_with_modes(
    noise: Noise, modes: Float[Array, "r k"] | None, vectors: Float[Array, "n k"], params: Named
) -> Whitened:
    """`Noise.whiten` for C + modes^T modes, factorising only an r x r matrix if r < k."""
    if modes is None:
        return noise.whiten(vectors, params)
    white, log_det = noise.whiten(jnp.concatenate([vectors, modes]), params)
    white, modes = white[: len(vectors)], white[len(vectors) :]
    if len(modes) >= white.shape[1]:
        white, extra = whiten_by(_cholesky_plus_one(matmul(modes.T, modes)), white)
        return white, log_det + extra
    # Woodbury's identity as a sum of squares: what the best amplitudes of the modes leave, and
    # those amplitudes. The usual difference of two terms cancels when the modes dominate.
    lower = _cholesky_plus_one(matmul(modes, modes.T))
    half, extra = whiten_by(lower, matmul(white, modes.T))
    amplitudes = solve_triangular(lower, half.T, lower=True, trans="T").T
    return jnp.hstack([white - matmul(amplitudes, modes), amplitudes]), log_det + extra


def _cholesky_plus_one(gram: Float[Array, "r r"]) -> Float[Array, "r r"]:
    return jnp.linalg.cholesky(gram + jnp.eye(len(gram), dtype=gram.dtype))
