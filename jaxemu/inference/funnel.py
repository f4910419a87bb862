"""Coordinates in which NUTS can sample a posterior that has a discrepancy.

The larger the discrepancy, the wider is the posterior of the other parameters, often by a factor of
a hundred. No single step size suits both ends of that funnel, and transitions diverge in its neck.

So the sampler measures those parameters from their conditional mean, in units of their conditional
spread. Both come from the model linearised at the peak, and follow the amplitude and the length.
This is an exact change of variables: a poor linearisation costs time, but biases nothing.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import matmul
from jaxemu.core.stored import Node
from jaxemu.inference.discrepancy import DiscrepancyTerm, marginalised, weights_given
from jaxemu.inference.optimize import Peak, evaluate
from jaxemu.inference.posterior import Posterior
from jaxemu.numerics.optimize import Vector


class Coordinates(Node):
    """A posterior in the coordinates z of the sampler. Here they are its unconstrained position."""

    posterior: Posterior

    def position(self, z: Float[Array, " d"]) -> tuple[Float[Array, " d"], Float[Array, ""]]:
        """The posterior's unconstrained position, and the logarithm of the map's Jacobian."""
        return z, jnp.zeros((), z.dtype)

    def evaluate(self, z: Vector) -> tuple[float, Vector]:
        """Minus the log-density of z, and its gradient."""
        return evaluate(self.posterior, z)

    def of_peak(self, peak: Peak) -> Peak:
        """A peak of the posterior, with its position and scale in these coordinates."""
        return peak


class FunnelCoordinates(Coordinates):
    """Coordinates that take out the funnel. The discrepancy's own parameters are left alone."""

    term: DiscrepancyTerm
    others: tuple[int, ...] = eqx.field(static=True)  # where the other parameters are in a position
    # The rest is as at the peak.
    origin: Float[np.ndarray, " others"]
    mean: Float[np.ndarray, " k"]
    whitening: Float[np.ndarray, "k m"]  # for the noise and the model's error
    linearised: Float[np.ndarray, "1+others m"]  # the whitened residual, then the model's slopes

    def __init__(
        self, posterior: Posterior, term: DiscrepancyTerm, others: tuple[int, ...], peak: Peak
    ) -> None:
        def mean_at(position: Vector) -> Float[np.ndarray, " k"]:
            return np.asarray(call(_mean_and_whitening, posterior, position)[0], float)

        self.posterior = posterior
        self.term = term
        self.others = others
        self.origin = peak.position[list(others)]
        self.mean = mean_at(peak.position)
        self.whitening = np.asarray(call(_mean_and_whitening, posterior, peak.position)[1], float)
        # Differences over one conditional standard deviation need no further derivative compiled.
        steps = np.diag(1 / np.linalg.norm(np.linalg.inv(peak.scale), axis=0))[list(others)]
        slopes = [
            (mean_at(peak.position + step) - mean_at(peak.position - step)) / (2 * step.sum())
            for step in steps
        ]
        rows = np.array([posterior.likelihood.data - self.mean, *slopes])
        self.linearised = np.nan_to_num(rows) @ self.whitening  # a step may cross a curved edge

    def position(self, z: Float[Array, " d"]) -> tuple[Float[Array, " d"], Float[Array, ""]]:
        others = np.array(self.others)
        theta, _ = self.posterior.prior.region.constrain(z.at[others].set(self.origin))
        modes = self.term.modes_of_data(self.posterior.complete(theta), jnp.asarray(self.mean))
        white, _ = marginalised(jnp.asarray(self.linearised), matmul(modes, self.whitening))
        # On unconstrained space each prior is about as wide as the weights' standard normal.
        shift, spread = weights_given(white[0], white[1:])
        moved = self.origin + shift + matmul(z[others], spread)
        return z.at[others].set(moved), jnp.log(jnp.diag(spread)).sum()

    def evaluate(self, z: Vector) -> tuple[float, Vector]:
        position, log_jacobian, jacobian, slope = self._map_at(z)
        value, gradient = evaluate(self.posterior, position)
        return value - float(log_jacobian), gradient @ jacobian - slope

    def of_peak(self, peak: Peak) -> Peak:
        others = list(self.others)
        z = peak.position.copy()
        z[others] = 0
        centre, _, jacobian, _ = self._map_at(z)
        spread = jacobian[np.ix_(others, others)]
        z[others] = np.linalg.solve(spread, (peak.position - centre)[others])
        _, _, jacobian, _ = self._map_at(z)
        return peak._replace(position=z, scale=np.linalg.solve(jacobian, peak.scale))

    def _map_at(self, z: Vector) -> list[np.ndarray]:
        """The two results of `position`, and the derivative of each."""
        return [np.asarray(part, float) for part in call(_map_and_derivatives, self, z)]


def coordinates_of(posterior: Posterior, peak: Peak) -> Coordinates:
    """The coordinates in which to sample a posterior whose highest peak is `peak`."""
    term = posterior.likelihood.discrepancy
    own = posterior.likelihood.discrepancy_names
    others = tuple(i for i, name in enumerate(posterior.names) if name not in own)
    if term is None or len(others) in (0, len(posterior.names)):
        return Coordinates(posterior)
    return FunnelCoordinates(posterior, term, others, peak)


def _mean_and_whitening(posterior: Posterior, position: Array) -> tuple[Array, Array]:
    likelihood = posterior.likelihood
    params = posterior.complete(posterior.prior.region.constrain(position)[0])
    mean = likelihood.mean(params)
    whitening, _ = likelihood.whiten_noise(
        jnp.eye(len(mean)), params, likelihood.error_modes(params)
    )
    return mean, whitening


def _map_and_derivatives(coordinates: Coordinates, z: Array) -> tuple[Array, ...]:
    return *coordinates.position(z), *jax.jacfwd(coordinates.position)(z)
