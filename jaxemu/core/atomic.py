"""Writes that either complete or leave the old file whole."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from jaxemu.core.termination import orderly_termination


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
        with suppress(OSError):  # only a member may give a file to a group
            os.chown(draft, -1, old.st_gid)
        with suppress(OSError):  # and only root to another owner
            os.chown(draft, old.st_uid, -1)
    shutil.copystat(source, draft)  # the mode and any access list, but the old times too
    os.utime(draft)
    if draft.stat().st_gid != old.st_gid:
        # The new group gets only what everyone had.
        draft.chmod(old.st_mode & ~stat.S_IRWXG | (old.st_mode & stat.S_IRWXO) << 3)
