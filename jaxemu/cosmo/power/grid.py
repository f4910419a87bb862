"""The wavenumbers and redshifts at which to show a spectrum when none are asked for."""

import numpy as np
from jaxtyping import Float

from jaxemu.cosmo.power.spectrum import PowerSpectrum


def has_one_emulator(pk: PowerSpectrum) -> bool:
    """Whether `pk.emulator` exists: the spectrum is no sum of parts."""
    return sum(len(term.surface.emulators) for term in pk.terms) == 1


def own_grid(pk: PowerSpectrum) -> tuple[Float[np.ndarray, " nk"], Float[np.ndarray, " nz"]]:
    """The training grid, in `pk.units`; for a sum of parts, an even grid over the same range."""
    rows, columns = pk.terms[0].surface.rows, pk.terms[0].surface.columns
    if not (has_one_emulator(pk) and rows and columns):
        return np.geomspace(*pk.k_range, 200), np.unique(np.linspace(*pk.z_range, 5))
    k, z = np.exp(columns.spline.nodes), np.expm1(rows.spline.nodes)
    # Rounding undoes the trip through the logarithms, so that z = 0.5 prints as that.
    return k.clip(*pk.k_range), z.round(14).clip(*pk.z_range)
