"""A likelihood and its priors, in the forms that NumPyro, BlackJAX and optimisers take."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import is_traced, namespace
from jaxemu.core.checks import finite_array, held_guard, require_integer, unknown_name
from jaxemu.core.function import Named, Opaque
from jaxemu.core.stored import Node
from jaxemu.inference.discrepancy import DiscrepancyEstimate
from jaxemu.inference.likelihood import Likelihood
from jaxemu.inference.noise import PROBES
from jaxemu.inference.priors import Prior, Priors


class Posterior(Node):
    """The likelihood times the normalised prior: p(params | data) times the evidence.

    Args:
        priors: For each name: (low, high) for a uniform prior, a NumPyro distribution, or a number
            to hold it at. A tuple of names takes a multivariate distribution. A parameter of the
            likelihood's domains that is left out is uniform over them, and one of its
            discrepancy has the default prior.
        truncate: Accept priors with more than 1% of their mass outside the domains. Whatever
            is outside is always cut off, and the rest is normalised again.
    """

    likelihood: Likelihood
    _prior: Opaque

    def __init__(
        self, likelihood: Likelihood, priors: Priors | None = None, truncate: bool = False
    ) -> None:
        if not isinstance(likelihood, Likelihood):
            raise ValueError(f"Expected a Likelihood; got a {type(likelihood).__name__}.")
        priors = {} if priors is None else priors
        prior = _prior_of(likelihood, priors, truncate)
        self._prior = Opaque(prior)
        self.likelihood = likelihood.probed_at(prior.examples(PROBES))

    @property
    def prior(self) -> Prior:
        return self._prior.value

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, in the order of the unconstrained vector."""
        return self.prior.names

    def __repr__(self) -> str:
        return f"Posterior({', '.join(self.names)} given {self.likelihood})"

    def with_data(self, data: ArrayLike) -> "Posterior":
        """The same problem for other data, which needs no new compilation."""
        return eqx.tree_at(lambda old: old.likelihood, self, self.likelihood.with_data(data))

    def log_prob(self, params: Named) -> Float[Array, " *batch"]:
        """The log-likelihood plus the normalised log-prior, which is -inf outside its region."""
        return call(_log_prob, self, self.stack(params))

    def log_density(self, position: Float[ArrayLike, " d"]) -> Float[Array, ""]:
        """The log-posterior on unconstrained space, Jacobian included: BlackJAX's input."""
        return call(_log_density, self, self._vector(position))

    def constrain(self, position: Float[ArrayLike, "*batch d"]) -> dict[str, Array]:
        """The free parameters at unconstrained positions."""
        theta = call(_constrain, self, self._vector(position))
        return {name: theta[..., i] for i, name in enumerate(self.names)}

    def unconstrain(self, params: Named) -> Float[Array, "*batch d"]:
        """The inverse of `constrain`."""
        return call(_unconstrain, self, self.stack(params))

    def discrepancy(self, params: Named, seed: int = 0) -> DiscrepancyEstimate:
        """The posterior of the discrepancy delta, over a `Chain` or at one point.

        It is in the data's units, or a fraction of the model if the discrepancy is relative.
        """
        if isinstance(params, Mapping):  # a chain may hold derived parameters too
            known = (*self.names, *self.prior.fixed)
            params = {name: params[name] for name in known if name in params}
        theta = self.stack(params).reshape(-1, len(self.names))
        rng = np.random.default_rng(require_integer("seed", seed, 0))
        seeds = rng.integers(2**31, size=(len(theta), 1), dtype=np.int32)
        found = np.array(call(_discrepancy, self, theta, seeds), float)
        if not np.isfinite(found).all():
            raise ValueError("The discrepancy is not finite. Are the points inside the domain?")
        shape = self.likelihood.shape
        uncut = np.full((len(theta), 3, math.prod(shape)), np.nan)
        uncut[..., self.likelihood.keep] = found
        means, stds, draws = uncut.reshape(-1, 3, *shape).swapaxes(0, 1)
        # The variance at each point, and that of the mean from point to point
        variance = (stds**2).mean(0) + means.var(0)
        return DiscrepancyEstimate(means.mean(0), np.sqrt(variance), draws)

    def numpyro_model(self) -> dict[str, Any]:
        """A NumPyro model with one sample site for each free parameter; it returns their values."""
        import numpyro
        import numpyro.distributions as dist

        values: dict[str, Any] = {}
        for name in self.prior.region.order:
            low, high = self.prior.region.interval(name, values)
            has_low, has_high = map(math.isfinite, self.prior.region.box[name])
            if has_low and has_high:
                support = dist.constraints.interval(low, high)
            elif has_low:
                support = dist.constraints.greater_than(low)
            else:
                support = dist.constraints.less_than(high) if has_high else dist.constraints.real
            values[name] = numpyro.sample(name, dist.ImproperUniform(support, (), ()))
        theta = jnp.stack([values[name] for name in self.names])
        numpyro.factor("log_prior", self.prior.log_prob(theta))
        log_likelihood, chi2 = self._log_likelihood(theta)
        numpyro.factor("log_likelihood", log_likelihood)
        # A deterministic site also makes NumPyro replay the model to map its draws back. Without
        # one it would hold each dependent interval where it first saw it.
        numpyro.deterministic("chi2", chi2)
        return values

    def stack(self, params: Named) -> Float[Any, "*batch d"]:
        """The free parameters as one array. Fixed ones may be given, at their values."""
        if not isinstance(params, Mapping):
            raise ValueError("Give the parameters as a mapping from names to values.")
        if unknown := [name for name in params if name not in (*self.names, *self.prior.fixed)]:
            raise ValueError(unknown_name(unknown[0], self.names))
        if missing := [name for name in self.names if name not in params]:
            raise ValueError(f"Missing parameters: {', '.join(missing)}.")
        values = {n: x if is_traced(x) else finite_array(x, n) for n, x in params.items()}
        xp = namespace(values)
        theta = xp.stack(xp.broadcast_arrays(*(values[name] for name in self.names)), axis=-1)
        for name in sorted(params.keys() & self.prior.fixed.keys()):
            agrees = held_guard(name, values[name], self.prior.fixed[name], "it is held at {:g}.")
            theta = theta * agrees[..., None]
        return theta

    def complete(self, theta: Float[Any, " d"]) -> dict[str, Any]:
        """All the likelihood's parameters, free and fixed, at one point."""
        return dict(zip(self.names, theta, strict=True)) | self.prior.fixed

    def terms(self, position: Float[Array, " d"]) -> tuple[Array, Array, Array, Array]:
        """The parameters, the log-posterior, the log-Jacobian and chi^2 at one position."""
        theta, log_jacobian = self.prior.region.constrain(position)
        log_likelihood, chi2 = self._log_likelihood(theta)
        return theta, log_likelihood + self.prior.log_prob(theta), log_jacobian, chi2

    def _log_likelihood(self, theta: Float[Array, " d"]) -> tuple[Array, Array]:
        value, chi2 = self.likelihood.at(self.complete(theta))
        if self.prior.has_curved_edge:  # beyond it a model gives NaN
            value = jnp.where(jnp.isnan(value), -jnp.inf, value)
        return value, chi2

    def _vector(self, position: Any) -> Any:
        if not isinstance(position, jax.Array):
            position = finite_array(position, "The position")
        if position.shape[-1:] != (len(self.names),):
            raise ValueError(
                f"A position has shape (..., {len(self.names)}), not {position.shape}."
            )
        return position


