"""Cosmology on the engine: power spectra, the physics behind them, and cosmic shear."""

from jaxemu.core.lazy import lazy_names

_HOMES = {
    "hubble_from_cmb": "background",
    "PowerSpectrum": "power.spectrum",
    "fit_power": "power.fit",
    "Shear": "probes.shear",
    "shear_covariance": "probes.covariance",
    "read_two_point": "probes.fits",
    "CambSimulator": "power.camb",
}

__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
