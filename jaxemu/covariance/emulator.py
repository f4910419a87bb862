"""A covariance matrix as a function of named parameters.

`Components` predict d and phi, `gcd` makes a matrix of them, and a `Frame` maps that to the user's
bins. In shapes, p is the number of bins that were fitted, and k the number that a scale cut keeps.
"""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from scipy.linalg import solve_triangular

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import einsum, matmul
from jaxemu._jax.sealed import sealed
from jaxemu.core.checks import finite_array, kept_bins, require_integer
from jaxemu.core.model import Model
from jaxemu.core.prediction import Prediction
from jaxemu.core.propagation import drawn
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.covariance import gcd
from jaxemu.covariance.components import Components
from jaxemu.covariance.mean import MockMean
from jaxemu.numerics import linalg

_FLOAT32_RANGE = 1e37  # the largest variance that float32 is trusted with, and 1 / the smallest


class Frame(Stored, kind="covariance-frame"):
    """The fixed linear map from the whitened bins, which are emulated, to the user's bins.

    The user's covariance is root @ G @ root.T, where G is the matrix of the emulated d and phi.
    The frame holds the bins' units and their near-degeneracy, and is computed once in float64.
    That leaves G near the identity, which float32 can hold.
    """

    root: Float[np.ndarray, "k p"]
    inverse: Float[np.ndarray, "k p"]  # the transpose of the pseudo-inverse
    unseen: Float[np.ndarray, "cut p"]  # an orthonormal basis of the root's null space
    log_det: Float[np.ndarray, ""]  # of root @ root.T

    @classmethod
    def of(cls, root: Float[np.ndarray, "k p"]) -> "Frame":
        """The frame of any square root, or of some of its rows."""
        bins = len(root)
        rotation, upper = np.linalg.qr(root.T, mode="complete")
        inverse = solve_triangular(upper[:bins], rotation[:, :bins].T)
        log_det = 2 * np.log(abs(np.diag(upper))).sum()
        return cls(root, inverse, rotation[:, bins:].T, np.asarray(log_det))

    def whiten(
        self, factors: gcd.Factors, vectors: Float[Array, "r k"]
    ) -> tuple[Float[Array, "r p"], Float[Array, ""]]:
        """Rows whose inner products are u^T C^-1 v, and ln det C."""
        white = gcd.whiten(factors, matmul(vectors, self.inverse))
        log_det = self.log_det + factors.d.sum()
        if not len(self.unseen):
            return white, log_det
        # To marginalise over the bins that were cut, project their directions away.
        basis, upper = linalg.qr(gcd.whiten(factors, jnp.asarray(self.unseen)).T)
        white = white - matmul(matmul(white, basis), basis.T)
        return white, log_det + 2 * jnp.log(abs(jnp.diag(upper))).sum()


class FrameError(Stored, kind="covariance-frame-error"):
    """The error of a frame that came from realizations. It is the same at every point."""

    rotation: Float[np.ndarray, "p p"]  # to the coordinates in which the errors are independent
    std: Float[np.ndarray, "p p"]

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n p p"]:
        """Matrices near the identity, to multiply the frame's root by."""
        errors = jax.random.normal(key, (n, *self.std.shape)) * self.std[None]
        errors = matmul(self.rotation.T, matmul(errors, self.rotation))
        return errors + jnp.eye(len(self.std))[None]


class CovariancePrediction(Prediction):
    """A predicted matrix (..., k, k), and how far the true one may be from it.

    Its modes are the differences of the `draws` from the mean.
    """

    kl: Float[Array, " *batch"]  # the expected KL(true || mean), in nats
    draws: Float[Array, "*batch n k k"]  # matrices that could be the true one

    def computed_vectors(self) -> Float[Array, "*batch n k k"]:
        return self.draws - self.mean[..., None, :, :]


