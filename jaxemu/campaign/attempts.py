"""The attempts at one run of a command.

A program may survive its driver, on another node for instance, and a job may be submitted twice.
So no two attempts write to the same place. The first has the run's folder in `work/`, and the
later ones `attempt-2`, `attempt-3` and so on inside it. The script in `jobs.py` does the same.
"""

import itertools
from contextlib import suppress
from pathlib import Path

from jaxemu.campaign.folder import Output
from jaxemu.campaign.processes import describe_exit
from jaxemu.tables.read import read_output

LOG = "log.txt"
STDOUT = "stdout.txt"
STATUS = "status"
OUTDATED = "outdated"  # marks an attempt by a simulator that has since been replaced
LATER = "attempt-"

_TAIL_BYTES = 2000


def claim_place(work: Path) -> Path:
    """A folder for a new attempt's output and exit status, which no other has had."""
    with suppress(FileExistsError):
        (work / LOG).touch(exist_ok=False)
        return work
    for number in itertools.count(2):
        with suppress(FileExistsError):
            (work / f"{LATER}{number}").mkdir()
            break
    return work / f"{LATER}{number}"


def places(work: Path) -> list[Path]:
    """The folders of the attempts so far, the newest first."""
    numbers = (place.name.removeprefix(LATER) for place in work.glob(f"{LATER}*/"))
    later = sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)
    return [*(work / f"{LATER}{number}" for number in later), work]


def outdate_attempts(work: Path) -> None:
    """See that nothing is taken from the attempts so far, even from one that is still going."""
    if (work / LOG).exists():
        for place in places(work):
            (place / OUTDATED).touch()


def forget_attempts(work: Path) -> None:
    """Remove the exit statuses, so that the outputs are not taken in again."""
    for place in places(work):
        (place / STATUS).unlink(missing_ok=True)


def ended_outcome(work: Path) -> Output | str | None:
    """The outcome of an attempt that ended well, or else of the newest if that has ended."""
    statuses = {place: _status(place) for place in places(work)}
    newest = next(iter(statuses))
    place = next((place for place, status in statuses.items() if status == 0), newest)
    status = statuses[place]
    return None if status is None else outcome(work, place, status)


def outcome(work: Path, place: Path, status: int) -> Output | str:
    """What an attempt that has ended left in its place, or the text of its error."""
    if status != 0:
        said = last_words(work)
        last = said.rpartition("\n")[2]
        return f"{said}\nThe command {describe_exit(status)}{': ' if last else '.'}{last}".strip()
    files = [file for file in place.glob("output*") if file.is_file()]
    if len(files) != 1:
        return f"The command must write one file at {{output}}; it wrote {len(files)} in {place}."
    try:
        return read_output(files[0])
    except ValueError as error:
        return str(error)


def last_words(work: Path) -> str:
    return _tail(work / LOG) or _tail(work / STDOUT)


def _status(place: Path) -> int | None:
    try:
        return None if (place / OUTDATED).exists() else int((place / STATUS).read_text())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _tail(log: Path) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
