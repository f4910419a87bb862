"""The parameters of a power spectrum: free, held and derived, under any common names."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxemu._jax.tracing import namespace
from jaxemu.core.checks import as_floats, column_names, guard, held_guard, respelt, unknown_name
from jaxemu.core.model import Model
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.cosmo.background import hubble_from_cmb
from jaxemu.cosmo.names import unknown_cosmological_name
from jaxemu.cosmo.parameters import DEFAULTS, HINTS, LIMITS, Cosmology
from jaxemu.cosmo.quantities import MEANINGS, RULES, Quantities, Rule

DERIVED_H_TOLERANCE = 0.002
_CONVERSION_ROUNDING = 1e-5
_OTHER_AMPLITUDE = {"sigma_8": "A_s", "A_s": "sigma_8"}
_CMB_RULE = Rule("h", ("omega_m", "omega_b", "w_0"), hubble_from_cmb)


class PowerParameters(Stored, kind="power-parameters"):
    """What the parameters of a power spectrum mean.

    Args:
        space: The free parameters.
        fixed: The values of held ones. h may be "cmb", for `hubble_from_cmb`. w_0, w_a and
            omega_nu are held at -1, 0 and 0 unless they are named.
        names: From the user's names to those of `MEANINGS`, where they differ.
        amplitude: An emulator of A_s / sigma_8^2, through which either can stand for the other.
    """

    amplitude: Model | None
    space: Space = eqx.field(static=True)
    fixed: tuple[tuple[str, float | str], ...] = eqx.field(static=True)
    names: tuple[tuple[str, str], ...] = eqx.field(static=True)

    def __init__(
        self,
        space: Space,
        fixed: Mapping[str, float | str] | None = None,
        names: Mapping[str, str] | None = None,
        amplitude: Model | None = None,
    ) -> None:
        held, renamed = dict(fixed or {}), dict(names or {})
        standard = _standard_names([*space.names, *held], renamed)
        meanings = {MEANINGS.get(name) for name in standard.values()}
        held = {name: _held_value(name, standard[name], value) for name, value in held.items()}
        held |= {name: value for name, value in DEFAULTS.items() if name not in meanings}
        hints = [
            limits.hint or HINTS.get(standard[name], "") for name, limits in space.limits.items()
        ]
        hinted = (
            dataclasses.replace(r, hint=hint) for r, hint in zip(space.ranges, hints, strict=True)
        )
        self.space = Space(dict(zip(space.names, hinted, strict=True)))
        self.amplitude, self.fixed, self.names = (
            amplitude,
            tuple(held.items()),
            tuple(renamed.items()),
        )
        self._check_derivable()

    def with_space(self, space: Space, amplitude: Model | None = None) -> "PowerParameters":
        """The same meanings with other free parameters, and `amplitude` if this has none."""
        return PowerParameters(
            space, dict(self.fixed), dict(self.names), self.amplitude or amplitude
        )

    def values(self, theta: Float[Any, "*batch d"]) -> Quantities:
        """Every quantity that follows from `theta`, under the user's and the standard names."""
        held = {name: value for name, value in self.fixed if value != "cmb"}
        known = {name: theta[..., i] for i, name in enumerate(self.space.names)} | held
        known |= {standard: known[own] for own, standard in self.names if own in known}
        derived = (_CMB_RULE,) if len(held) < len(self.fixed) else ()
        return Quantities(known, RULES + derived + self._amplitude_rules())

    def knows(self, name: str) -> bool:
        """Whether the quantity `name` follows from the parameters."""
        return name in self.values(self.space.bounds[:, 0])

    def has_more_than_cosmology(self, inputs: Collection[str]) -> bool:
        """Whether emulators of these `inputs` may hold feedback, or other physics."""
        standard = dict(self.names)
        varied = [standard.get(name, name) for name in self.space.names if name in inputs]
        held = [standard.get(name, name) for name, _ in self.fixed]
        return "log10_T_agn" in varied + held or any(name not in MEANINGS for name in varied)

    def require(self, names: Collection[str], purpose: str) -> None:
        """Raise ValueError unless each of `names` follows from the parameters."""
        values = self.values(self.space.bounds[:, 0])
        if missing := [name for name in names if name not in values]:
            raise ValueError(
                f"{purpose} needs {', '.join(missing)}, which this model's parameters do not give. "
                "When fitting, give held values in `fixed` and explain other names in `names`."
            )

    def cosmology(self, theta: Float[Any, "*batch d"]) -> Cosmology:
        """The standard parameters at `theta`, with whichever amplitude the model varies."""
        free = {dict(self.names).get(name, name) for name in (*self.space.names, *dict(self.fixed))}
        amplitude = "A_s" if free & {"A_s", "ln10^10A_s"} else "sigma_8"
        names = [name for name in LIMITS if name not in _OTHER_AMPLITUDE] + [amplitude]
        self.require(names, "A cosmology")
        values = self.values(theta)
        return Cosmology(**{name: values[name] for name in names})

    def stack(self, params: Parameters, spare: Collection[str] = ()) -> Float[Any, "*batch d"]:
        """The free parameters as one checked array; those in `spare` may be left out."""
        keys = column_names(params) or ()
        if not len(keys) or set(keys) == set(self.space.names):
            return self.space.stack(params)
        given = {name: params[name] for name in keys}  # type: ignore
        renamed = dict(self.names)
        held = {name: given.pop(name) for name, _ in self.fixed if name in given}
        for name, limits in self.space.limits.items():
            if name not in given and renamed.get(name, name) in DEFAULTS:
                given[name] = DEFAULTS[renamed.get(name, name)]
            elif name not in given and name in spare:
                given[name] = (limits.low + limits.high) / 2
        theta = self._stack_free(given)
        for name, value in held.items():
            theta = theta * self._agreement(name, value, theta)[..., None]
        return theta

    def accepts(self, name: str) -> bool:
        """Whether `name` is the model's, or a cosmological one that it must not pass over."""
        own = [*self.space.names, *dict(self.fixed)]
        return name in own or name in MEANINGS or respelt(name, own) is not None

    def unknown(self, name: Any, others: Sequence[str] = ()) -> str:
        """The message for a name that neither the model takes, nor is among a caller's `others`."""
        standard = dict(self.names)
        known = [*self.space.names, *dict(self.fixed)]
        free = [standard.get(own, own) for own in self.space.names]
        if self.amplitude is not None:
            known += [_OTHER_AMPLITUDE[own] for own in free if own in _OTHER_AMPLITUDE]
        return unknown_cosmological_name(name, [*known, *others], standard)

    def _stack_free(self, given: dict[str, Any]) -> Any:
        own = {dict(self.names).get(name, name): name for name in self.space.names}
        for name in [name for name in given if name not in self.space.names]:
            if (target := own.get(_OTHER_AMPLITUDE.get(name, ""))) is None:
                raise ValueError(self.unknown(name))
            if target in given:
                raise ValueError(f"Give either {target} or {name}, not both.")
            if self.amplitude is None:
                raise ValueError(f"This model cannot convert {name}; give {target}.")
            given[target] = self._converted(name, given.pop(name), target, given)
        return self.space.stack(given)

    def _converted(self, name: str, value: Any, target: str, others: dict[str, Any]) -> Any:
        """The model's own amplitude, `target`, from the `value` of the other one."""
        limits, value = self.space.limits[target], as_floats(value, f"Parameter {name}")
        trial = self.values(self.space.stack(others | {target: np.full(value.shape, limits.high)}))
        xp = namespace((value, trial["A_s"], trial["sigma_8"]))
        ratio = xp.asarray(value) / xp.asarray(trial[name])
        size = xp.abs(ratio) ** (0.5 if name == "A_s" else 2)
        result = limits.high * xp.sign(ratio) * size
        # An edge stays inside after the trip to the other amplitude and back.
        excess = result - xp.clip(result, limits.low, limits.high)
        inside = abs(excess) <= _CONVERSION_ROUNDING * limits.high
        if xp is jnp:
            return result - jax.lax.stop_gradient(jnp.where(inside, excess, 0.0))
        value, result = np.broadcast_arrays(value, result)

        def refusal(at: tuple[int, ...]) -> str:
            return (
                f"{name} = {value[at]:.7g} gives {target} = {result[at]:.7g}, which is outside the "
                f"range [{limits.low:.7g}, {limits.high:.7g}]. {HINTS.get(name, '')}".strip()
            )

        guard(inside, refusal)
        return result - excess

    def _agreement(self, name: str, value: Any, theta: Any) -> Any:
        """The guard for a `value` that is given for a parameter that the model holds."""
        derived = dict(self.fixed)[name] == "cmb"
        how = "derives it from the CMB's acoustic scale as" if derived else "holds it at"
        return held_guard(
            name,
            as_floats(value, f"Parameter {name}"),
            self.values(theta)["h" if derived else name],
            f"this model {how} {{:.5g}}. Leave it out, or choose a model that varies it. "
            f"{HINTS.get(name, '')}".strip(),
            DERIVED_H_TOLERANCE if derived else None,
        )

    def _amplitude_rules(self) -> tuple[Rule, ...]:
        if (emulator := self.amplitude) is None:
            return ()
        inputs = emulator.space.names

        def ratio(*values: Any) -> Any:
            return emulator(dict(zip(inputs, values, strict=True)))

        return (
            Rule("A_s", ("sigma_8", *inputs), lambda sigma_8, *rest: sigma_8**2 * ratio(*rest)),
            Rule("sigma_8", ("A_s", *inputs), lambda A_s, *rest: (A_s / ratio(*rest)) ** 0.5),
        )

    def _check_derivable(self) -> None:
        if "cmb" in dict(self.fixed).values():
            self.require(_CMB_RULE.needs, 'h = "cmb"')
            if dict(self.fixed).get("w_a") != 0:
                raise ValueError('h = "cmb" holds only for w_a = 0; give h itself.')
        if self.amplitude is not None:
            inputs = self.amplitude.space.names
            if self.amplitude.shape or set(inputs) & set(_OTHER_AMPLITUDE):
                raise ValueError(
                    "The amplitude must be an emulator of the one number A_s / sigma_8^2, with "
                    "neither of those among its inputs."
                )
            self.require(inputs, "The amplitude's emulator")


