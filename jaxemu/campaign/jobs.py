"""Job arrays: plain shell scripts that need neither a driver nor Python on the compute nodes."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from jaxemu.campaign.command import (
    LATER,
    LOG,
    OUTDATED,
    STATUS,
    Command,
    ended_outcome,
    outdate_attempts,
)
from jaxemu.campaign.folder import Folder, Task
from jaxemu.core.atomic import atomic_write

_JOB = """#!/bin/sh
# Does one run. Its number is the argument, or else the index of a SLURM or PBS job array.
run=${{1:-${{SLURM_ARRAY_TASK_ID:-${{PBS_ARRAY_INDEX:?give the number of the run}}}}}}
exec sh {work}/"$(printf %06d "$run")"/run.sh
"""

_RUN = """#!/bin/sh
work={work}
[ -e {result} ] && exit 0
for place in "$work" "$work"/{later}*; do
    [ ! -e "$place/{outdated}" ] && [ "$(cat "$place/{status}" 2>/dev/null)" = 0 ] && exit 0
done
# An earlier attempt may still be writing, so each has a place of its own.
place=$work
if ! (set -C; : >"$work/{log}") 2>/dev/null; then
    number=2
    until place=$work/{later}$number; mkdir "$place" 2>/dev/null; do
        [ -e "$place" ] || {{ echo "Cannot make $place." >&2; exit 1; }}
        number=$((number + 1))
    done
fi
cd {directory} && {command} >{printed} 2>"$work/{log}"
status=$?
echo $status >"$place/{status}.partial" && mv "$place/{status}.partial" "$place/{status}"
exit $status
"""

_SCRIPT = "run.sh"
_PLACE = Path("\0")  # stands for the shell's variable: no real argument holds this character


def write_scripts(command: Command, tasks: Sequence[Task], folder: Folder) -> Path:
    """Write a script for each run, and return the one that chooses among them."""
    for task in tasks:
        command.write_params(task)
        script = _RUN.format(
            work=_quote(task.work),
            result=_quote(folder.result_file(task.run)),
            directory=_quote(command.directory),
            command=" ".join(map(_quote, command.arguments(task, _PLACE))),
            printed=_quote(command.printed_file(task, _PLACE)),
            status=STATUS,
            log=LOG,
            later=LATER,
            outdated=OUTDATED,
        )
        _write_script(task.work / _SCRIPT, script)
    job = folder.path / "job.sh"
    _write_script(job, _JOB.format(work=_quote(folder.work(0).parent)))
    return job


def take_in_ended_jobs(folder: Folder) -> None:
    """Record each job that has left its exit status. One that was killed stays pending."""
    failures = folder.failures()
    for run in set(folder.numbered("work")) - folder.finished():
        ended = ended_outcome(folder.work(run))
        if ended is not None and not (isinstance(ended, str) and ended == failures.get(run)):
            folder.record(run, ended)


def outdate(folder: Folder, run: int) -> None:
    """Disown an earlier simulator's run: a queued job fails, and a running one is ignored."""
    (folder.work(run) / _SCRIPT).unlink(missing_ok=True)
    outdate_attempts(folder.work(run))


def _quote(text: Path | str) -> str:
    return '"$place"'.join(map(shlex.quote, str(text).split(str(_PLACE))))


def _write_script(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
    path.chmod(path.stat().st_mode | 0o100)
