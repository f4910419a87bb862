"""From a file, or a shipped model's name, to a model."""

import importlib
import os
from pathlib import Path
from typing import Any

from jaxemu.core.archive import ModelFileError, read_archive
from jaxemu.core.stored import decode

SHIPPED = Path(__file__).parent / "cosmo" / "models"

# Importing a module declares its stored classes. Each kind of file needs only some of them.
_ENGINE = ("jaxemu.emulator.composite",)
_MODULES = {
    "emulator": _ENGINE,
    "composite": _ENGINE,
    "baryon-factor": (*_ENGINE, "jaxemu.cosmo.power.spectrum"),
    "power-spectrum": (*_ENGINE, "jaxemu.cosmo.power.spectrum"),
    "covariance": ("jaxemu.covariance",),
    "mock-mean": ("jaxemu.covariance",),
}


def load(source: str | os.PathLike[str]) -> Any:
    """A saved model of any kind, or a shipped one, such as "goku", "mira-titan" or "camb".

    A file that is missing, damaged, too large, too new or not a model raises ValueError.
    """
    header, arrays = read_archive(_locate(source))
    kind = str(header.get("kind"))
    if kind not in _MODULES:
        raise ModelFileError(f"{source} holds a model of unknown kind {kind!r}. Upgrade jaxemu.")
    for module in _MODULES[kind]:
        importlib.import_module(module)
    try:
        return decode(header["model"], arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{source} is damaged: {error}.") from None


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"Give a path or a shipped model's name; got a {type(source).__name__}.")
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.npz"))}
    if source in shipped:
        return shipped[str(source)]
    if not Path(source).exists():
        raise ModelFileError(f"No file {source}. The shipped models are {', '.join(shipped)}.")
    return Path(source)
