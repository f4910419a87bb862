"""A simulator that is a program, started from a template, and the files that it leaves.

A program may survive its driver, on another node for instance, and a job may be submitted twice.
So no two attempts at a run write to the same place. The first has the run's folder in `work/`, and
later ones have `attempt-2`, `attempt-3` and so on inside it. The script in `jobs.py` does the same.
"""

import itertools
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.campaign.fingerprint import Fingerprint, digest, file_digest
from jaxemu.campaign.folder import SAME_VALUE, Outcome, Task
from jaxemu.campaign.processes import ProcessGroup, describe_exit, describe_timeout
from jaxemu.core.atomic import atomic_write
from jaxemu.tables.read import read_output

if TYPE_CHECKING:
    from jaxemu.core.space import Space

PARAMS = "params.json"
LOG = "log.txt"
STDOUT = "stdout.txt"
STATUS = "status"
OUTDATED = "outdated"  # marks an attempt by a simulator that has since been replaced
LATER = "attempt-"

_TAIL_BYTES = 2000
_BUILT_IN = ("run", "output", "params", "work")
_SHELL_SYNTAX = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_MARK = "\0"
_SEPARATORS = " \t\n'\"=,:;()[]"
# A shell or an interpreter from these may be upgraded, or differ between nodes.
_SYSTEM = (Path("/bin"), Path("/usr/bin"), Path(sys.executable).parent)


class _Field(NamedTuple):
    """One `{name:style}` in a template."""

    name: str
    style: str
    in_word: bool = False  # as in run_{a:.2f}.txt, where it may be only a label

    def read_back(self, value: float) -> float:
        """The number that a program reads from this field."""
        precision, kind = re.findall(r"(\.\d+|)([eEfFgGn%]?)$", self.style)[0]
        text = format(value, precision + kind.replace("n", "g"))
        return float(text[:-1]) / 100 if kind == "%" else float(text)


