"""Cosmology on the engine: power spectra, the physics behind them, and cosmic shear."""

from jaxemu.lazy import lazy_names

_HOMES = {
    "hubble_from_cmb": "background",
    "PowerSpectrum": "power",
    "fit_power": "power_fit",
    "Shear": "shear",
    "shear_covariance": "shear_cov",
    "read_two_point": "two_point",
    "CambSimulator": "simulator",
}

__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
