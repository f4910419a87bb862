"""Which arrays a model was fitted to, and what else `jaxemu fit` knew about its data.

The model keeps this. With it `validate` reads a test set alike, and `predict` names its columns.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxemu.cli.common import parse_axis
from jaxemu.cli.data import Data
from jaxemu.cli.units import spectrum_units
from jaxemu.tables.column_names import is_redshift, is_wavenumber
from jaxemu.tables.grids import Coordinate, difference, differing_run

_TYPING_ERROR = 1e-3  # the relative difference that typing few digits can make


class Selection(NamedTuple):
    """The arrays to emulate. For a power spectrum, `k` and `z` are numbers as text, or names."""

    outputs: list[str]
    k: str | None = None
    z: str | None = None
    k_max: float | None = None

    def of(self, data: Data, names: list[str] | None = None) -> np.ndarray:
        """The outputs; a power spectrum as (n, nz, nk), in ascending order and cut at `k_max`."""
        values = data.each_run(names or self.outputs)
        if self.k is None:
            return values
        k, z = self._all_axes(data)
        if values.shape[1:] not in ((len(z), len(k)), (len(z) * len(k),)):
            raise ValueError(
                f"Each run's spectra have shape {values.shape[1:]}, but {len(z)} redshifts and "
                f"{len(k)} wavenumbers need {(len(z), len(k))}."
            )
        return values.reshape(-1, len(z), len(k))[:, z.argsort()][..., self._kept(k)]

    def axes(self, data: Data) -> tuple[np.ndarray, np.ndarray]:
        """The wavenumbers and redshifts that go with `of`."""
        k, z = self._all_axes(data)
        return k[self._kept(k)], np.sort(z)

    def units(self, data: Data, given: str | None) -> str | None:
        """The units of a power spectrum, from the files or from --units. None if neither says."""
        if self.k is None or _is_numeric(self.k):
            wavenumbers = [*filter(is_wavenumber, data.names)][:1]
        else:
            wavenumbers = data.choose([self.k])
        return spectrum_units(data, wavenumbers, self.outputs, given)

    def require_one_grid(self, data: Data) -> None:
        """Wavenumbers and redshifts that were typed must be those that the files hold."""
        k, z = self._all_axes(data)
        if _is_numeric(str(self.k)):
            grid = data.coordinates(self.outputs)
            listed = {own.name: np.array(own.values) for own in grid if is_wavenumber(own.name)}
            _require_listed("--k", [k, np.tile(k, len(z))], listed, data.source, offset=0)
        if _is_numeric(str(self.z)):
            names = [name for name in data.names if is_redshift(name) and name not in self.outputs]
            listed = {name: data.shared(name) for name in names}
            if len(z) == 1:  # a column may repeat it
                listed = {name: np.unique(values) for name, values in listed.items()}
            _require_listed("--z", [z, np.repeat(z, len(k))], listed, data.source, offset=1)

    def noise(self, data: Data, given: str) -> float | np.ndarray:
        """The standard deviations that --noise gives, as a number or as an array's name."""
        return float(given) if _is_numeric(given) else self.of(data, data.choose([given]))

    def _all_axes(self, data: Data) -> tuple[np.ndarray, np.ndarray]:
        return _axis(data, str(self.k), "--k"), _axis(data, str(self.z), "--z")

    def _kept(self, k: np.ndarray) -> np.ndarray:
        order = k.argsort()
        return order if self.k_max is None else order[k[order] <= self.k_max]


def _axis(data: Data, given: str, option: str) -> np.ndarray:
    if _is_numeric(given):
        return np.ravel(parse_axis(given, option, logarithmic=option == "--k"))
    try:
        return np.ravel(data.shared(given))
    except ValueError as error:
        raise ValueError(f"For {option}: {error}") from None


def _require_listed(
    option: str, forms: list[np.ndarray], listed: dict[str, np.ndarray], source: str, offset: int
) -> None:
    """If the files list an axis that was also typed, the two must agree.

    `forms` are the typed axis, and the same as a column of a long table of z, k and P. `offset` is
    added to both sides, so that redshifts are compared as 1 + z.
    """
    pairs = [
        (name, form, values.ravel())
        for name, values in listed.items()
        for form in forms
        if values.size == form.size
    ]
    if pairs and all(differing_run([a + offset, b + offset], _TYPING_ERROR) for _, a, b in pairs):
        name, typed, values = pairs[0]
        raise ValueError(
            f"{option} differs from {name} in {source}: {difference(typed, values)}. "
            f"Pass {option} {name}."
        )


def _is_numeric(text: str) -> bool:
    return set(text) <= set("0123456789.,:+-eE") and any(map(str.isdigit, text))


class Record(NamedTuple):
    """The entry `data` of a model's `info`, whose keys are part of the file format.

    Each part is empty for a model that was fitted from Python.
    """

    selection: Selection
    coordinate_option: str | None
    coordinates: list[Coordinate]
    fixed: dict[str, float | str]
    # The design's other columns, each with its value if that was the same in every run
    unused: dict[str, float | None]

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Record":
        kept = info.get("data") or {}
        return cls(
            Selection(**kept.get("selection", {"outputs": []})),
            kept.get("coordinate_option"),
            [Coordinate(**coordinate) for coordinate in kept.get("coordinates", ())],
            kept.get("fixed", {}),
            kept.get("unused", {}),
        )

    def as_info(self, data: Data) -> dict[str, Any]:
        entry = {"runs": data.runs, "left_out": data.left_out, **self._asdict()}
        entry["selection"] = self.selection._asdict()
        entry["coordinates"] = [coordinate._asdict() for coordinate in self.coordinates]
        return entry
