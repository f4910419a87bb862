"""The likelihood of a data vector, as a plain JAX function of named parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import stack_columns
from jaxemu.core.checks import unknown_name
from jaxemu.core.model import call
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.covariance.matrices import finite_array, kept_bins
from jaxemu.inference.functions import EMULATORS, Named, Opaque, own_parameters
from jaxemu.inference.model_error import flat_modes, predicted_error, whiten_with_modes
from jaxemu.inference.noise import FixedNoise, Noise, mock_correction, noise_of

_FEWEST = 1000


class Likelihood(Stored):
    """ln p(data | params). Call it with a mapping of names to values; leading axes broadcast.

    Args:
        model: An emulator, or a differentiable function from such a mapping to the data's shape.
        data: The measurement. Its flattened order is that of the covariance and of `keep`.
        covariance: A matrix, a `CovarianceEmulator`, or a function of the parameters.
        keep: The scale cut: a Boolean mask, a slice or indices.
        model_error: True adds the error that `model.predict` reports at each point, if the model
            has one. Modes (r, *shape), or a function that returns them, add sum_r mode mode^T.
        mocks, correction: For a sample covariance from this many mocks about their own mean:
            "hartlap" scales the precision by (mocks - k - 2) / (mocks - 1), and "student-t"
            integrates over the true covariance.
        domain: The spaces on which a plain function is defined, for priors to respect.
    """

    data: Float[np.ndarray, " k"]
    keep: Int[np.ndarray, " k"]
    noise: Noise
    modes: Float[np.ndarray, "r k"] | None
    model: Opaque
    error: Opaque | None
    shape: tuple[int, ...] = eqx.field(static=True)
    domains: tuple[Space, ...] = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)  # None if a plain function decides
    freedom: int | None = eqx.field(static=True)  # of the Student-t form

    def __init__(
        self,
        model: Callable[..., Any],
        data: ArrayLike,
        covariance: ArrayLike | Callable[..., Any],
        *,
        keep: Any = None,
        model_error: bool | ArrayLike | Callable[..., Any] = True,
        mocks: int | None = None,
        correction: Literal["hartlap", "student-t"] | None = None,
        domain: Space | Sequence[Space] = (),
    ) -> None:
        if not callable(model):
            raise ValueError("The model must be an emulator or a function of named parameters.")
        values = finite_array(data, "The data")
        keep = kept_bins(slice(None) if keep is None else keep, values.size)
        functions = [part for part in (model, covariance, model_error) if callable(part)]
        spaces = [part.space for part in functions if hasattr(part, "space")]
        self.model, self.shape = Opaque(model), values.shape
        self.data, self.keep = values.ravel()[keep], keep
        self.domains = (*spaces, *(domain if isinstance(domain, Sequence) else [domain]))
        if not all(isinstance(space, Space) for space in self.domains):
            raise ValueError("`domain` must be a Space, such as `emulator.space`, or several.")
        known = tuple(dict.fromkeys(name for space in self.domains for name in space.names))
        self.names = known if all(isinstance(part, EMULATORS) for part in functions) else None
        scale, self.freedom = mock_correction(correction, mocks, len(keep), callable(covariance))
        modes = None
        if not (callable(model_error) or isinstance(model_error, bool | None)):
            modes = flat_modes(finite_array(model_error, "`model_error`"), values.size)[:, keep]
        self.noise, self.modes = noise_of(covariance, values.size, keep, scale, modes)
        if model_error is True and hasattr(model, "predict") and hasattr(model, "space"):
            self.error = Opaque(predicted_error(model, self.noise, keep))
        else:
            self.error = Opaque(model_error) if callable(model_error) else None

    def __call__(self, params: Parameters) -> Float[Array, " *batch"]:
        return call(_evaluate, self, self.named(params))[0]

    def __repr__(self) -> str:
        return f"Likelihood({len(self.data)} of {math.prod(self.shape)} bins)"

    def chi2(self, params: Parameters) -> Float[Array, " *batch"]:
        """The residual's squared length under the whole covariance, model error included."""
        return call(_evaluate, self, self.named(params))[1]

    def with_data(self, data: ArrayLike) -> "Likelihood":
        """The same likelihood of other data, uncut, which needs no new compilation."""
        values = data if isinstance(data, jax.core.Tracer) else finite_array(data, "The data")
        if values.shape != self.shape:
            raise ValueError(f"The data must have shape {self.shape}; got {values.shape}.")
        return eqx.tree_at(lambda old: old.data, self, values.ravel()[self.keep])

    def frozen_at(self, params: Parameters) -> "Likelihood":
        """The likelihood whose covariance and model error stay at their values at one point."""
        root = np.asarray(call(_root, self, self.named(params)), float)
        frozen = (FixedNoise(root @ root.T), None, None)
        return eqx.tree_at(
            lambda old: (old.noise, old.modes, old.error), self, frozen, is_leaf=_is_part
        )

    def simulate(self, key: PRNGKeyArray, params: Parameters) -> Float[Array, " *shape"]:
        """A Gaussian mock data set for `with_data`. Bins that are cut get no noise."""
        return call(_simulate, self, key, self.named(params))

    def named(self, params: Parameters) -> dict[str, Any]:
        """`params` as a dictionary of arrays, after the checks on names and domains."""
        if not isinstance(params, Mapping):
            if self.names is None:
                raise ValueError("Give the parameters as a mapping from names to values.")
            theta = Space(dict.fromkeys(self.names, (0, 1))).stack(params, check=False)
            params = {name: theta[..., i] for i, name in enumerate(self.names)}
        if self.names and (unknown := [name for name in params if name not in self.names]):
            raise ValueError(unknown_name(unknown[0], self.names))
        for space in self.domains:
            # Other models than emulators may have defaults for what is left out.
            if self.names or params.keys() >= set(space.names):
                space.stack({name: params[name] for name in space.names if name in params})
        return {
            name: value if isinstance(value, jax.Array) else finite_array(value, name)
            for name, value in params.items()
        }

    def prediction(self, params: Named) -> Float[Array, " *shape"]:
        """The model at one point, in the data's shape."""
        try:
            mean = jnp.asarray(self.model.value(own_parameters(self.model.value, params)))
        except KeyError as error:
            given = ", ".join(params)
            raise ValueError(f"The model asks for {error}; the parameters are {given}.") from error
        flat = min(mean.ndim, len(self.shape)) <= 1
        if mean.size != math.prod(self.shape) or not (flat or mean.shape == self.shape):
            raise ValueError(f"The model gives shape {mean.shape}, but the data have {self.shape}.")
        return mean.reshape(self.shape)

    def error_modes(self, params: Named) -> Float[Array, "r k"] | None:
        """The modes of the model's error that are not part of `noise` already."""
        if self.error is None:
            return self.modes  # type: ignore[return-value]
        modes = flat_modes(jnp.asarray(self.error.value(params)), math.prod(self.shape))
        return modes[:, self.keep]

    def at(self, params: Named) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The log-likelihood and chi^2 at one point, unchecked: what samplers call."""
        if not jax.enable_x64.value and any(s.float32_values < _FEWEST for s in self.domains):
            raise ValueError(
                f"float32 has under {_FEWEST} values in the range of a parameter. Work inside "
                "jax.enable_x64(), or measure it from an origin near that range."
            )
        residual = self.data - self.prediction(params).ravel()[self.keep]
        modes = self.error_modes(params)
        white, log_det = whiten_with_modes(self.noise, modes, residual[None], params)
        chi2, bins, nu = (white**2).sum(), len(self.data), self.freedom
        if nu is None:
            value = -0.5 * (chi2 + log_det + bins * math.log(2 * math.pi))
        else:
            norm = math.lgamma((nu + bins) / 2) - math.lgamma(nu / 2)
            spread = (nu + bins) * jnp.log1p(chi2 / nu) + bins * math.log(nu * math.pi)
            value = norm - 0.5 * (spread + log_det)
        for space in self.domains:
            if params.keys() >= set(space.names):
                value = value * space.guard(stack_columns([params[name] for name in space.names]))
        return value, chi2


def _is_part(node: Any) -> bool:
    return node is None or isinstance(node, Opaque)


def _evaluate(likelihood: Likelihood, params: Named) -> tuple[Array, Array]:
    theta = jnp.stack(jnp.broadcast_arrays(*params.values()), axis=-1, dtype=float)
    return over_rows(lambda row: likelihood.at(dict(zip(params, row, strict=True))), theta)


def _root(likelihood: Likelihood, params: Named) -> Float[Array, "k k+r"]:
    if any(value.ndim for value in params.values()):
        raise ValueError("Give one value for each parameter.")
    lower, modes = likelihood.noise.cholesky(params), likelihood.error_modes(params)
    return lower if modes is None else jnp.hstack([lower, modes.T])


def _simulate(likelihood: Likelihood, key: PRNGKeyArray, params: Named) -> Array:
    root, mean = _root(likelihood, params), likelihood.prediction(params)
    noise = matmul(root, jax.random.normal(key, root.shape[1:]))
    return mean.ravel().at[likelihood.keep].add(noise).reshape(mean.shape)