class Command:
    """A command line with `{name}` for each parameter; `jaxemu.campaign.run` lists the others.

    The template is split into arguments before any value goes in, and no shell sees it, so
    that names and paths stay text. `fixed` values are passed like parameters.
    """

    def __init__(
        self, template: str, names: Sequence[str], fixed: Mapping[str, float | str] | None = None
    ) -> None:
        self.directory = Path.cwd()
        self._fixed = dict(fixed or {})
        self._fields: list[_Field] = []
        known = "|".join(map(re.escape, [*names, *self._fixed, *_BUILT_IN]))
        pattern = re.compile(r"\{\{|\}\}|\{(" + known + r")(?::([^{}]*))?\}|\{[^{}]*\}")
        try:
            self._arguments = shlex.split(pattern.sub(self._mark, template))
        except ValueError as error:
            raise ValueError(f"Cannot use the command {template!r}: {error}.") from None
        used = self._used = {field.name for field in self._fields}
        self._prints = "output" not in used - {*names, *self._fixed}
        if not self._arguments:
            raise ValueError("The command is empty.")
        if syntax := _SHELL_SYNTAX.intersection(self._arguments):
            raise ValueError(
                f"No shell runs the command, so {syntax.pop()} would be a plain argument. "
                "Put the pipeline in a script, or in sh -c '...'."
            )
        if (unused := set(names) - used) and not used & {"params", "run"}:
            raise ValueError(
                f"The command never receives {', '.join(sorted(unused))}. "
                "Add each as {name}, or pass {params}, a JSON file with all of them."
            )
        self.arguments(Task(0, dict.fromkeys(names, 0.0), Path()), Path())  # checks the formats
        for name, value in self._fixed.items():
            if not isinstance(value, str) and not _same(self._read_back(name, value), value):
                raise ValueError(
                    f"The command rounds {name}, which is fixed at {value}, to "
                    f"{self._read_back(name, value)}. Write {{{name}}}, or give it more digits."
                )

    def _mark(self, match: re.Match[str]) -> str:
        """Note a field, and leave a mark in its place that survives the split into arguments."""
        if match[0] in ("{{", "}}"):
            return match[0][0]
        if match[1] is None:
            raise ValueError(f"{match[0]} is no parameter; a plain brace is written twice")
        padded = f" {match.string} "
        neighbours = padded[match.start()] + padded[match.end() + 1]
        self._fields.append(_Field(match[1], match[2] or "", bool(neighbours.strip(_SEPARATORS))))
        return _MARK

    def require_program(self) -> None:
        program = self._arguments[0]
        if _MARK not in program and shutil.which(program) is None:
            raise ValueError(f"The command's program {program!r} is missing or not executable.")

    def fingerprint(self) -> Fingerprint:
        """The template, the fixed values, and the program, scripts and inputs that it names."""
        fields = [(field.name, field.style) for field in self._fields]
        fixed = {k: v if isinstance(v, str) else float(v) for k, v in sorted(self._fixed.items())}
        parts = {"the command": digest(self._arguments, fields), "the fixed values": digest(fixed)}
        words = {word for text in self._arguments for word in [text, *re.split(r"[\s=;|]", text)]}
        files = {word: self.directory / word for word in sorted(words)}
        if program := shutil.which(self._arguments[0]):
            files[self._arguments[0]] = Path(program)
        for word, file in files.items():
            with suppress(OSError):  # most words are no file, and some are too long to be one
                if file.is_file() and not any(map(file.is_relative_to, _SYSTEM)):
                    parts[f"the file {word}"] = file_digest(file)
        return parts

    def received(self, space: "Space", rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The design as the program reads it, after formats such as `{a:.2f}` have rounded it."""
        rounded = rows.copy()
        for column, name in enumerate(space.names):
            if any(field.style for field in self._fields if field.name == name):
                rounded[:, column] = [self._read_back(name, x) for x in rows[:, column].tolist()]
        try:
            return np.asarray(space.stack(rounded), dtype=float)
        except ValueError as error:
            raise ValueError(
                f"The command's formats round the design out of its ranges. {error} "
                "Give them more digits, or leave them out."
            ) from None

    def _read_back(self, name: str, value: float) -> float:
        """The value that the program receives after rounding, which must be the same in each field.

        A rounded field inside a word is taken for a label, unless the program has no other.
        """
        own = [field for field in self._fields if field.name == name]
        exact = [_Field(name, "")]
        fields = [field for field in own if not field.in_word or not field.style]
        fields += exact if "params" in self._used else []
        if not fields:  # with {run}, the program may look the value up by itself
            fields = own + (exact if "run" in self._used or not own else [])
        first, *others = (field.read_back(value) for field in fields)
        for other in others:
            if not _same(other, first):
                raise ValueError(
                    f"The command rounds {name} in one place, so the program may use {first} or "
                    f"{other}. Write {{{name}}} everywhere, and label a run by {{run}}."
                )
        return first

    def arguments(self, task: Task, place: Path) -> list[str]:
        """The command line of an attempt that writes its output in `place`."""
        paths = {"output": place / "output", "params": task.work / PARAMS, "work": task.work}
        values = {"run": task.run, **{k: str(path) for k, path in paths.items()}}
        values |= self._fixed | task.params
        filled = iter([format(values[field.name], field.style) for field in self._fields])
        return [re.sub(_MARK, lambda _: next(filled), argument) for argument in self._arguments]

    def write_params(self, task: Task) -> None:
        task.work.mkdir(parents=True, exist_ok=True)
        with atomic_write(task.work / PARAMS) as file:  # a running job may be reading it
            file.write(json.dumps(self._fixed | task.params, indent=2).encode())

    def printed_file(self, task: Task, place: Path) -> Path:
        return place / "output.txt" if self._prints else task.work / STDOUT

    def execute(self, task: Task, timeout: float | None) -> Outcome:
        """Make one attempt at the run, and wait for it."""
        self.write_params(task)
        place = _claim_place(task.work)
        printed = self.printed_file(task, place)
        with printed.open("wb") as stdout, (task.work / LOG).open("wb") as stderr:
            group = ProcessGroup(
                self.arguments(task, place),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        try:
            status = group.program.wait(timeout)
        except subprocess.TimeoutExpired:
            group.terminate()
            return f"{_log_tail(task.work)}\n{describe_timeout(timeout)}".strip()
        except BaseException:
            group.terminate()
            raise
        if status == 0:
            group.release()
            # With the status on disk, a resume finds the output even if the driver has died.
            with suppress(OSError), atomic_write(place / STATUS) as file:
                file.write(b"0\n")
        else:
            group.kill()
        return _outcome(task.work, place, status)


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=SAME_VALUE)


def _claim_place(work: Path) -> Path:
    """A folder for a new attempt's output and exit status, which no other has had."""
    with suppress(FileExistsError):
        (work / LOG).touch(exist_ok=False)
        return work
    for number in itertools.count(2):
        with suppress(FileExistsError):
            (work / f"{LATER}{number}").mkdir()
            break
    return work / f"{LATER}{number}"


def _places(work: Path) -> list[Path]:
    """The folders of the attempts so far, the newest first."""
    numbers = (place.name.removeprefix(LATER) for place in work.glob(f"{LATER}*/"))
    later = sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)
    return [*(work / f"{LATER}{number}" for number in later), work]


def outdate_attempts(work: Path) -> None:
    """Mark the attempts so far, even one that is still running, so that none is ever used."""
    if (work / LOG).exists():
        for place in _places(work):
            (place / OUTDATED).touch()


def forget_attempts(work: Path) -> None:
    """Remove the exit statuses, so that the outputs are not taken in again."""
    for place in _places(work):
        (place / STATUS).unlink(missing_ok=True)


def ended_outcome(work: Path) -> Outcome | None:
    """The outcome of a successful attempt, or else of the newest. None if that has not ended."""
    statuses = {place: _status(place) for place in _places(work)}
    newest = next(iter(statuses))
    place = next((place for place, status in statuses.items() if status == 0), newest)
    status = statuses[place]
    return None if status is None else _outcome(work, place, status)


def _outcome(work: Path, place: Path, status: int) -> Outcome:
    """What an attempt that has ended left in its place, or the text of its error."""
    if status != 0:
        said = _log_tail(work)
        last = said.rpartition("\n")[2]
        return f"{said}\nThe command {describe_exit(status)}{': ' if last else '.'}{last}".strip()
    files = [file for file in place.glob("output*") if file.is_file()]
    if len(files) != 1:
        return f"The command must write one file at {{output}}; it wrote {len(files)} in {place}."
    try:
        return read_output(files[0])
    except ValueError as error:
        return str(error)


def _log_tail(work: Path) -> str:
    """The end of the program's error messages, or else of what it printed."""
    for log in (work / LOG, work / STDOUT):
        with suppress(FileNotFoundError), log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            if text := file.read().decode(errors="replace").strip():
                return text
    return ""


def _status(place: Path) -> int | None:
    try:
        return None if (place / OUTDATED).exists() else int((place / STATUS).read_text())
    except (FileNotFoundError, NotADirectoryError):
        return None
