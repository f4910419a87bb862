import os
import signal
import stat
import subprocess
import sys

import pytest

from jaxemu.core.atomic import atomic_write


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("before", [0o600, 0o640, 0o664, 0o755])
@pytest.mark.parametrize("name", ["file", "link"])
def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path, before, name):
    (target := tmp_path / "file").write_text("old")
    target.chmod(before)
    os.utime(target, (0, 0))
    (tmp_path / "link").symlink_to("file")
    with atomic_write(tmp_path / name) as file:
        file.write(b"new")
        assert mode(next(tmp_path.glob(".*.partial"))) == 0o600
    assert (target.read_text(), mode(target)) == ("new", before)
    assert target.stat().st_mtime > 0
    assert (tmp_path / "link").is_symlink()


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_write(tmp_path / "new"):
        pass
    assert mode(tmp_path / "new") == mode(tmp_path / "usual")


def test_a_pipe_or_a_circular_link_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "circle").symlink_to("circle")
    for name in ("pipe", "circle"):
        with pytest.raises(ValueError, match="not an ordinary file"), atomic_write(tmp_path / name):
            pass


WRITER = """
import os, signal, time
from pathlib import Path
from jaxemu.core.atomic import atomic_write
from jaxemu.core.atomic import save_or_rescue

def save(path):
    with atomic_write(path) as file:
        time.sleep(0.1)  # lets the main thread begin to wait
        os.kill(os.getpid(), {number})
        time.sleep(0.1)
        file.write(b"new")

signal.signal({number}, signal.{handler})
{call}
"""


@pytest.mark.parametrize(
    ("number", "handler", "call", "status", "left"),
    [
        (signal.SIGTERM, "SIG_DFL", "save('file')", -signal.SIGTERM, "old"),
        (signal.SIGHUP, "SIG_DFL", "save('file')", -signal.SIGHUP, "old"),
        (signal.SIGHUP, "SIG_IGN", "save('file')", 0, "new"),
        (signal.SIGTERM, "SIG_DFL", "save_or_rescue(save, Path('file'))", -signal.SIGTERM, "new"),
    ],
)
def test_a_signal_leaves_one_whole_file(tmp_path, number, handler, call, status, left):
    (tmp_path / "file").write_text("old")
    program = WRITER.format(number=int(number), handler=handler, call=call)
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == status
    assert [file.read_text() for file in tmp_path.iterdir()] == [left]
