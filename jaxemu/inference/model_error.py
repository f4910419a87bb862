"""The error of the model, as modes whose outer products add to the data's covariance."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu.inference.functions import Named, own_parameters
from jaxemu.inference.noise import EmulatedNoise, FixedNoise, Noise, Whitened, whiten_by
from jaxemu.numerics import linalg

# An emulator's uncorrelated error costs a dense factorisation. It is left out if it adds less than
# this to the expected chi^2 at every one of a few probe points.
_NEGLIGIBLE_CHI2 = 0.01
_PROBES = 8


def flat_modes(modes: Float[Any, "r *shape"], bins: int) -> Float[Any, "r p"]:
    if modes.ndim < 2 or math.prod(modes.shape[1:]) != bins:
        raise ValueError(f"The error's modes must have shape (r, {bins}); got {modes.shape}.")
    return modes.reshape(len(modes), bins)


def predicted_error(model: Any, noise: Noise, keep: np.ndarray) -> Callable[[Named], Array]:
    """The function from parameters to the modes of an emulator's own error."""
    probes = dict(zip(model.space.names, model.space.sample(_PROBES).T, strict=True))
    std = np.asarray(model.predict(probes).independent_std, float).reshape(_PROBES, -1)
    dense = std.any() and not _negligible(std, noise, keep)

    def modes(params: Named) -> Array:
        prediction = model.predict(own_parameters(model, params))
        rows = prediction.modes.reshape(len(prediction.modes), -1)
        if not dense:
            return rows
        return jnp.concatenate([rows, jnp.diag(prediction.independent_std.ravel())[keep]])

    return modes


def _negligible(std: Float[np.ndarray, "probes p"], noise: Noise, keep: np.ndarray) -> bool:
    if keep.max() >= std.shape[1]:
        raise ValueError(f"The model gives {std.shape[1]} values, fewer than there are data.")
    if isinstance(noise, FixedNoise):
        weights = (noise.frame.inverse**2).sum(1)
    elif isinstance(noise, EmulatedNoise):
        emulator = noise.emulator.value
        white, _ = emulator.whiten(np.eye(len(keep)), emulator.space.sample(_PROBES))
        weights = (np.asarray(white, float) ** 2).sum(-1).max(0)
    else:
        return False
    return bool((std[:, keep] ** 2 @ weights).max() < _NEGLIGIBLE_CHI2)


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
    amplitudes = linalg.solve_lower(lower, half.T, transposed=True).T
    return jnp.hstack([white - matmul(amplitudes, modes), amplitudes]), log_det + extra


def _cholesky_plus_one(gram: Float[Array, "r r"]) -> Float[Array, "r r"]:
    return linalg.cholesky(gram + jnp.eye(len(gram), dtype=gram.dtype))
