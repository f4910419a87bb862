"""Saving a result that was slow to make, so that neither a signal nor a full disk loses it."""

import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxemu.core.termination import orderly_termination

# The temporary folder may share the full disk; the second is in memory.
SPARE_PLACES = (None, "/dev/shm")
_NO_SPARE = "The temporary folder could not take it either."


def save_or_rescue(save: Callable[[Path], None], path: Path) -> None:
    """`save(path)`. If that fails, the result goes to a spare place, which the OSError names."""
    # Ctrl-C or SIGTERM stops only the main thread, which then waits here for the other.
    with orderly_termination(), ThreadPoolExecutor(1) as thread:
        thread.submit(_save, save, path).result()


def _save(save: Callable[[Path], None], path: Path) -> None:
    try:
        save(path)
    except OSError as error:
        spare = _rescue(save, path.name)
        fate = f"It is kept as {spare}: move it from there." if spare else _NO_SPARE
        raise OSError(f"{path} cannot be written: {error.strerror or error}. {fate}") from error


def _rescue(save: Callable[[Path], None], name: str) -> Path | None:
    for place in SPARE_PLACES:
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(prefix="jaxemu-", dir=place))
            save(folder / name)
            return folder / name
        except OSError:
            if folder is not None:
                shutil.rmtree(folder)
    return None
