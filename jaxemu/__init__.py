"""Fast, differentiable emulators of simulations, with error bars."""

from jaxemu.core.lazy import lazy_names

_HOMES = {
    "Space": "core.space",
    "Range": "core.space",
    "fit": "fitting.fit",
    "refit": "fitting.fit",
    "combine": "fitting.parts",
    "fit_aligned": "fitting.parts",
    "Model": "core.model",
    "from_function": "core.function",
    "Emulator": "emulator.emulator",
    "Prediction": "core.prediction",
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
