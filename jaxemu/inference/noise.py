"""The covariance of the data: fixed, emulated or computed, and with the model's error added."""

from functools import singledispatch
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu._jax.precision import matmul
from jaxemu.core.checks import finite_array
from jaxemu.core.function import Named, Opaque, as_model, own_parameters
from jaxemu.covariance.emulator import CovarianceEmulator, Frame
from jaxemu.covariance.matrices import positive_definite
from jaxemu.numerics import linalg

PROBES = 8

Whitened = tuple[Float[Array, "n m"], Float[Array, ""]]


class Noise(eqx.Module):
    """A covariance C of the bins that are kept."""

    def whiten(self, vectors: Float[Array, "n k"], params: Named) -> Whitened:
        """Rows whose inner products are u^T C^-1 v, and ln det C."""
        return whiten_by(self.cholesky(params), vectors)

    def cholesky(self, params: Named) -> Float[Array, "k k"]:
        raise NotImplementedError

    def largest_weights(self) -> Float[np.ndarray, " k"] | None:
        """About the most that the diagonal of C^-1 reaches, or None if that is not known."""
        return None


class FixedNoise(Noise):
    frame: Frame

    def __init__(self, matrix: Float[np.ndarray, "k k"]) -> None:
        self.frame = Frame.of(np.linalg.cholesky(matrix))

    def whiten(self, vectors: Float[Array, "n k"], params: Named) -> Whitened:
        return matmul(vectors, self.frame.inverse), jnp.asarray(self.frame.log_det)

    def cholesky(self, params: Named) -> Any:
        return self.frame.root

    def largest_weights(self) -> Float[np.ndarray, " k"]:
        return (self.frame.inverse**2).sum(1)


class EmulatedNoise(Noise):
    emulator: Opaque

    def whiten(self, vectors: Float[Array, "n k"], params: Named) -> Whitened:
        return self.emulator.value.whiten(vectors, own_parameters(self.emulator.value, params))

    def cholesky(self, params: Named) -> Float[Array, "k k"]:
        return self.emulator.value.cholesky(own_parameters(self.emulator.value, params))

    def largest_weights(self) -> Float[np.ndarray, " k"]:
        emulator = self.emulator.value
        white, _ = emulator.whiten(np.eye(emulator.bins), emulator.space.sample(PROBES))
        return (np.asarray(white, float) ** 2).sum(-1).max(0)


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
        return sigma * linalg.cholesky(matrix / sigma / sigma.T)


def whiten_by(lower: Float[Array, "k k"], vectors: Float[Array, "n k"]) -> Whitened:
    return linalg.solve_lower(lower, vectors.T).T, 2 * jnp.log(jnp.diag(lower)).sum()


def whiten_with_modes(
    noise: Noise, modes: Float[Array, "r k"] | None, vectors: Float[Array, "n k"], params: Named
) -> Whitened:
    """`Noise.whiten` for C + modes^T modes. With few modes, only an r x r matrix is factorised."""
    if modes is None:
        return noise.whiten(vectors, params)
    both, log_det = noise.whiten(jnp.concatenate([vectors, modes]), params)
    white, modes = both[: len(vectors)], both[len(vectors) :]
    if len(modes) >= white.shape[1]:
        white, extra = whiten_by(_cholesky_plus_one(matmul(modes.T, modes)), white)
        return white, log_det + extra
    # This is Woodbury's identity as a sum of squares: the residual that the best amplitudes of the
    # modes leave, and those amplitudes. The usual difference cancels when the modes dominate.
    lower = _cholesky_plus_one(matmul(modes, modes.T))
    half, extra = whiten_by(lower, matmul(white, modes.T))
    amplitudes = linalg.solve_lower(lower, half.T, transposed=True).T
    return jnp.hstack([white - matmul(amplitudes, modes), amplitudes]), log_det + extra


def _cholesky_plus_one(gram: Float[Array, "r r"]) -> Float[Array, "r r"]:
    return linalg.cholesky(gram + jnp.eye(len(gram), dtype=gram.dtype))


def mock_correction(
    kind: str | None, mocks: Any, bins: int, varying: bool
) -> tuple[float, int | None]:
    """The factor on a sample covariance, and the degrees of freedom of the Student-t form."""
    if kind is None and mocks is None:
        return 1.0, None
    if kind not in ("hartlap", "student-t") or not isinstance(mocks, int | np.integer):
        raise ValueError(
            'Give both `mocks`, an integer, and `correction`, "hartlap" or "student-t".'
        )
    if varying:
        raise ValueError(
            "A correction applies to one sample covariance matrix. An emulator that was fitted to "
            "realizations includes its own uncertainty already."
        )
    least = bins + (3 if kind == "hartlap" else 1)
    if mocks < least:
        raise ValueError(f"The {kind} correction needs {least} mocks for {bins} bins; got {mocks}.")
    if kind == "hartlap":
        return (mocks - 1) / (mocks - bins - 2), None
    return (mocks - 1) / (mocks - bins), int(mocks - bins)


@singledispatch
def noise_of(
    covariance: Any, bins: int, keep: np.ndarray, scale: float, modes: np.ndarray | None
) -> tuple[Noise, np.ndarray | None]:
    """The covariance of the kept bins, and the constant modes that could not be added to it."""
    if callable(covariance):
        return ComputedNoise(Opaque(as_model(covariance)), keep, bins), modes
    matrix = finite_array(covariance, "The covariance")
    if matrix.shape != (bins, bins):
        raise ValueError(
            f"The covariance must have shape ({bins}, {bins}), before any cut; got {matrix.shape}."
        )
    advice = "A sample covariance needs more mocks than bins."
    matrix = scale * positive_definite(matrix[np.ix_(keep, keep)], "The covariance", advice=advice)
    return FixedNoise(matrix if modes is None else matrix + modes.T @ modes), None


@noise_of.register(CovarianceEmulator)
def _emulated_noise(
    covariance: CovarianceEmulator, bins: int, keep: np.ndarray, _: float, modes: np.ndarray | None
) -> tuple[Noise, np.ndarray | None]:
    if covariance.bins != bins:
        raise ValueError(f"The covariance has {covariance.bins} bins for {bins} data.")
    return EmulatedNoise(Opaque(covariance.cut(keep))), modes
