"""Which arrays a model was fitted to. The model keeps this, to read a test set alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxemu.cli.common import parse_axis
from jaxemu.cli.data import Data
from jaxemu.cli.grids import difference, differing_run
from jaxemu.cli.units import spectrum_units
from jaxemu.io.column_names import is_redshift, is_wavenumber

_TYPED = 1e-3  # the relative difference that typing few digits can make


class Selection(NamedTuple):
    """For a power spectrum, `k` and `z` are numbers as text, or the names of arrays."""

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
        named = self.k is not None and not _is_numeric(self.k)
        wavenumbers = (
            data.choose([str(self.k)]) if named else [*filter(is_wavenumber, data.names)][:1]
        )
        return spectrum_units(data, wavenumbers, self.outputs, given)

    def require_one_grid(self, data: Data) -> None:
        """Wavenumbers and redshifts that were typed must be those that the files hold."""
        k, z = self._all_axes(data)
        if _is_numeric(str(self.k)):
            data.coordinates(self.outputs)
            _require_listed(data, is_wavenumber, "--k", k, np.tile(k, len(z)))
        if _is_numeric(str(self.z)):
            _require_listed(data, is_redshift, "--z", z, np.repeat(z, len(k)))

    def noise(self, data: Data, given: str) -> float | np.ndarray:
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
    data: Data, is_axis: Callable[[str], bool], option: str, *forms: np.ndarray
) -> None:
    """`forms` are the typed axis itself, and as a column beside every value of the spectra."""
    complaints = []
    for name in filter(is_axis, data.names):
        try:
            listed = np.ravel(data.shared(name))
        except ValueError as error:
            complaints.append(str(error))
            continue
        if len(forms[0]) == 1:  # a column may repeat it
            listed = np.unique(listed)
        if any(differing_run([form, listed], _TYPED) is None for form in forms):
            return
        complaints.append(
            f"{option} differs from {name} in {data.source}: {difference(forms[0], listed)}. "
            f"Pass {option} {name}."
        )
    if complaints:
        raise ValueError(complaints[0])


def _is_numeric(text: str) -> bool:
    return set(text) <= set("0123456789.,:+-eE") and any(map(str.isdigit, text))
