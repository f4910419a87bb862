"""The components d and phi of a covariance, as functions of the parameters.

There is one class for each way to fit them. Equations are those of Morrison & Schneider (2013).
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.fft import dct

from jaxemu._jax.precision import Float64, in_float64, matmul
from jaxemu._jax.tracing import is_traced, namespace
from jaxemu.core.space import Space
from jaxemu.core.stored import Stored
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp import Hyperparameters
from jaxemu.gp.kernels import PROFILES
from jaxemu.numerics import linalg

_PROFILE = PROFILES["squared_exponential"]  # Eq. 3.10
PAPER_VARIANCE_CUT = 1e-3  # the paper keeps the modes with this share of the variance (Sec. 4.2)


class Components(Stored):
    """d and phi over the domain, packed as in `gcd.pack`. A subclass writes both methods."""

    def __call__(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        """The prediction at one point. Under tracing it is NaN outside the domain."""
        raise NotImplementedError

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        """`n` draws of what the true components could be at one point."""
        raise NotImplementedError


class EmulatedComponents(Components, kind="covariance-emulated"):
    """The fit to matrices. The emulators' outputs, end to end, are the components."""

    emulators: tuple[Emulator, ...]

    def __call__(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        return jnp.concatenate([emulator.value(theta) for emulator in self.emulators])

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        pairs = zip(self.emulators, jax.random.split(key, len(self.emulators)), strict=True)
        return jnp.hstack([emulator.error(theta).sample(own, n) for emulator, own in pairs])


class JointComponents(Components, kind="covariance-joint"):
    """The fit to realizations by HMC: a sum of q modes (Eqs. 3.5-3.7).

    Each mode amplitude is a Gaussian process, averaged over draws from the posterior (Eq. 3.13).
    """

    space: Space = eqx.field(static=True)
    mean: Float[np.ndarray, " m"]
    vectors: Float[np.ndarray, "q m"]
    # The design; each draw's hyperparameters; and its amplitudes times the inverse of Eq. 3.10.
    draws: Float64[tuple[Any, Hyperparameters, Any]]

    def __call__(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        means = in_float64(partial(_means, self.space))(self.draws, theta)
        return self.mean + matmul(means.mean(0), self.vectors)

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        means = in_float64(partial(_means, self.space))(self.draws, theta)
        stds = in_float64(partial(_stds, self.space))(self.draws, theta)
        choice_key, noise_key = jax.random.split(key)
        chosen = jax.random.randint(choice_key, (n,), 0, len(means))
        noise = jax.random.normal(noise_key, (n, len(self.vectors)))
        return self.mean[None] + matmul(means[chosen] + stds[chosen] * noise, self.vectors)


def _cross(space: Space, x: Array, hyper: Hyperparameters, theta: Array) -> Array:
    """The prior covariance of the amplitudes at `theta` with those at the design `x`."""
    point = space.to_unit(theta * space.guard(theta)) - 0.5
    return hyper.covariance(_PROFILE, point[None], x)


def _means(space: Space, draws: Any, theta: Array) -> Float[Array, "draws q"]:
    x, hyper, alpha = draws
    return (_cross(space, x, hyper, theta)[..., 0, :] * alpha).sum(-1)


def _stds(space: Space, draws: Any, theta: Array) -> Float[Array, "draws q"]:
    x, hyper, _ = draws
    cross = _cross(space, x, hyper, theta).mT
    explained = (linalg.solve_lower(prior_root(hyper, x), cross) ** 2).sum((-2, -1))
    return jnp.sqrt(jnp.maximum(hyper.variance - explained, 0) + hyper.nugget)


def prior_root(hyper: Hyperparameters, x: Float[Any, "n d"]) -> Array:
    """The Cholesky factor of each mode's prior covariance over the design (Eq. 3.11)."""
    nugget = hyper.nugget[..., None, None] * jnp.eye(len(x))
    return linalg.cholesky(hyper.covariance(_PROFILE, x, x) + nugget)


def cosine_modes(bins: int) -> Float[np.ndarray, "p p"]:
    """Cosines over the bins, as orthonormal rows. The first is the overall amplitude."""
    return dct(np.eye(bins), norm="ortho", axis=0)


class Polynomial(Stored, kind="covariance-polynomial"):
    """The f features on which d and phi are regressed, as functions on the unit cube.

    Each is a product of up to three rotated coordinates, less its mean over the design.
    """

    axes: Float[np.ndarray, "d d+1"]  # with `origin`, maps the unit cube to (1, u_1, ..., u_d)
    origin: Float[np.ndarray, " d+1"]
    terms: Int[np.ndarray, "f 3"]  # indices into that vector, so 0 stands for no factor
    offset: Float[np.ndarray, " f"]  # the means

    def __call__(self, unit: Float[Any, "*batch d"]) -> Float[Any, "*batch f"]:
        u = _product(unit, self.axes) + self.origin
        first, second, third = (u[..., index] for index in self.terms.T)
        return first * second * third - self.offset


class RegressionComponents(Components, kind="covariance-regression"):
    """The default fit to realizations: d and phi are linear in f polynomial features.

    A call also takes a batch of NumPy points, which is how the fit evaluates it.
    """

    space: Space = eqx.field(static=True)
    polynomial: Polynomial
    slopes: Float[np.ndarray, "f m"]  # their posterior means
    axes: Float[np.ndarray, "f 2f"]  # along which the slopes' errors are independent: d's, phi's
    widening: Float[np.ndarray, "2f p"]  # what the variance along each axis adds to d
    d_std: Float[np.ndarray, "f p"]  # the slopes' errors along each axis, for d's cosine modes
    phi_std: Float[np.ndarray, "f m-p"]  # and for each element of phi

    def __call__(self, theta: Float[Any, "*batch d"]) -> Float[Any, "*batch m"]:
        """The posterior predictive covariance, whose d includes the variance of the slopes."""
        bins = self.d_std.shape[1]
        features = self._features(theta)
        mean = _product(features, self.slopes)
        d = mean[..., :bins] + _product(_product(features, self.axes) ** 2, self.widening)
        return namespace(mean).concatenate([d, mean[..., bins:]], axis=-1)

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        bins = self.d_std.shape[1]
        features = self._features(theta)
        along_d, along_phi = jnp.split(matmul(features, self.axes) ** 2, 2)
        variances = [matmul(along_d, self.d_std**2), matmul(along_phi, self.phi_std**2)]
        std = jnp.sqrt(jnp.concatenate(variances))
        noise = jax.random.normal(key, (n, len(std))) * std[None]
        noise = noise.at[:, :bins].set(matmul(noise[:, :bins], cosine_modes(bins)))
        return matmul(features, self.slopes)[None] + noise

    def _features(self, theta: Any) -> Any:
        features = self.polynomial(self.space.to_unit(theta))
        return features * self.space.guard(theta) if is_traced(theta) else features


def _product(left: Any, right: Any) -> Any:
    return left @ right if namespace((left, right)) is np else matmul(left, right)
