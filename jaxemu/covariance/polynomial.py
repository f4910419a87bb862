"""Components that are polynomials of the parameters: what the regression fits."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.fft import dct

from jaxemu._jax.precision import matmul
from jaxemu.core.space import Space
from jaxemu.core.stored import Stored
from jaxemu.covariance.emulator import Components


def cosine_modes(bins: int) -> Float[np.ndarray, "p p"]:
    """Orthonormal rows, of which the first is the overall amplitude."""
    return dct(np.eye(bins), norm="ortho", axis=0)


class Polynomial(Stored, kind="covariance-polynomial"):
    """Products of up to three rotated coordinates, less their means over the design."""

    axes: Float[np.ndarray, "d d+1"]  # with `origin`, maps the unit cube to (1, u_1, ..., u_d)
    origin: Float[np.ndarray, " d+1"]
    terms: Int[np.ndarray, "f 3"]
    offset: Float[np.ndarray, " f"]

    def __call__(self, unit: Float[Any, "*batch d"]) -> Float[Any, "*batch f"]:
        u = _product(unit, self.axes) + self.origin
        first, second, third = (u[..., index] for index in self.terms.T)
        return first * second * third - self.offset


class RegressionSurface(Components, kind="covariance-regression"):
    """Posterior means and variances of the slopes. It also takes NumPy arrays with leading axes."""

    space: Space = eqx.field(static=True)
    polynomial: Polynomial
    slopes: Float[np.ndarray, "f m"]
    axes: Float[np.ndarray, "f 2f"]  # those of d, then those of phi
    widening: Float[np.ndarray, "2f p"]
    d_std: Float[np.ndarray, "f p"]  # of the cosine modes
    phi_std: Float[np.ndarray, "f m-p"]

    def __call__(self, theta: Float[Any, " d"]) -> Float[Any, " m"]:
        """The predictive covariance: d is raised by the posterior variance of d and of phi."""
        xp: Any = np if isinstance(theta, np.ndarray) else jnp
        features, bins = self._features(theta), self.d_std.shape[1]
        components = _product(features, self.slopes)
        widening = _product(_product(features, self.axes) ** 2, self.widening)
        return xp.concatenate([components[..., :bins] + widening, components[..., bins:]], axis=-1)

    def sample(self, key: PRNGKeyArray, theta: Float[Array, " d"], n: int) -> Float[Array, "n m"]:
        features, bins = self._features(theta), self.d_std.shape[1]
        along_d, along_phi = jnp.split(matmul(features, self.axes) ** 2, 2)
        variances = [matmul(along_d, self.d_std**2), matmul(along_phi, self.phi_std**2)]
        std = jnp.sqrt(jnp.concatenate(variances))
        noise = jax.random.normal(key, (n, len(std))) * std[None]
        noise = noise.at[:, :bins].set(matmul(noise[:, :bins], cosine_modes(bins)))
        return matmul(features, self.slopes)[None] + noise

    def _features(self, theta: Any) -> Any:
        features = self.polynomial(self.space.to_unit(theta))
        return features if isinstance(theta, np.ndarray) else features * self.space.guard(theta)


def _product(left: Any, right: Any) -> Any:
    return left @ right if isinstance(left, np.ndarray) else matmul(left, right)
