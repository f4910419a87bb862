"""Processes that end, with all their children, when the process that started them ends."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

# The pause lets a launcher such as mpirun or srun pass SIGTERM on to other nodes.
_WATCHDOG = "trap '' TERM HUP; read line; kill -s TERM 0; sleep 1; kill -s KILL 0"


class ProcessGroup:
    """A program in a process group of its own, which a watchdog leads.

    The watchdog waits on a pipe from this process. The system closes that pipe however this
    process ends, even by SIGKILL, and the watchdog then ends the whole group.
    """

    def __init__(self, arguments: Sequence[str], **options: Any) -> None:
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.program = subprocess.Popen(arguments, process_group=self._watchdog.pid, **options)
        except BaseException:
            self.release()
            raise

    def terminate(self) -> None:
        """Ask every member to end, and kill those that remain after a second."""
        self._await_watchdog()
        self.program.kill()  # in case it has left the group
        self.program.wait()

    def kill(self) -> None:
        if self._watchdog.returncode is None:  # until then no other group can have this number
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
        self.terminate()

    def release(self) -> None:
        """Stop watching, and let whatever the program has left in the background go on."""
        self._watchdog.kill()
        self._await_watchdog()

    def _await_watchdog(self) -> None:
        cast(IO[bytes], self._watchdog.stdin).close()
        self._watchdog.wait()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def describe_timeout(seconds: float | None) -> str:
    return f"The run timed out: it was stopped at its time limit of {seconds:g} s."
