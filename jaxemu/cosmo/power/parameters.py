"""The parameters of a power spectrum: free, held and derived, under any common names."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxemu._jax.tracing import is_traced
from jaxemu.core.checks import (
    column_names,
    guard,
    held_guard,
    range_guard,
    respelt,
    unknown_name,
)
from jaxemu.core.model import Model
from jaxemu.core.space import MissingParameters, Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.cosmo.background import hubble_from_cmb
from jaxemu.cosmo.parameters import Cosmology, floats
from jaxemu.cosmo.quantities import (
    ASSUMED,
    DEFAULTS,
    FEEDBACK,
    LIMITS,
    MEANINGS,
    OPTIONAL,
    RULES,
    Quantities,
    Rule,
    by_meaning,
    hint,
    meaning,
    unknown_cosmological_name,
    with_defaults,
)

DERIVED_H_TOLERANCE = 0.002
_CONVERSION_ROUNDING = 1e-5
AMPLITUDES = ("sigma_8", "A_s")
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
        known = self._assumed | known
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
        names = [name for name in LIMITS if name not in AMPLITUDES] + [amplitude]
        self.require(names, "A cosmology")
        values = self.values(theta)
        return Cosmology(**{name: values[name] for name in names})

    def stack(self, params: Parameters, spare: Collection[str] = ()) -> Float[Any, "*batch d"]:
        """The free parameters as one checked array. Those in `spare` may be left out.

        A mapping may hold any complete set of names, such as Omega_m and H0 for omega_m and h.
        """
        keys = column_names(params) or ()
        if not len(keys) or set(keys) == set(self.space.names):
            return self.space.stack(params)
        for name in keys:
            if self.stands_for(name) is None:
                raise ValueError(self.unknown(name))
        given = {name: params[name] for name in keys}  # type: ignore
        source = by_meaning(given, dict(self.names))
        known = self._known(given, spare)

        columns: dict[str, Any] = {}
        # The amplitude comes last, since its conversion holds only where the others are in range.
        for standard, own in sorted(self.free.items(), key=lambda pair: _is_amplitude(pair[0])):
            if own in given:
                columns[own] = given[own]
            elif standard in known:
                if _is_amplitude(standard) and len(columns) == len(self.free) - 1:
                    self.space.stack(columns | {own: self._ends(own)[1]})
                columns[own] = self._converted(own, known, source)
        if len(columns) < len(self.free):
            self._require_convertible(source, columns)
        theta = self.space.stack(columns)
        for target, name in source.items():
            if (own := self._own[target]) not in self.space.names:
                theta = theta * self._held_guard(own, name, known, theta)[..., None]
        return theta

    def stands_for(self, name: Any) -> str | None:
        """The model's own parameter, free or held, that `name` sets, or else None."""
        own = self._own.get(meaning(self.standard(name)))
        # A model may vary N_eff under a spelling that it does not interpret, and then assumes none.
        is_respelt = own is not None and own in self._assumed and respelt(own, self.space.names)
        return None if is_respelt else own

    def accepts(self, name: str) -> bool:
        """Whether `name` is the model's own, or a cosmological name that it must refuse."""
        own = [*self.space.names, *dict(self.fixed)]
        return name in own or name in MEANINGS or respelt(name, own) is not None

    def unknown(self, name: Any, others: Sequence[str] = ()) -> str:
        """The error message for an unknown name. `others` are further names that are valid."""
        known = [*self.space.names, *dict(self.fixed), *others]
        also = [other for other in MEANINGS if self.stands_for(other) and other not in known]
        return unknown_cosmological_name(name, known, dict(self.names), also)

    @property
    def _assumed(self) -> dict[str, float]:
        """The optional parameters that the model neither varies nor holds, with their values."""
        return _assumed_and_own(self.space.names, self.fixed, self.names)[0]

    @property
    def _own(self) -> dict[str, str]:
        """The model's own name for each standard parameter that it has."""
        return _assumed_and_own(self.space.names, self.fixed, self.names)[1]

    def _known(self, given: Mapping[str, Any], spare: Collection[str]) -> Quantities:
        """All that follows from the `given` values, the held ones and the defaults."""
        values = {self.standard(n): floats(f"Parameter {n}", x) for n, x in given.items()}
        held = {name: value for name, value in self.held.items() if value != "cmb"}
        middles = {self.standard(name): sum(self._ends(name)) / 2 for name in spare}
        return with_defaults(values, held, middles, rules=RULES + self._amplitude_rules())

    def _ends(self, name: str) -> tuple[float, float]:
        low, high = self.space.bounds[self.space.names.index(name)].tolist()
        return low, high

    def _converted(self, name: str, known: Quantities, source: Mapping[str, str]) -> Any:
        """The free parameter `name`, from a value given in another form, or its default."""
        standard = self.standard(name)
        if (given := source.get(meaning(standard))) is None:
            return known[standard]
        low, high = self._ends(name)
        with np.errstate(all="ignore"):  # a NaN is refused below
            result = known[standard]
        # A value on the domain's edge must stay inside after converting it and converting back.
        xp = jnp if is_traced(result) else np
        result = xp.asarray(result)
        excess = result - xp.clip(result, low, high)
        inside = abs(excess) <= _CONVERSION_ROUNDING * max(abs(low), abs(high))
        if xp is jnp:  # the domain's own guard turns a traced value outside into NaN
            return result - jax.lax.stop_gradient(xp.where(inside, excess, 0.0))
        value, result = np.broadcast_arrays(known[self.standard(given)], result)

        def refusal(at: tuple[int, ...]) -> str:
            return (
                f"{given} = {value[at]:.7g} gives {name} = {result[at]:.7g}, which is outside the "
                f"range [{low:.7g}, {high:.7g}]. {hint(given)}".strip()
            )

        guard(inside, refusal)
        return result - excess

    def _require_convertible(self, source: Mapping[str, str], columns: Collection[str]) -> None:
        """Raise ValueError for a parameter that is left out, or that its given form cannot give."""
        absent = {
            own: meaning(standard) for standard, own in self.free.items() if own not in columns
        }
        if left_out := [own for own, target in absent.items() if target not in source]:
            raise MissingParameters({name: self._ends(name) for name in left_out})
        own, target = next(iter(absent.items()))
        raise ValueError(f"This model cannot convert {source[target]}; give {own}.")

    def _held_guard(self, own: str, name: str, known: Quantities, theta: Any) -> Any:
        """The guard for a parameter given as `name`, although the model holds it as `own`."""
        standard = self.standard(own)
        if standard not in known:
            raise ValueError(f"This model cannot convert {name}; it holds {own}, so leave it out.")
        how, tolerance = "holds it at", None
        if self.held.get(standard) == "cmb":
            how, tolerance = "derives it from the CMB's acoustic scale as", DERIVED_H_TOLERANCE
        elif own in self._assumed:
            tolerance = ASSUMED[own][1]
        advice = f"Leave it out, or choose a model that varies it. {hint(name)}"
        return held_guard(
            own if own == name else f"{name} gives {own}",
            known[standard],
            self.values(theta)[standard],
            f"this model {how} {{:.5g}}. {advice}".strip(),
            tolerance,
        )

    def _amplitude_rules(self) -> tuple[Rule, ...]:
        if (emulator := self.amplitude) is None:
            return ()
        inputs = emulator.space.names

        def ratio(*values: Any) -> Any:
            return emulator(dict(zip(inputs, values, strict=True)))

        def to_A_s(sigma_8: Any, *rest: Any) -> Any:
            return sigma_8 * abs(sigma_8) * ratio(*rest)  # a negative one must not pass for valid

        return (
            Rule("A_s", ("sigma_8", *inputs), to_A_s),
            Rule("sigma_8", ("A_s", *inputs), lambda A_s, *rest: (A_s / ratio(*rest)) ** 0.5),
        )

    def _check_derivable(self) -> None:
        if "cmb" in dict(self.fixed).values():
            self.require(_CMB_RULE.needs, 'h = "cmb"')
            if dict(self.fixed).get("w_a") != 0:
                raise ValueError('h = "cmb" holds only for w_a = 0; give h itself.')
        if self.amplitude is not None:
            inputs = self.amplitude.space.names
            if self.amplitude.shape or set(inputs) & set(AMPLITUDES):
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
        return by_meaning(own, dict(self.names))

    def _checked_held(self, name: str, value: Any) -> float | str:
        standard = self.standard(name)
        if standard == "h" and isinstance(value, str) and value == "cmb":
            return value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(f'fixed[{name!r}] must be a number, or for h "cmb"; got {value!r}.')
        if (limits := LIMITS.get(standard)) and not limits.plus:
            range_guard(name, float(value), (limits.low, limits.high), advice=limits.hint)
        return float(value)


@lru_cache(maxsize=64)  # a call with named parameters asks once for each name
def _assumed_and_own(
    free: tuple[str, ...], fixed: tuple[tuple[str, Any], ...], names: tuple[tuple[str, str], ...]
) -> tuple[dict[str, float], dict[str, str]]:
    """`PowerParameters._assumed` and `_own`, from its static fields."""
    stated = [*free, *dict(fixed)]
    meanings = by_meaning(stated, dict(names))
    assumed = {n: value for n, value in OPTIONAL.items() if n in ASSUMED and n not in meanings}
    return assumed, by_meaning([*stated, *assumed], dict(names))


def _is_amplitude(name: str) -> bool:
    return meaning(name) == "sigma_8"
