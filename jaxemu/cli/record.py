"""What `jaxemu fit` keeps about its data in a model, for `validate` and `predict` to use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxemu.cli.grids import Coordinate

if TYPE_CHECKING:
    from jaxemu.cli.data import Data
    from jaxemu.cli.selection import Selection
    from jaxemu.tables.ranges import Ranges


class Record(NamedTuple):
    """Each part is empty for a model that was fitted from Python."""

    selection: dict[str, Any]
    coordinate_option: str | None
    coordinates: list[Coordinate]
    fixed: dict[str, float | str]
    # The design's other columns, each with its value if that was the same in every run
    unused: dict[str, float | None]

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Record":
        kept = info.get("data") or {}
        return cls(
            kept.get("selection", {}),
            kept.get("coordinate_option"),
            [Coordinate(**coordinate) for coordinate in kept.get("coordinates", ())],
            kept.get("fixed", {}),
            kept.get("unused", {}),
        )

    @property
    def outputs(self) -> list[str]:
        return self.selection.get("outputs", [])


def record_of(
    data: "Data",
    ranges: "Ranges",
    selection: "Selection",
    grid: Sequence[Coordinate],
    coordinate_option: str | None,
) -> dict[str, Any]:
    """The entry `data` of a model's `info`."""
    return {
        "runs": data.runs,
        "left_out": data.left_out,
        "selection": selection._asdict(),
        "coordinate_option": coordinate_option,
        "coordinates": [coordinate._asdict() for coordinate in grid],
        "fixed": ranges.fixed,
        "unused": _unused(data, ranges, selection.outputs),
    }


def _unused(data: "Data", ranges: "Ranges", outputs: Sequence[str]) -> dict[str, float | None]:
    if (design := data.design) is None:
        return {}
    rows = design.shape(ranges.space.names[0])
    others = design.others([*ranges.space.names, *ranges.fixed, *outputs])
    columns = {name: design.preview(name) for name in others if design.shape(name) == rows}
    return {name: c[0] if (c == c[0]).all() else None for name, c in columns.items()}
