"""Job arrays: plain shell scripts that need neither a driver nor Python on the compute nodes."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from jaxemu.campaign.command import LOG, Command, outcome
from jaxemu.campaign.folder import Folder, Task
from jaxemu.io.atomic import atomic_write

_STATUS = "status"

_JOB = """#!/bin/sh
# Does one run. Its number is the argument, or else the index of a SLURM or PBS job array.
run=${{1:-${{SLURM_ARRAY_TASK_ID:-${{PBS_ARRAY_INDEX:?give the number of the run}}}}}}
exec sh {work}/"$(printf %06d "$run")"/run.sh
"""

_RUN = """#!/bin/sh
work={work}
[ "$(cat "$work/{status}" 2>/dev/null)" = 0 ] && exit 0
rm -f "$work/{status}" "$work"/output* 2>/dev/null
cd {directory} && {command} >{printed} 2>"$work/{log}"
status=$?
echo $status >"$work/{status}.partial" && mv "$work/{status}.partial" "$work/{status}"
exit $status
"""


def write_scripts(command: Command, tasks: Sequence[Task], folder: Folder) -> Path:
    """Write a script for each run, and return the one that chooses among them."""
    for task in tasks:
        script = _RUN.format(
            work=_quote(task.work),
            directory=_quote(command.directory),
            command=shlex.join(command.arguments(task)),
            printed=_quote(command.prepare(task)),
            status=_STATUS,
            log=LOG,
        )
        _write_script(task.work / "run.sh", script)
    job = folder.path / "job.sh"
    _write_script(job, _JOB.format(work=_quote(folder.work(0).parent)))
    return job


def take_in_ended_jobs(folder: Folder) -> None:
    """Record each job that has left its exit status. One that was killed stays pending."""
    finished = folder.finished()
    for file in folder.path.glob(f"work/[0-9]*/{_STATUS}"):
        run = int(file.parent.name)
        if run not in finished:
            folder.record(run, outcome(file.parent, int(file.read_text())))


def forget_job(task: Task) -> None:
    """Let a run be done again, though its job may have ended well with a useless output."""
    (task.work / _STATUS).unlink(missing_ok=True)


def _quote(path: Path) -> str:
    return shlex.quote(str(path))


def _write_script(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
    path.chmod(path.stat().st_mode | 0o100)
