"""How a model's data were read, and what else `jaxemu fit` knew about them.

The model keeps this. With it `validate` reads a test set alike, and `predict` names its columns.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxemu.tables.grids import Coordinate

LN_OF_BASE = {"log10": math.log(10), "ln": 1.0}


class Selection(NamedTuple):
    """The arrays to emulate, as the options describe them. Only a power spectrum has a `k`.

    `k`, `z` and `coordinate` are numbers as text, the names of arrays, or files.
    """

    outputs: list[str]
    k: str | None = None
    z: str | None = None
    k_max: float | None = None
    coordinate: str | None = None
    stored_as: str | None = None  # "log10" or "ln", if the files hold logarithms
    x_stored_as: str | None = None
    missing: Sequence[str] = ()  # placeholders, or the names of masks

    @property
    def allows_minus_infinity(self) -> bool:
        """Whether -inf is the logarithm of an empty bin, and so no failure."""
        return self.stored_as in LN_OF_BASE or "-inf" in self.missing


def from_stored(values: np.ndarray, stored_as: str | None) -> np.ndarray:
    """The values themselves, from their logarithms if they were stored so."""
    with np.errstate(over="ignore"):  # an infinite output is refused by name
        if stored_as == "log10":
            return 10.0**values
        return np.exp(values) if stored_as == "ln" else values


class Record(NamedTuple):
    """The entry `data` of a model's `info`, whose keys are part of the file format.

    Each part is empty for a model that was fitted from Python.
    """

    selection: Selection
    coordinates: list[Coordinate]
    fixed: dict[str, float | str]
    # The design's other columns, each with its value if that was the same in every run
    unused: dict[str, float | None]
    name: str = ""  # of the output, if it was one array
    columns: Sequence[str] = ()  # the design's, if it had no header
    order: Sequence[str] = ()  # of the parameters in the design, if that was not the model's
    is_resampled: bool = False  # whether the runs came on grids of their own
    has_own_ranges: bool = True  # false if the ranges are the design's extent

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Record":
        kept = info.get("data") or {}
        selection = Selection(**kept.get("selection", {"outputs": []}))
        is_one_array = len(selection.outputs) == 1
        defaults = {"fixed": {}, "unused": {}, "name": selection.outputs[0] if is_one_array else ""}
        fields: dict[str, Any] = defaults | {
            name: kept[name] for name in cls._fields if name in kept
        }
        fields["selection"] = selection._replace(coordinate=kept.get("coordinate_option"))
        fields["coordinates"] = [Coordinate(**own) for own in kept.get("coordinates", ())]
        return cls(**fields)

    def as_info(self, runs: list[int], left_out: list[int]) -> dict[str, Any]:
        entry = {"runs": runs, "left_out": left_out, **self._asdict()}
        entry["selection"] = self.selection._asdict()
        entry["coordinate_option"] = entry["selection"].pop("coordinate")
        entry["coordinates"] = [coordinate._asdict() for coordinate in self.coordinates]
        return entry
