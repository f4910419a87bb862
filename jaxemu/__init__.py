"""Fast, differentiable emulators of simulations, with error bars."""

from jaxemu.lazy import lazy_names

_HOMES = {
    "Space": "space",
    "Range": "space",
    "fit": "fitting",
    "refit": "fitting",
    "combine": "parts",
    "fit_aligned": "parts",
    "Emulator": "emulator",
    "Prediction": "prediction",
    "fit_covariance": "covariance",
    "CovarianceEmulator": "covariance",
    "load": "loading",
} | dict.fromkeys(
    [
        "adapters",
        "analysis",
        "basis",
        "batch",
        "campaign",
        "cosmo",
        "covariance",
        "design",
        "gp",
        "inference",
        "report",
    ],
    "",
)

__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
