"""The parameters of a power spectrum: free, held and derived, under any common names."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jaxemu._jax.tracing import namespace
from jaxemu.core.checks import (
    as_floats,
    column_names,
    guard,
    held_guard,
    range_guard,
    respelt,
    unknown_name,
)
from jaxemu.core.model import Model
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.cosmo.background import hubble_from_cmb
from jaxemu.cosmo.parameters import Cosmology
from jaxemu.cosmo.quantities import (
    DEFAULTS,
    FEEDBACK,
    LIMITS,
    MEANINGS,
    RULES,
    Quantities,
    Rule,
    hint,
    meaning,
    unknown_cosmological_name,
)

DERIVED_H_TOLERANCE = 0.002
_CONVERSION_ROUNDING = 1e-5
OTHER_AMPLITUDE = {"sigma_8": "A_s", "A_s": "sigma_8"}
_CMB_RULE = Rule("h", ("omega_m", "omega_b", "w_0"), hubble_from_cmb)


class PowerParameters(Stored, kind="power-parameters"):
    """What the parameters of a power spectrum mean.

    Args:
        space: The free parameters.
        fixed: The values of held ones. h may be "cmb", for `hubble_from_cmb`. w_0, w_a and
            omega_nu are held at -1, 0 and 0 unless they are named.
        names: From the user's names to those in `quantities.TABLE`, where they differ.
        amplitude: An emulator of A_s / sigma_8^2, so that a call may give either amplitude.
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
        fixed = fixed or {}
        self.amplitude = amplitude
        self.names = tuple((names or {}).items())
        meanings = self._checked_meanings([*space.names, *fixed])
        held = {name: self._checked_held(name, value) for name, value in fixed.items()}
        held |= {name: value for name, value in DEFAULTS.items() if name not in meanings}
        self.fixed = tuple(held.items())
        ranges = space.limits
        for name, limits in ranges.items():
            ranges[name] = dataclasses.replace(
                limits, hint=limits.hint or hint(self.standard(name))
            )
        self.space = Space(ranges)
        self._check_derivable()

    def standard(self, name: str) -> str:
        """The name in the table of quantities for one of the user's names."""
        return dict(self.names).get(name, name)

    @property
    def free(self) -> dict[str, str]:
        """The user's name of each free parameter, by its standard name."""
        return {self.standard(name): name for name in self.space.names}

    @property
    def held(self) -> dict[str, float | str]:
        """The value of each held parameter, by its standard name."""
        return {self.standard(name): value for name, value in self.fixed}

    def with_space(self, space: Space, amplitude: Model | None = None) -> "PowerParameters":
        """A copy with other free parameters. It adopts `amplitude` if it has none of its own."""
        amplitude = self.amplitude or amplitude
        return PowerParameters(space, dict(self.fixed), dict(self.names), amplitude)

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
        """Whether an emulator of these `inputs` may include feedback, or other physics."""
        varied = [standard for standard, own in self.free.items() if own in inputs]
        return FEEDBACK in (*varied, *self.held) or any(name not in MEANINGS for name in varied)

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
        amplitude = "A_s" if {*self.free, *self.held} & {"A_s", "ln10^10A_s"} else "sigma_8"
        names = [name for name in LIMITS if name not in OTHER_AMPLITUDE] + [amplitude]
        self.require(names, "A cosmology")
        values = self.values(theta)
        return Cosmology(**{name: values[name] for name in names})

    def stack(self, params: Parameters, spare: Collection[str] = ()) -> Float[Any, "*batch d"]:
        """The free parameters as one checked array. Those in `spare` may be left out."""
        keys = column_names(params) or ()
        if not len(keys) or set(keys) == set(self.space.names):
            return self.space.stack(params)
        given = {name: params[name] for name in keys}  # type: ignore
        held = {name: given.pop(name) for name, _ in self.fixed if name in given}
        for name, limits in self.space.limits.items():
            if name not in given and self.standard(name) in DEFAULTS:
                given[name] = DEFAULTS[self.standard(name)]
            elif name not in given and name in spare:
                given[name] = (limits.low + limits.high) / 2
        theta = self._stack_free(given)
        for name, value in held.items():
            theta = theta * self._held_guard(name, value, theta)[..., None]
        return theta

    def accepts(self, name: str) -> bool:
        """Whether `name` is the model's own, or a cosmological name that it must refuse."""
        own = [*self.space.names, *dict(self.fixed)]
        return name in own or name in MEANINGS or respelt(name, own) is not None

    def unknown(self, name: Any, others: Sequence[str] = ()) -> str:
        """The error message for an unknown name. `others` are further names that are valid."""
        known = [*self.space.names, *dict(self.fixed)]
        if self.amplitude is not None:
            known += [OTHER_AMPLITUDE[own] for own in self.free if own in OTHER_AMPLITUDE]
        return unknown_cosmological_name(name, [*known, *others], dict(self.names))

    def _stack_free(self, given: dict[str, Any]) -> Any:
        for name in [name for name in given if name not in self.space.names]:
            if (target := self.free.get(OTHER_AMPLITUDE.get(name, ""))) is None:
                raise ValueError(self.unknown(name))
            if target in given:
                raise ValueError(f"Give either {target} or {name}, not both.")
            if self.amplitude is None:
                raise ValueError(f"This model cannot convert {name}; give {target}.")
            given[target] = self._converted(name, given.pop(name), target, given)
        return self.space.stack(given)

    def _converted(self, name: str, value: Any, target: str, others: dict[str, Any]) -> Any:
        """Convert `value`, given as sigma_8 or A_s, to the other amplitude, `target`."""
        limits = self.space.limits[target]
        value = as_floats(value, f"Parameter {name}")
        # A_s is proportional to sigma_8^2, so one trial amplitude gives the whole relation.
        trial = self.values(self.space.stack(others | {target: np.full(value.shape, limits.high)}))
        xp = namespace((value, trial["A_s"], trial["sigma_8"]))
        ratio = xp.asarray(value) / xp.asarray(trial[name])
        size = xp.abs(ratio) ** (0.5 if name == "A_s" else 2)
        result = limits.high * xp.sign(ratio) * size
        # A value on the domain's edge must stay inside after converting it and converting back.
        excess = result - xp.clip(result, limits.low, limits.high)
        inside = abs(excess) <= _CONVERSION_ROUNDING * limits.high
        if xp is not np:  # the domain's own guard turns a traced value outside into NaN
            return result - jax.lax.stop_gradient(xp.where(inside, excess, 0.0))
        value, result = np.broadcast_arrays(value, result)

        def refusal(at: tuple[int, ...]) -> str:
            return (
                f"{name} = {value[at]:.7g} gives {target} = {result[at]:.7g}, which is outside the "
                f"range [{limits.low:.7g}, {limits.high:.7g}]. {hint(name)}".strip()
            )

        guard(inside, refusal)
        return result - excess

    def _held_guard(self, name: str, value: Any, theta: Any) -> Any:
        """The guard for a `value` that is given for a parameter that the model holds."""
        derived = dict(self.fixed)[name] == "cmb"
        how = "derives it from the CMB's acoustic scale as" if derived else "holds it at"
        advice = f"Leave it out, or choose a model that varies it. {hint(name)}"
        return held_guard(
            name,
            as_floats(value, f"Parameter {name}"),
            self.values(theta)["h" if derived else name],
            f"this model {how} {{:.5g}}. {advice}".strip(),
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
            if self.amplitude.shape or set(inputs) & set(OTHER_AMPLITUDE):
                raise ValueError(
                    "The amplitude must be an emulator of the one number A_s / sigma_8^2, with "
                    "neither of those among its inputs."
                )
            self.require(inputs, "The amplitude's emulator")

    def _checked_meanings(self, own: list[str]) -> Collection[str]:
        """The standard parameters that the user's names set, none of which may be set twice."""
        for name, standard in self.names:
            if name not in own:
                raise ValueError(f"In `names`: {unknown_name(name, own)}")
            if standard not in MEANINGS:
                raise ValueError(f"In `names`: {unknown_cosmological_name(standard, [*MEANINGS])}")
            if name != standard and name in MEANINGS:
                raise ValueError(
                    f"In `names`: {name} has a meaning of its own; rename it in the space."
                )
        seen: dict[str, str] = {}
        for name in own:
            if (target := meaning(self.standard(name))) in seen:
                raise ValueError(f"{seen[target]} and {name} both set {target}; give it once.")
            seen[target] = name
        return seen

    def _checked_held(self, name: str, value: Any) -> float | str:
        standard = self.standard(name)
        if standard == "h" and isinstance(value, str) and value == "cmb":
            return value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(f'fixed[{name!r}] must be a number, or for h "cmb"; got {value!r}.')
        if (limits := LIMITS.get(standard)) and not limits.plus:
            range_guard(name, float(value), (limits.low, limits.high), advice=limits.hint)
        return float(value)