def require_posterior(posterior: Any) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"Expected a Posterior(likelihood, priors); got a {type(posterior).__name__}."
        )
    return posterior


def _prior_of(likelihood: Likelihood, priors: Priors, truncate: bool) -> Prior:
    """The user's priors, and the defaults for a discrepancy's parameters that have none."""
    if not isinstance(priors, Mapping):
        raise ValueError("The priors must be a mapping from names to priors.")
    stated = {name for key in priors for name in (key if isinstance(key, tuple) else [key])}
    left_out = [name for name in likelihood.discrepancy_names if name not in stated]

    def completed(defaults: Priors) -> Prior:
        everything = {**priors, **{name: defaults[name] for name in left_out}}
        return Prior(everything, likelihood.domains_given(stated), likelihood.call_parts, truncate)

    # The defaults depend on the noise and the model, which need points of the other priors.
    provisional = completed(dict.fromkeys(left_out, (0, 1)))
    if not left_out:
        return provisional
    return completed(likelihood.discrepancy_priors(provisional.examples(PROBES)))


def _discrepancy(posterior: Posterior, theta: Array, seeds: Array) -> Float[Array, "n 3 k"]:
    """The mean of delta, its standard deviation and one draw, at each point."""

    def at(row: tuple[Array, Array]) -> Array:
        point, seed = row
        mean, modes = posterior.likelihood.discrepancy_at(posterior.complete(point))
        weights = jax.random.normal(jax.random.key(seed[0]), modes.shape[:1])
        largest = abs(modes).max()  # in the data's own units, a square can leave float32
        std = largest * jnp.linalg.norm(modes / largest, axis=0)
        return jnp.stack([mean, std, mean + matmul(weights, modes)])

    return over_rows(at, (theta, seeds))


def _log_prob(posterior: Posterior, theta: Array) -> Array:
    def at(point: Array) -> Array:
        value = posterior._log_likelihood(point)[0]
        inside = posterior.prior.region.contains(point)
        return jnp.where(inside, value + posterior.prior.log_prob(point), -jnp.inf)

    return over_rows(at, theta)


def _log_density(posterior: Posterior, position: Array) -> Array:
    _, log_prob, log_jacobian, _ = over_rows(posterior.terms, position)
    return log_prob + log_jacobian


def _constrain(posterior: Posterior, position: Array) -> Array:
    return over_rows(posterior.prior.region.constrain, position)[0]


def _unconstrain(posterior: Posterior, theta: Array) -> Array:
    return over_rows(posterior.prior.region.unconstrain, theta)
