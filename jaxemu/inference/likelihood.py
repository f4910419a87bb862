"""The likelihood of a data vector, as a plain JAX function of named parameters."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import is_traced, stack_columns
from jaxemu.core.checks import finite_array, kept_bins
from jaxemu.core.function import DomainSurvey, Named, Opaque, Plain, as_model, own_parameters
from jaxemu.core.model import Model
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Node
from jaxemu.inference.discrepancy import Discrepancy, DiscrepancyTerm, marginalised, weights_given
from jaxemu.inference.noise import (
    PROBES,
    FixedNoise,
    Noise,
    Whitened,
    mock_correction,
    noise_of,
    whiten_with_modes,
)

_FEWEST_FLOAT32_VALUES = 1000
# The part of a model's error that is independent between bins costs a dense factorisation. It is
# left out if it adds less than this to the expected chi^2 at every one of a few probe points.
_NEGLIGIBLE_CHI2 = 0.01


class Likelihood(Node):
    """ln p(data | params). Call it with a mapping of names to values; leading axes broadcast.

    Args:
        model: A `Model`, or a differentiable function from such a mapping to the data's shape. The
            errors and domains of the models that a function calls are found and used.
        data: The measurement. Its flattened order is that of the covariance and of `keep`.
        covariance: A matrix, a `CovarianceEmulator`, or a function of the parameters.
        keep: The scale cut: a Boolean mask, a slice or indices.
        model_error: True adds the model's own error at each point. Modes (r, *shape), or a function
            that returns them, add sum_r mode mode^T in its place.
        discrepancy: A `Discrepancy`, which allows for a simulator that is itself wrong.
        mocks, correction: For a sample covariance from this many mocks about their own mean:
            "hartlap" scales the precision by (mocks - k - 2) / (mocks - 1), and "student-t"
            integrates over the true covariance.
        domain: Further spaces to which the parameters are confined.
    """

    data: Float[np.ndarray, " k"]
    keep: Int[np.ndarray, " k"]
    noise: Noise
    modes: Float[np.ndarray, "r k"] | None  # constant ones that could not be added to `noise`
    error_function: Opaque | None  # the user's own modes
    discrepancy: DiscrepancyTerm | None
    parts: Opaque  # the model, and whatever else is a function of the parameters
    shape: tuple[int, ...] = eqx.field(static=True)
    domains: tuple[Space, ...] = eqx.field(static=True)
    # How much of the model's own error is added: "all", only its "modes", or None.
    own_error: str | None = eqx.field(static=True)
    student_dof: int | None = eqx.field(static=True)  # the degrees of freedom of the Student-t form

    def __init__(
        self,
        model: Callable[..., Any],
        data: ArrayLike,
        covariance: ArrayLike | Callable[..., Any],
        *,
        keep: Any = None,
        model_error: bool | ArrayLike | Callable[..., Any] = True,
        discrepancy: Discrepancy | None = None,
        mocks: int | None = None,
        correction: Literal["hartlap", "student-t"] | None = None,
        domain: Space | Sequence[Space] = (),
    ) -> None:
        values = finite_array(data, "The data")
        self.shape = values.shape
        self.keep = kept_bins(slice(None) if keep is None else keep, values.size)
        self.data = values.ravel()[self.keep]

        parts = [as_model(model), *map(as_model, filter(callable, (covariance, model_error)))]
        self.parts = Opaque(parts)
        _require_predicted(parts[0], self.shape, self.keep)
        spaces = [part.space for part in parts if part.space is not None]
        self.domains = (*spaces, *(domain if isinstance(domain, Sequence) else [domain]))
        if not all(isinstance(space, Space) for space in self.domains):
            raise ValueError("`domain` must be a Space, such as `emulator.space`, or several.")

        self.discrepancy = None if discrepancy is None else self._term_of(discrepancy)

        varies = callable(covariance)
        scale, self.student_dof = mock_correction(correction, mocks, len(self.keep), varies)
        modes = None
        if not (callable(model_error) or isinstance(model_error, bool | None)):
            modes = self._kept_modes(finite_array(model_error, "`model_error`"))
        self.noise, self.modes = noise_of(covariance, values.size, self.keep, scale, modes)
        self.error_function = Opaque(model_error) if callable(model_error) else None
        self.own_error = "all" if model_error is True else None
        if self.own_error and parts[0].shape is not None:
            probes = parts[0].space.sample(PROBES)
            self.own_error = self._error_needed(parts[0].predict(probes).independent_std)

    def __call__(self, params: Parameters) -> Float[Array, " *batch"]:
        return self._evaluate(params)[0]

    def __repr__(self) -> str:
        return f"Likelihood({len(self.data)} of {math.prod(self.shape)} bins)"

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters of the known domains and then the discrepancy's, as an array has them."""
        return (*self._domain_names, *self.discrepancy_names)

    @property
    def discrepancy_names(self) -> tuple[str, ...]:
        """The parameters that the discrepancy brings, if there is one."""
        return () if self.discrepancy is None else self.discrepancy.names

    def chi2(self, params: Parameters) -> Float[Array, " *batch"]:
        """The residual's squared length under the whole covariance, with every error added."""
        return self._evaluate(params)[1]

    def with_data(self, data: ArrayLike) -> "Likelihood":
        """The same likelihood of other data, uncut, which needs no new compilation."""
        values = data if isinstance(data, jax.core.Tracer) else finite_array(data, "The data")
        if values.shape != self.shape:
            raise ValueError(f"The data must have shape {self.shape}; got {values.shape}.")
        return self._replaced(data=values.ravel()[self.keep])

    def frozen_at(self, params: Parameters) -> "Likelihood":
        """The likelihood whose covariance and model error stay at their values at one point.

        A discrepancy stays free.
        """
        plain = self._replaced(discrepancy=None)
        point = self._of_parts(params if isinstance(params, Mapping) else self.named(params))
        root = np.asarray(call(Likelihood.root, plain, plain.named(point)), float)
        noise = FixedNoise(root @ root.T)
        return self._replaced(noise=noise, modes=None, error_function=None, own_error=None)

    def simulate(self, key: PRNGKeyArray, params: Parameters) -> Float[Array, " *shape"]:
        """A Gaussian mock data set for `with_data`. Bins that are cut get no noise."""
        return call(_simulate, self, key, self.named(params))

    def named(self, params: Parameters) -> dict[str, Any]:
        """`params` as a dictionary of arrays, after the checks on names and known domains."""
        if not isinstance(params, Mapping):
            if self._has_function:
                raise ValueError("Give the parameters as a mapping from names to values.")
            theta = Space(dict.fromkeys(self.names, (0, 1))).stack(params, check=False)
            params = {name: theta[..., i] for i, name in enumerate(self.names)}
        if self.discrepancy is not None:
            self.discrepancy.check_names(params)
        if missing := [name for name in self.discrepancy_names if name not in params]:
            raise ValueError(f"Missing parameters of the discrepancy: {', '.join(missing)}.")
        known = set(self.names)
        known |= {name for part in self.parts.value for name in own_parameters(part, params)}
        # The model that gets a name which nothing takes has the best message for it.
        unknown = {name: value for name, value in params.items() if name not in known}
        for model in self._checking_parts:
            model.inputs(own_parameters(model, self._of_parts(params)) | unknown)
        for space in self._stated_domains(params):
            space.stack({name: params[name] for name in space.names})
        return {
            name: value if isinstance(value, jax.Array) else finite_array(value, name)
            for name, value in params.items()
        }

    def domains_given(self, names: Collection[str]) -> list[Space]:
        """The `domains`, less each parameter that one of these `names` sets in another form.

        The limits on those are then found as the limits inside a function are.
        """
        domains = list(self.domains)
        for model in self._checking_parts:
            replaced = {model.stands_for(name) for name in names} - set(names)
            if replaced & set(model.space.names):
                domains.remove(model.space)
                limits = model.space.limits.items()
                kept = {n: r for n, r in limits if not replaced & {n, *dict(r.plus)}}
                domains += [Space(kept)] if kept else []
        return domains

    def call_parts(self, params: Named) -> None:
        """Check the names and call every function of them, for a `DomainSurvey` to watch."""
        self.named(params)
        self.prediction(params)
        for part in self.parts.value[1:]:
            part(own_parameters(part, self._of_parts(params)))

    def probed_at(self, points: Named) -> "Likelihood":
        """The same likelihood, faster if the model's independent error is negligible at `points`.

        A Model is probed over its own domain when the likelihood is made. A plain function has no
        domain, so it waits for these points from the prior.
        """
        model = self._model
        if self.own_error != "all" or model.shape is not None:
            return self
        free = {name: values for name, values in points.items() if np.ndim(values)}

        @jax.jit
        def independent_std(point: Named) -> Array | None:
            prediction = model.predict(self._of_parts({**points, **point}))
            return prediction.independent_std if prediction.sources else None

        found = [independent_std({name: free[name][i] for name in free}) for i in range(PROBES)]
        return self._replaced(own_error=None if found[0] is None else self._error_needed(found))

    def discrepancy_priors(self, points: Named) -> dict[str, Any]:
        """The discrepancy's default priors, for the noise and the model at `points`."""
        if self.discrepancy is None:
            return {}
        columns = {
            name: np.broadcast_to(values, PROBES)
            for name, values in {**points, **self.discrepancy.unit_point()}.items()
        }
        rows = [{name: column[i] for name, column in columns.items()} for i in range(PROBES)]
        chi2 = [(np.asarray(call(_white_modes, self, row), float) ** 2).sum() for row in rows]
        if not (usable := [value for value in chi2 if 0 < value < math.inf]):
            raise ValueError(
                "The discrepancy has no scale: at points of the prior the covariance or the model "
                "is not finite, or the discrepancy is relative to a model that is zero."
            )
        return self.discrepancy.default_priors(float(np.median(usable)))

    def prediction(self, params: Named) -> Float[Array, " *shape"]:
        """The model at one point, in the data's shape."""
        model = self._model
        params = self._of_parts(params)
        try:
            mean = jnp.asarray(model(own_parameters(model, params)))
        except KeyError as error:
            given = ", ".join(params)
            raise ValueError(f"The model asks for {error}; the parameters are {given}.") from error
        flat = min(mean.ndim, len(self.shape)) <= 1
        if mean.size != math.prod(self.shape) or not (flat or mean.shape == self.shape):
            raise ValueError(f"The model gives shape {mean.shape}, but the data have {self.shape}.")
        return mean.reshape(self.shape)

    def mean(self, params: Named) -> Float[Array, " k"]:
        """The model at one point, in the bins that are kept."""
        return self.prediction(params).ravel()[self.keep]

    def error_modes(self, params: Named) -> Float[Array, "r k"] | None:
        """The modes of the model's error that are not part of `noise` already."""
        params = self._of_parts(params)
        if self.error_function is not None:
            return self._kept_modes(jnp.asarray(self.error_function.value(params)))
        if self.own_error is None:
            return self.modes  # type: ignore[return-value]
        model = self._model
        prediction = model.predict(own_parameters(model, params))
        if not prediction.sources:  # a function that calls no model
            return None
        modes = self._kept_modes(prediction.modes.reshape(-1, prediction.mean.size))
        if self.own_error == "modes":
            return modes
        return jnp.concatenate([modes, jnp.diag(prediction.independent_std.ravel()[self.keep])])

    def whiten_noise(
        self, vectors: Float[Array, "n k"], params: Named, error_modes: Float[Array, "r k"] | None
    ) -> Whitened:
        """`Noise.whiten` for the noise and the model's error, without the discrepancy."""
        return whiten_with_modes(self.noise, error_modes, vectors, self._of_parts(params))

    def whiten(
        self,
        vectors: Float[Array, "n k"],
        params: Named,
        mean: Float[Array, " k"],
        error_modes: Float[Array, "r k"] | None,
    ) -> Whitened:
        """`Noise.whiten` for the whole covariance, at a point where the model gives `mean`."""
        if self.discrepancy is None:
            return self.whiten_noise(vectors, params, error_modes)
        rows = jnp.concatenate([vectors, self.discrepancy.modes_of_data(params, mean)])
        both, log_det = self.whiten_noise(rows, params, error_modes)
        white, extra = marginalised(both[: len(vectors)], both[len(vectors) :])
        return white, log_det + extra

    def root(self, params: Named) -> Float[Array, "k k+r"]:
        """A matrix R for which R R^T is the whole covariance at one point."""
        if any(np.ndim(value) for value in params.values()):
            raise ValueError("Give one value for each parameter.")
        blocks = [self.noise.cholesky(self._of_parts(params))]
        if (modes := self.error_modes(params)) is not None:
            blocks.append(modes.T)
        if self.discrepancy is not None:
            blocks.append(self.discrepancy.modes_of_data(params, self.mean(params)).T)
        return jnp.hstack(blocks)

    def discrepancy_at(self, params: Named) -> tuple[Float[Array, " k"], Float[Array, "r k"]]:
        """The mean of delta given the data and one point, and the modes of its uncertainty."""
        if self.discrepancy is None:
            raise ValueError("The likelihood has no discrepancy: give it a Discrepancy(x).")
        mean = self.mean(params)
        rows = jnp.vstack([self.data - mean, self.discrepancy.modes_of_data(params, mean)])
        white, _ = self.whiten_noise(rows, params, self.error_modes(params))
        weights, spread = weights_given(white[0], white[1:])
        modes = self.discrepancy.modes(params)
        return matmul(weights, modes), matmul(spread, modes)

    def at(self, params: Named) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The log-likelihood and chi^2 at one point, unchecked. This is what samplers call."""
        too_narrow = any(space.float32_values < _FEWEST_FLOAT32_VALUES for space in self.domains)
        if too_narrow and not jax.enable_x64.value:
            raise ValueError(
                f"float32 has under {_FEWEST_FLOAT32_VALUES} values in the range of a parameter. "
                "Work inside jax.enable_x64(), or measure it from an origin near that range."
            )
        mean = self.mean(params)
        residual = self.data - mean
        white, log_det = self.whiten(residual[None], params, mean, self.error_modes(params))
        chi2 = (white**2).sum()
        bins = len(self.data)
        if (nu := self.student_dof) is None:
            value = -0.5 * (chi2 + log_det + bins * math.log(2 * math.pi))
        else:
            norm = math.lgamma((nu + bins) / 2) - math.lgamma(nu / 2)
            exponent = (nu + bins) * jnp.log1p(chi2 / nu) + bins * math.log(nu * math.pi)
            value = norm - 0.5 * (exponent + log_det)
        for space in self._stated_domains(params):
            value = value * space.guard(stack_columns([params[name] for name in space.names]))
        return value, chi2

    @property
    def _model(self) -> Model | Plain:
        return self.parts.value[0]

    @property
    def _domain_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for space in self.domains for name in space.names))

    @property
    def _checking_parts(self) -> list[Model]:
        """The parts that check their own input, which a plain function does not."""
        return [part for part in self.parts.value if part.shape is not None]

    @property
    def _has_function(self) -> bool:
        return len(self._checking_parts) < len(self.parts.value)

    def _evaluate(self, params: Parameters) -> tuple[Array, Array]:
        named = self.named(params)
        value, chi2 = call(_evaluate, self, named)
        if self._has_function and not is_traced(value) and (failed := np.isnan(value)).any():
            # A model inside the function saw only traced values, and so could not refuse them.
            point = [np.broadcast_to(column, failed.shape)[failed][0] for column in named.values()]
            DomainSurvey(self.call_parts, list(named)).require_inside(np.array([point]))
        return value, chi2

    def _term_of(self, discrepancy: Discrepancy) -> DiscrepancyTerm:
        model = self._model
        # Flat data have the rows of a Model that knows its shape.
        is_flattened = len(self.shape) == 1 and math.prod(model.shape or ()) == self.shape[0]
        shape = model.shape if is_flattened and model.shape else self.shape
        term = DiscrepancyTerm(discrepancy, model.x, shape, self.keep)
        if taken := [name for name in term.names if name in self._domain_names]:
            raise ValueError(f"A model has {taken[0]} already. Give the discrepancy a new `name`.")
        return term

    def _of_parts(self, params: Named) -> dict[str, Any]:
        """`params` without the discrepancy's, so that a function can pass them all to a model."""
        return {name: value for name, value in params.items() if name not in self.discrepancy_names}

    def _stated_domains(self, params: Named) -> list[Space]:
        """The domains that no Model guards by itself, if `params` has all their names."""
        guarded = [model.space for model in self._checking_parts]
        return [
            space
            for space in self.domains
            if not any(space is own for own in guarded) and params.keys() >= set(space.names)
        ]

    def _error_needed(self, independent_std: Any) -> str:
        """The `own_error` that these independent errors at the probe points call for."""
        std = np.asarray(independent_std, float).reshape(PROBES, -1)
        if self.keep.max() >= std.shape[1]:
            raise ValueError(f"The model gives {std.shape[1]} values, fewer than there are data.")
        if (weights := self.noise.largest_weights()) is None:
            return "all" if std.any() else "modes"
        return "modes" if (std[:, self.keep] ** 2 @ weights).max() < _NEGLIGIBLE_CHI2 else "all"

    def _kept_modes(self, modes: Float[Any, "r *shape"]) -> Float[Any, "r k"]:
        bins = math.prod(self.shape)
        if modes.ndim < 2 or math.prod(modes.shape[1:]) != bins:
            raise ValueError(f"The error's modes must have shape (r, {bins}); got {modes.shape}.")
        return modes.reshape(len(modes), bins)[:, self.keep]

    def _replaced(self, **fields: Any) -> "Likelihood":
        other = copy.copy(self)
        other.__dict__.update(fields)
        return other


