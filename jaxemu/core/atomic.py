"""Writing files safely: a write either completes or leaves the old file whole.

That also holds when a signal ends the process. A result that was slow to compute is saved
elsewhere if its own disk is full.
"""

import os
import shutil
import signal
import stat
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

# Where a result goes if its own disk is full: the temporary folder, and failing that, memory.
SPARE_PLACES = (None, "/dev/shm")
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` only if the block ends without error.

    A symbolic link is followed, and a file that is replaced keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise ValueError(f"Cannot write {path}: it is a folder.")
    replacing = os.path.lexists(target)
    if replacing and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is not an ordinary file, or a link to one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    # The new contents of a private file must not be open to others even while they are written.
    opener = partial(os.open, mode=0o600 if replacing else 0o666)
    with orderly_termination():
        try:
            with open(draft, "x+b", opener=opener) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if replacing:
                with suppress(OSError):  # some file systems have no permissions
                    _copy_permissions(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _copy_permissions(source: Path, draft: Path) -> None:
    old = source.stat()
    if os.name == "posix":
        with suppress(OSError):  # only a group's member may give it a file
            os.chown(draft, -1, old.st_gid)
        with suppress(OSError):  # only root may give a file to another owner
            os.chown(draft, old.st_uid, -1)
    shutil.copystat(source, draft)  # this copies the mode and any access list
    os.utime(draft)  # it also copied the old times
    if draft.stat().st_gid != old.st_gid:
        # Another group must get no more rights than the public had.
        draft.chmod(old.st_mode & ~stat.S_IRWXG | (old.st_mode & stat.S_IRWXO) << 3)


def save_or_rescue(save: Callable[[Path], None], path: Path) -> None:
    """Call `save(path)`. If it fails, save in a spare place and raise an OSError naming that."""
    # Ctrl-C or SIGTERM stops only the main thread, which then waits here for the other.
    with orderly_termination(), ThreadPoolExecutor(1) as thread:
        thread.submit(_save, save, path).result()


def _save(save: Callable[[Path], None], path: Path) -> None:
    try:
        save(path)
    except OSError as error:
        rescue = _rescue(save, path.name)
        raise OSError(f"{path} cannot be written: {error.strerror or error}. {rescue}") from error


def _rescue(save: Callable[[Path], None], name: str) -> str:
    """Try each spare place, and return a sentence that says how that went."""
    for place in SPARE_PLACES:
        with suppress(OSError), ExitStack() as cleanup:
            spare = Path(tempfile.mkdtemp(prefix="jaxemu-", dir=place)) / name
            cleanup.callback(shutil.rmtree, spare.parent)
            save(spare)
            cleanup.pop_all()
            return f"It is kept as {spare}: move it from there."
    return "The temporary folder could not take it either."


@contextmanager
def orderly_termination() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the block as Ctrl-C does, and only then end the process.

    A signal that the program handles or ignores, as under nohup, is left alone.
    """
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second signal must not cut the tidying short
            raise KeyboardInterrupt

    taken = []
    if threading.current_thread() is threading.main_thread():
        taken = [number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