class CovarianceEmulator(Model, kind="covariance"):
    """A cosmology-dependent covariance (Morrison & Schneider 2013), from `fit_covariance`.

    `cov(theta)` is a positive definite matrix (..., k, k), in the units of the training data.
    `theta` is a mapping of names, or an array (..., d). Calls work under jit, vmap and grad.

    Where points had one mock each and no mean was given, `cov.mean` is the fitted mean, a Model.
    Otherwise it is None.
    """

    output_name: ClassVar[str] = "covariance"

    space: Space = eqx.field(static=True)
    theta: Float[np.ndarray, "n d"]
    frame: Frame
    surface: Components  # the name is part of the file format
    frame_error: FrameError | None = None
    mean: MockMean | None = None
    # Each bin's standard deviation also follows this power of its mean, unless this is None.
    mean_power: float | None = eqx.field(static=True, default=None)

    @property
    def bins(self) -> int:
        """The number of bins, k."""
        return len(self.frame.root)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bins, self.bins

    @property
    def fits_float32(self) -> bool:
        """Whether float32 can hold the matrix. Its factors need only half the range."""
        if not isinstance(self.frame.root, np.ndarray):
            return True
        variances = np.vecdot(self.frame.root, self.frame.root)
        return bool(variances.min() >= 1 / _FLOAT32_RANGE and variances.max() <= _FLOAT32_RANGE)

    def value(self, row: Float[Array, " d"], *shared: Any) -> Float[Array, "k k"]:
        return sealed(lambda model, point: gcd.gram(model._root(point)))(self, row)

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        return self.predict(row)

    def cholesky(self, theta: Parameters) -> Float[Array, "*batch k k"]:
        """The lower Cholesky factor, found without forming the matrix."""
        return call(_cholesky, self, self.space.stack(theta))

    def precision(self, theta: Parameters) -> Float[Array, "*batch k k"]:
        """The inverse of the matrix."""
        self.require_precision()
        return call(_precision, self, self.space.stack(theta))

    def log_det(self, theta: Parameters) -> Float[Array, " *batch"]:
        """The logarithm of the determinant."""
        return call(_log_det, self, self.space.stack(theta))

    def log_prob(
        self, residual: Float[ArrayLike, "*batch k"], theta: Parameters
    ) -> Float[Array, " *batch"]:
        """The normalised log-density of `residual`, the data less their mean, under a Gaussian.

        Without a scale cut it takes O(k^2) operations.
        """
        return call(_log_prob, self, self.space.stack(theta), self._as_vectors(residual))

    def whiten(
        self, vectors: Float[ArrayLike, "r k"], theta: Parameters
    ) -> tuple[Float[Array, "*batch r p"], Float[Array, " *batch"]]:
        """The whitened `vectors`, and ln det C.

        The dot product of two whitened rows u and v is u^T C^-1 v.
        """
        return call(_whiten, self, self.space.stack(theta), self._as_vectors(vectors))

    def sample(self, key: PRNGKeyArray, theta: Parameters, n: int) -> Float[Array, "n *batch k"]:
        """`n` zero-mean Gaussian realizations with the predicted covariance."""
        theta = self.space.stack(theta)
        n = require_integer("n", n, 1)
        noise = jax.random.normal(key, (n, *theta.shape[:-1], self.frame.root.shape[1]))
        return call(_realizations, self, theta, noise)

    def predict(self, params: Parameters, draws: int = 64, seed: int = 0) -> CovariancePrediction:
        """The matrix with the emulator's own uncertainty, estimated from `draws` plausible ones."""
        n = require_integer("draws", draws, 1)
        source = (("covariance", self.info, seed), n)

        def predict() -> CovariancePrediction:
            key = jax.random.key(seed)
            return call(_predict, self, *self.inputs(params), key, source=source)

        return drawn(predict, self)

    def cut(self, keep: Any) -> "CovarianceEmulator":
        """The emulator of C[keep][:, keep]; `keep` is a Boolean mask, a slice or indices."""
        bins = kept_bins(keep, self.bins)
        mean = None if self.mean is None else self.mean.of_bins(bins)
        frame = Frame.of(np.asarray(self.frame.root)[bins])
        return dataclasses.replace(self, frame=frame, mean=mean)

    def __repr__(self) -> str:
        return (
            f"CovarianceEmulator({', '.join(self.space.names)} -> {self.bins} bins, "
            f"{len(self.theta)} design points)"
        )

    def _as_vectors(self, values: Any) -> Any:
        if not isinstance(values, jax.Array):
            values = finite_array(values, "The residual")
        if values.shape[-1:] != (self.bins,):
            raise ValueError(
                f"The residual must have shape (..., {self.bins}), not {values.shape}."
            )
        return values

    def _root(self, theta: Float[Array, " d"]) -> Float[Array, "k p"]:
        root = gcd.times_cholesky(self.frame.root, gcd.unpack(self.surface(theta)))
        return root * jnp.exp(self._log_scale(theta))[:, None]

    def _log_scale(self, theta: Float[Array, " d"]) -> Float[Array, " k"]:
        """The logarithm of the factor by which the mean scales each bin's scatter."""
        if self.mean is None or self.mean_power is None:
            return jnp.zeros(self.bins)
        return self.mean_power * self.mean.change(theta)