def _evaluate(likelihood: Likelihood, params: Named) -> tuple[Array, Array]:
    theta = jnp.stack(jnp.broadcast_arrays(*params.values()), axis=-1, dtype=float)
    return over_rows(lambda row: likelihood.at(dict(zip(params, row, strict=True))), theta)


def _white_modes(likelihood: Likelihood, params: Named) -> Float[Array, "r m"]:
    """The discrepancy's modes, in units of the noise."""
    assert likelihood.discrepancy is not None
    modes = likelihood.discrepancy.modes_of_data(params, likelihood.mean(params))
    return likelihood.whiten_noise(modes, params, None)[0]


def _simulate(likelihood: Likelihood, key: PRNGKeyArray, params: Named) -> Array:
    root = likelihood.root(params)
    mean = likelihood.prediction(params)
    noise = matmul(root, jax.random.normal(key, root.shape[1:]))
    return mean.ravel().at[likelihood.keep].add(noise).reshape(mean.shape)


def _require_predicted(model: Any, shape: tuple[int, ...], keep: np.ndarray) -> None:
    """Raise ValueError if the likelihood would use an output that the model leaves empty."""
    empty = None if model.shape != shape or model.engine is None else model.engine.empty
    if empty is not None and not is_traced(empty) and len(lost := keep[empty[keep]]):
        raise ValueError(
            f"The model has no prediction for {len(lost)} of the bins, the first being {lost[0]}, "
            "since too few runs held them. Leave them out with `keep`."
        )
