"""A simulator that is a program, started from a template."""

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

from jaxemu.campaign.attempts import LOG, STATUS, STDOUT, claim_place, last_words, outcome
from jaxemu.campaign.fingerprint import Fingerprint, digest, file_digest
from jaxemu.campaign.folder import SAME_VALUE, Output, Task
from jaxemu.campaign.processes import ProcessGroup, describe_timeout
from jaxemu.core.atomic import atomic_write

if TYPE_CHECKING:
    from jaxemu.core.space import Space

PARAMS = "params.json"

_BUILT_IN = ("run", "output", "params", "work")
_SHELL_SYNTAX = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_MARK = "\0"
_SEPARATORS = " \t\n'\"=,:;()[]"
# A shell or an interpreter from these may be upgraded, or differ between nodes.
_SYSTEM = (Path("/bin"), Path("/usr/bin"), Path(sys.executable).parent)


class _Field(NamedTuple):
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
        self.directory, self._fixed = Path.cwd(), dict(fixed or {})
        self._fields: list[_Field] = []
        known = "|".join(map(re.escape, [*names, *self._fixed, *_BUILT_IN]))
        pattern = re.compile(r"\{\{|\}\}|\{(" + known + r")(?::([^{}]*))?\}|\{[^{}]*\}")
        try:
            self._arguments = shlex.split(pattern.sub(self._mark, template))
        except ValueError as error:
            raise ValueError(f"Cannot use the command {template!r}: {error}.") from None
        used = {field.name for field in self._fields}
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
        self.arguments(Task(0, dict.fromkeys(names, 0.0), Path()), Path())
        for name, value in self._fixed.items():
            if not isinstance(value, str) and not _same(self._read_back(name, value), value):
                raise ValueError(
                    f"The command rounds {name}, which is fixed at {value}, to "
                    f"{self._read_back(name, value)}. Write {{{name}}}, or give it more digits."
                )

    def _mark(self, match: re.Match[str]) -> str:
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
        """The one value that the program gets. A field inside a word counts only if alone."""
        used = {field.name for field in self._fields}
        own = [field for field in self._fields if field.name == name]
        exact = [_Field(name, "")]
        fields = [field for field in own if not field.in_word or not field.style]
        fields += exact if "params" in used else []
        if not fields:  # with {run}, the program may look the value up by itself
            fields = own + (exact if "run" in used or not own else [])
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

    def execute(self, task: Task, timeout: float | None) -> Output | str:
        self.write_params(task)
        place = claim_place(task.work)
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
            return f"{last_words(task.work)}\n{describe_timeout(timeout)}".strip()
        except BaseException:
            group.terminate()
            raise
        if status == 0:
            group.release()
            # As a job does, so that a resume finds the output if the driver has gone.
            with suppress(OSError), atomic_write(place / STATUS) as file:
                file.write(b"0\n")
        else:
            group.kill()
        return outcome(task.work, place, status)


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=SAME_VALUE)
