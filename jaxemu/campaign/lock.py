"""One driver to a folder. Jobs and readers need no lock, as they never share a file with it."""

import errno
import os
import platform
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The system's lock belongs to the whole process, so it cannot keep two threads apart.
_THREAD_LOCKS: dict[Path, threading.Lock] = {}


@contextmanager
def sole_driver(folder: Path) -> Iterator[None]:
    """Refuse a folder that has a driver. The system frees the lock however its holder ends."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file; a campaign needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # an archived campaign can still be read
        yield
        return
    among_threads = _THREAD_LOCKS.setdefault(folder.resolve(), threading.Lock())
    if not among_threads.acquire(blocking=False):
        raise _in_use(folder, "this process")
    try:
        with open(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)  # unlike flock, not passed on by fork
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise _in_use(folder, file.read().strip() or "another process") from None
                warnings.warn(
                    f"{folder} cannot be locked ({error.strerror}), so a second driver there "
                    "would go unnoticed and repeat runs.",
                    stacklevel=1,
                )
            file.truncate()
            print(f"process {os.getpid()} on {platform.node()}", file=file, flush=True)
            yield
    finally:
        among_threads.release()


def _in_use(folder: Path, holder: str) -> ValueError:
    return ValueError(
        f"The campaign in {folder} is already running, in {holder}. Wait for it, stop it, or "
        "choose another folder. To spread one campaign over nodes, use Dask or a job array."
    )