def _standard_names(own: list[str], renamed: dict[str, str]) -> dict[str, str]:
    """The standard name of each of the user's, refusing any two that mean the same."""
    for name, standard in renamed.items():
        if name not in own:
            raise ValueError(f"In `names`: {unknown_name(name, own)}")
        if standard not in MEANINGS:
            raise ValueError(f"In `names`: {unknown_cosmological_name(standard, list(MEANINGS))}")
        if name != standard and name in MEANINGS:
            raise ValueError(
                f"In `names`: {name} has a meaning of its own; rename it in the space."
            )
    seen: dict[str, str] = {}
    for name in own:
        standard = renamed.get(name, name)
        meaning = MEANINGS.get(standard, standard)
        if meaning in seen:
            raise ValueError(f"{seen[meaning]} and {name} both set {meaning}; give it once.")
        seen[meaning] = name
    return {name: renamed.get(name, name) for name in own}


def _held_value(name: str, standard: str, value: Any) -> float | str:
    if standard == "h" and isinstance(value, str) and value == "cmb":
        return value
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f'fixed[{name!r}] must be a number, or for h "cmb"; got {value!r}.')
    if standard in LIMITS and not LIMITS[standard].plus:
        Space({name: LIMITS[standard]}).stack([value])
    return float(value)
