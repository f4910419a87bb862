"""A covariance matrix as a function of named parameters."""

import dataclasses
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.precision import einsum, matmul
from jaxemu._jax.sealed import sealed
from jaxemu.core.checks import require_integer
from jaxemu.core.model import Model, call
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.covariance import gcd
from jaxemu.covariance.frame import Frame
from jaxemu.covariance.matrices import finite_array, kept_bins
from jaxemu.numerics import linalg

_FLOAT32_RANGE = 1e37


class Surface(Stored):
    """The packed components d and phi over the domain, with their uncertainty."""

    def __call__(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        raise NotImplementedError

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        raise NotImplementedError


class FrameError(Stored, kind="covariance-frame-error"):
    """The uncertainty that all parameter values share, when the frame came from realizations."""

    rotation: Float[np.ndarray, "p p"]  # to the coordinates in which the errors are independent
    std: Float[np.ndarray, "p p"]

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n p p"]:
        """Matrices near the identity, to multiply the frame's root by."""
        errors = jax.random.normal(key, (n, *self.std.shape)) * self.std[None]
        errors = matmul(self.rotation.T, matmul(errors, self.rotation))
        return errors + jnp.eye(len(self.std))[None]


class CovariancePrediction(NamedTuple):
    """A predicted matrix, and how far the true one may be from it."""

    mean: Float[Array, "*batch k k"]
    std: Float[Array, "*batch k k"]
    kl: Float[Array, " *batch"]  # the expected KL(true || mean), in nats
    draws: Float[Array, "*batch n k k"]  # matrices that could be the true one


class CovarianceEmulator(Model, kind="covariance"):
    """What `fit_covariance` returns. Every prediction is positive definite by construction.

    `theta` is a mapping or an array (..., d), and leading axes broadcast. Outside the domain,
    concrete input raises ValueError and traced input gives NaN.
    """

    space: Space = eqx.field(static=True)
    theta: Float[np.ndarray, "n d"]
    frame: Frame
    surface: Surface
    frame_error: FrameError | None = None

    @property
    def bins(self) -> int:
        return len(self.frame.root)

    def __call__(self, theta: Parameters) -> Float[Array, "*batch k k"]:
        """The covariance matrix."""
        self._require_range()
        return call(_matrix, self, self.space.stack(theta))

    def cholesky(self, theta: Parameters) -> Float[Array, "*batch k k"]:
        """The lower Cholesky factor, found without forming the matrix."""
        return call(_cholesky, self, self.space.stack(theta))

    def precision(self, theta: Parameters) -> Float[Array, "*batch k k"]:
        """The inverse of the matrix."""
        self._require_range()
        return call(_precision, self, self.space.stack(theta))

    def log_det(self, theta: Parameters) -> Float[Array, " *batch"]:
        """The logarithm of the determinant."""
        return call(_log_det, self, self.space.stack(theta))

    def log_prob(
        self, residual: Float[ArrayLike, "*batch k"], theta: Parameters
    ) -> Float[Array, " *batch"]:
        """The normalised Gaussian log-density of `residual`, in O(k^2) operations if uncut."""
        return call(_log_prob, self, self.space.stack(theta), self._as_vectors(residual))

    def whiten(
        self, vectors: Float[ArrayLike, "r k"], theta: Parameters
    ) -> tuple[Float[Array, "*batch r p"], Float[Array, " *batch"]]:
        """Rows whose inner products are u^T C^-1 v for the rows u, v of `vectors`, and ln det C."""
        return call(_whiten, self, self.space.stack(theta), self._as_vectors(vectors))

    def sample(self, key: PRNGKeyArray, theta: Parameters, n: int) -> Float[Array, "n *batch k"]:
        """`n` zero-mean Gaussian realizations with the predicted covariance."""
        theta, n = self.space.stack(theta), require_integer("n", n, 1)
        noise = jax.random.normal(key, (n, *theta.shape[:-1], self.frame.root.shape[1]))
        return call(_colour, self, theta, noise)

    def predict(self, theta: Parameters, draws: int = 64, seed: int = 0) -> CovariancePrediction:
        """The matrix with the emulator's own uncertainty, estimated from `draws` plausible ones."""
        self._require_range()
        predictor = _predictor(require_integer("draws", draws, 1))
        return call(predictor, self, self.space.stack(theta), jax.random.key(seed))

    def cut(self, keep: Any) -> "CovarianceEmulator":
        """The emulator of C[keep][:, keep]; `keep` is a Boolean mask, a slice or indices."""
        return dataclasses.replace(self, frame=self.frame.cut(kept_bins(keep, self.bins)))

    def __repr__(self) -> str:
        return (
            f"CovarianceEmulator({', '.join(self.space.names)} -> {self.bins} bins, "
            f"{len(self.theta)} design points)"
        )

    def _require_range(self) -> None:
        """Refuse to form a matrix that float32 would fill with zeros or infinities."""
        if jax.enable_x64.value or not isinstance(self.frame.root, np.ndarray):
            return
        variances = np.vecdot(self.frame.root, self.frame.root)
        if variances.min() < 1 / _FLOAT32_RANGE or variances.max() > _FLOAT32_RANGE:
            raise ValueError(
                f"The variances, {variances.min():.1g} to {variances.max():.1g}, are beyond the "
                "range of float32. Call the model inside jax.enable_x64(), or use other units."
            )

    def _as_vectors(self, values: Any) -> Any:
        if not isinstance(values, jax.Array):
            values = finite_array(values, "The residual")
        if values.shape[-1:] != (self.bins,):
            raise ValueError(
                f"The residual must have shape (..., {self.bins}), not {values.shape}."
            )
        return values

    def _factors(self, theta: Float[Array, " d"]) -> gcd.Factors:
        return gcd.unpack(self.surface(theta))

    def _root(self, theta: Float[Array, " d"]) -> Float[Array, "k p"]:
        return gcd.times_cholesky(self.frame.root, self._factors(theta))


def _matrix(model: CovarianceEmulator, theta: Array) -> Array:
    at = sealed(lambda model, point: gcd.gram(model._root(point)))
    return over_rows(partial(at, model), theta)


def _cholesky(model: CovarianceEmulator, theta: Array) -> Array:
    scale = abs(model.frame.root).max(1, keepdims=True)

    def at(point: Array) -> Array:
        lower = linalg.qr_triangle((model._root(point) / scale).T).T
        return scale * lower * jnp.sign(jnp.diag(lower))[None]

    return over_rows(at, theta)


def _whiten(model: CovarianceEmulator, theta: Array, vectors: Array) -> tuple[Array, Array]:
    return over_rows(lambda point: model.frame.whiten(model._factors(point), vectors), theta)


def _precision(model: CovarianceEmulator, theta: Array) -> Array:
    return gcd.gram(_whiten(model, theta, jnp.eye(model.bins))[0])


def _log_det(model: CovarianceEmulator, theta: Array) -> Array:
    return _whiten(model, theta, jnp.zeros((1, model.bins)))[1]


def _log_prob(model: CovarianceEmulator, theta: Array, residual: Array) -> Array:
    @sealed  # the factors of a whole batch would be far larger than its result
    def at(model: CovarianceEmulator, point: Array, rows: Array) -> Array:
        white, log_det = _whiten(model, point, rows.reshape(-1, model.bins))
        chi2 = (white**2).sum(-1).reshape(rows.shape[:-1])
        return -0.5 * (chi2 + log_det + model.bins * math.log(2 * math.pi))

    if theta.ndim == 1:  # one set of factors serves every residual
        return at(model, theta, residual)
    if residual.ndim == 1:
        return over_rows(lambda point: at(model, point, residual), theta)
    batch = jnp.broadcast_shapes(theta.shape[:-1], residual.shape[:-1])
    pairs = [jnp.broadcast_to(x, (*batch, x.shape[-1])) for x in (theta, residual)]
    return over_rows(lambda pair: at(model, *pair), pairs)


def _colour(model: CovarianceEmulator, theta: Array, noise: Array) -> Array:
    return einsum("...kp,n...p->n...k", over_rows(model._root, theta), noise)


@cache  # `call` compiles once for each function object
def _predictor(n: int) -> Callable[..., CovariancePrediction]:
    return partial(_predict, n=n)


def _predict(
    model: CovarianceEmulator, theta: Array, key: PRNGKeyArray, n: int
) -> CovariancePrediction:
    def at(point: Array) -> tuple[Array, ...]:
        surface_key, frame_key = jax.random.split(key)
        roots = gcd.cholesky(gcd.unpack(model.surface.sample(surface_key, point, n)))
        if model.frame_error is not None:
            roots = matmul(model.frame_error.sample(frame_key, n), roots)
        roots = matmul(model.frame.root, roots)
        mean, draws = _matrix(model, point), gcd.gram(roots)
        # Squares of the entries themselves would underflow float32.
        scale = jnp.outer(jnp.sqrt(jnp.diag(mean)), jnp.sqrt(jnp.diag(mean)))
        std = scale * jnp.sqrt((((draws - mean[None]) / scale[None]) ** 2).mean(0))
        return mean, std, _mean_kl(model, point, roots), draws

    # One point at a time, since each holds several arrays of the size of all its draws.
    parts = jax.lax.map(at, theta.reshape(-1, theta.shape[-1]))
    return CovariancePrediction._make(x.reshape(theta.shape[:-1] + x.shape[1:]) for x in parts)


def _mean_kl(model: CovarianceEmulator, theta: Array, roots: Float[Array, "n k p"]) -> Array:
    lower = _cholesky(model, theta)
    ratios = linalg.solve_lower(lower, roots)
    factor = linalg.cholesky(gcd.gram(ratios))
    # A sum of terms that are each small and positive, so that a KL of 1e-6 survives float32.
    log_diagonal = 2 * jnp.log(jnp.diagonal(factor, axis1=1, axis2=2))
    excess = (jnp.expm1(log_diagonal) - log_diagonal).sum() + (jnp.tril(factor, -1) ** 2).sum()
    return 0.5 * excess / len(roots)
