"""The spectrum that an adapter serves."""

import os
import warnings
from functools import cache
from typing import Any

from jaxemu.cosmo.power.spectrum import PowerSpectrum, require_spectrum
from jaxemu.loading import SHIPPED, load

Source = PowerSpectrum | str | os.PathLike[str]


def spectrum(source: Source, gravity_only: bool = False) -> PowerSpectrum:
    """A model, a shipped name or a file as a spectrum with tails, which every host asks for."""
    if isinstance(source, str) and source in (path.stem for path in SHIPPED.glob("*.npz")):
        return _shipped(source, gravity_only)
    pk = require_spectrum(load(source) if isinstance(source, str | os.PathLike) else source)
    return (pk.gravity_only() if gravity_only else pk).extended()


def require_total(pk: PowerSpectrum, host: str, advice: str = "") -> None:
    """Raise ValueError for a spectrum of cold matter, which `host` would take for all matter."""
    if pk.is_cold:
        raise ValueError(
            f"This is the spectrum of cold matter, without the neutrinos, but {host} would take it "
            f'for that of all matter. Use a total spectrum, such as "mira-titan". {advice}'.strip()
        )


def to_own_contrast(pk: PowerSpectrum, theta: Any) -> float:
    """The factor that turns a spectrum into that of its own matter's density contrast.

    Boltzmann codes give that one. `mira-titan-cb` divides by the mean density of all matter.
    """
    if not (pk.is_cold and pk.info.get("mean_density") == "total"):
        return 1.0
    return float(1 - pk.parameters.values(theta)["f_nu"]) ** -2


def warn_of_tails(pk: PowerSpectrum, k_max: float, z_max: float, units: str) -> None:
    """Say so if a requested grid passes the trained range, for h = 0.7."""
    to_mpc = {"1/Mpc": 1.0, "h/Mpc": 0.7}
    if k_max * to_mpc[units] > pk.k_range[1] * to_mpc[pk.units] or z_max > pk.z_range[1]:
        warnings.warn(
            f"k up to {k_max:g} {units} and z up to {z_max:g} are asked of a model trained to "
            f"{pk.k_range[1]:.3g} {pk.units} and z = {pk.z_range[1]:.3g}. Beyond those it follows "
            "the shape of Halofit.",
            stacklevel=2,
        )


# A chain that builds an adapter at each step must not read the file at each step.
@cache
def _shipped(name: str, gravity_only: bool) -> PowerSpectrum:
    return spectrum(load(name), gravity_only)
