"""From a file, or a shipped model's name, to a model."""

import importlib
import os
from pathlib import Path
from typing import Any

from jaxemu.core.archive import ModelFileError, read_archive
from jaxemu.core.stored import decode

SHIPPED = Path(__file__).parent / "cosmo" / "models"

# Importing a kind's module declares its parts.
_MODULES = {
    "emulator": "jaxemu.emulator.emulator",
    "composite": "jaxemu.emulator.composite",
    "baryon-factor": "jaxemu.cosmo.power.spectrum",
    "power-spectrum": "jaxemu.cosmo.power.spectrum",
    "covariance": "jaxemu.covariance",
}


def load(source: str | os.PathLike[str]) -> Any:
    """A saved model of any kind, or a shipped one: "mira-titan", "mira-titan-cb", "coyote", "camb".

    A file that is missing, damaged, too large, too new or not a model raises ValueError.
    """
    header, arrays = read_archive(_locate(source))
    kind = str(header.get("kind"))
    if kind not in _MODULES:
        raise ModelFileError(f"{source} holds a model of unknown kind {kind!r}. Upgrade jaxemu.")
    importlib.import_module(_MODULES[kind])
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