def _cholesky(model: CovarianceEmulator, theta: Array) -> Array:
    scale = abs(model.frame.root).max(1, keepdims=True)

    def at(point: Array) -> Array:
        lower = linalg.qr_triangle((model._root(point) / scale).T).T
        return scale * lower * jnp.sign(jnp.diag(lower))[None]

    return over_rows(at, theta)


def _whiten(model: CovarianceEmulator, theta: Array, vectors: Array) -> tuple[Array, Array]:
    def at(point: Array) -> tuple[Array, Array]:
        log_scale = model._log_scale(point)
        factors = gcd.unpack(model.surface(point))
        white, log_det = model.frame.whiten(factors, vectors * jnp.exp(-log_scale)[None])
        return white, log_det + 2 * log_scale.sum()

    return over_rows(at, theta)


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


def _realizations(model: CovarianceEmulator, theta: Array, noise: Array) -> Array:
    """Unit normal `noise`, given the predicted covariance."""
    return einsum("...kp,n...p->n...k", over_rows(model._root, theta), noise)


def _predict(
    model: CovarianceEmulator, theta: Array, key: PRNGKeyArray, source: tuple[Hashable, int]
) -> CovariancePrediction:
    _, n = source  # the number of draws

    def at(point: Array) -> CovariancePrediction:
        components_key, frame_key = jax.random.split(key)
        roots = gcd.cholesky(gcd.unpack(model.surface.sample(components_key, point, n)))
        if model.frame_error is not None:
            roots = matmul(model.frame_error.sample(frame_key, n), roots)
        roots = matmul(model.frame.root * jnp.exp(model._log_scale(point))[:, None], roots)
        mean = model.value(point)
        draws = gcd.gram(roots)
        # Squares of the entries themselves would underflow float32.
        scale = jnp.outer(jnp.sqrt(jnp.diag(mean)), jnp.sqrt(jnp.diag(mean)))
        std = scale * jnp.sqrt((((draws - mean[None]) / scale[None]) ** 2).mean(0))
        return CovariancePrediction(
            mean,
            std,
            amplitudes=jnp.full(n, n**-0.5),
            vectors=None,
            independent=jnp.zeros_like(std),
            relative=False,
            sources=(source,),
            kl=_mean_kl(model, point, roots),
            draws=draws,
        )

    # One point at a time, since each holds several arrays of the size of all its draws.
    parts = jax.lax.map(at, theta.reshape(-1, theta.shape[-1]))
    return jax.tree.map(lambda part: part.reshape(theta.shape[:-1] + part.shape[1:]), parts)


def _mean_kl(model: CovarianceEmulator, theta: Array, roots: Float[Array, "n k p"]) -> Array:
    """The mean KL divergence from the prediction of the matrices that have these roots."""
    lower = _cholesky(model, theta)
    ratios = linalg.solve_lower(lower, roots)
    factor = linalg.cholesky(gcd.gram(ratios))
    # Every term of this form is small and positive, so a KL of 1e-6 survives float32.
    log_diagonal = 2 * jnp.log(jnp.diagonal(factor, axis1=1, axis2=2))
    excess = (jnp.expm1(log_diagonal) - log_diagonal).sum() + (jnp.tril(factor, -1) ** 2).sum()
    return 0.5 * excess / len(roots)
