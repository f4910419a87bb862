"""A campaign on disk.

    design.npz          `names` and `theta`, and `received` if a command's formats round `theta`
    simulator.json      the simulator's fingerprint; a folder without one takes the next simulator
    lock                held by the driver while it lives
    runs/000012.npz     what run 12 returned: `output`, or one `output.NAME` for each named array
    failed/000012.txt   why run 12 failed, beside its output if that was not finite
    work/000012/        the log and the output file of a command
    job.sh              for a job array, the script that does one run

Runs are numbered from 0, as the rows of the design.
"""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.core.atomic import atomic_write, save_or_rescue
from jaxemu.tables.binary import naming_failures

Output = np.ndarray | dict[str, np.ndarray]

SAME_VALUE = 1e-12  # the relative difference that a trip through a text file may leave

_KEY = "output"


class Design(NamedTuple):
    """The rows as they were asked for, and as the simulator receives them."""

    names: tuple[str, ...]
    theta: Float[np.ndarray, "n d"]
    received: Float[np.ndarray, "n d"]


class Task(NamedTuple):
    """A row of the design, with the folder in which a command may leave its files."""

    run: int
    params: dict[str, float]
    work: Path


class Folder:
    """The files of one campaign. Every write is atomic, so a reader never sees half a run."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = Path(directory).absolute()
        self.design_file = self.path / "design.npz"
        self._simulator_file = self.path / "simulator.json"

    def design(self) -> Design:
        if not self.design_file.is_file():
            raise ValueError(f"{self.path} is not a campaign: it has no {self.design_file.name}.")
        with naming_failures(self.design_file), np.load(self.design_file) as stored:
            theta = stored["theta"]
            return Design(tuple(stored["names"].tolist()), theta, stored.get("received", theta))

    def require_same_design(self, names: Sequence[str], theta: Float[np.ndarray, "n d"]) -> None:
        """Refuse a design that differs from the recorded one in the rows that both have."""
        known = self._known_design(names)
        shared = min(len(known.theta), len(theta))
        rows = np.stack([known.theta[:shared], known.received[:shared]])
        same = np.isclose(rows, theta[:shared], rtol=SAME_VALUE, atol=0).all(axis=2).any(axis=0)
        if not same.all():
            raise ValueError(
                f"Run {same.argmin()} of the campaign in {self.path} has other parameters than "
                "that row of this design. Append new rows to the old design, or choose another "
                "folder."
            )

    def record_design(
        self,
        names: Sequence[str],
        theta: Float[np.ndarray, "n d"],
        received: Float[np.ndarray, "n d"],
        settled: set[int],
    ) -> list[int]:
        """Add the new rows. Return the old ones, `settled` apart, that now get other values."""
        known = self._known_design(names)
        count = len(known.theta)
        shared = min(count, len(theta))
        same = np.isclose(known.received[:shared], received[:shared], rtol=SAME_VALUE, atol=0)
        altered = sorted(set(np.flatnonzero(~same.all(axis=1)).tolist()) - settled)
        if altered or len(theta) > count or tuple(names) != self.design().names:
            arrays = {"names": np.array(names), "theta": np.vstack([known.theta, theta[count:]])}
            given = np.vstack([known.received, received[count:]])
            given[altered] = received[altered]
            if not np.array_equal(given, arrays["theta"]):
                arrays["received"] = given
            _save(arrays, self.design_file)
        return altered

    def _known_design(self, names: Sequence[str]) -> Design:
        """The recorded design in the order of `names`. A new folder's has no rows."""
        if not self.design_file.exists():
            return Design(tuple(names), *np.empty((2, 0, len(names))))
        known = self.design()
        if set(names) != set(known.names):
            raise ValueError(
                f"The campaign in {self.path} varies {', '.join(known.names)}, not "
                f"{', '.join(names)}. Choose another folder."
            )
        order = [known.names.index(name) for name in names]
        return Design(tuple(names), known.theta[:, order], known.received[:, order])

    def simulator(self) -> dict[str, str | None]:
        """The recorded fingerprint, with None for a part that may change."""
        if not self._simulator_file.exists():
            return {}
        with naming_failures(self._simulator_file):
            return json.loads(self._simulator_file.read_bytes())

    def record_simulator(self, fingerprint: Mapping[str, str | None]) -> None:
        if fingerprint != self.simulator() and os.access(self.path, os.W_OK):
            with atomic_write(self._simulator_file) as file:
                file.write(json.dumps(fingerprint, indent=2).encode())

    def finished(self) -> set[int]:
        return set(self.numbered("runs", ".npz"))

    def output(self, run: int) -> Output:
        file = self.result_file(run)
        with naming_failures(file), np.load(file) as stored:
            if _KEY in stored:
                return stored[_KEY]
            return {key.removeprefix(f"{_KEY}."): stored[key] for key in stored}

    def failures(self) -> dict[int, str]:
        runs = sorted(set(self.numbered("failed", ".txt")) - self.finished())
        return {run: self._file("failed", run, ".txt").read_text("utf-8") for run in runs}

    def numbered(self, part: str, suffix: str = "") -> list[int]:
        """The runs that have an entry in one of the subfolders. Stray files do not count."""
        stems = (file.name.removesuffix(suffix) for file in self.path.glob(f"{part}/*{suffix}"))
        return [int(stem) for stem in stems if stem.isdecimal()]

    def result_file(self, run: int) -> Path:
        return self._file("runs", run, ".npz")

    def work(self, run: int) -> Path:
        return self._file("work", run, "")

    def record(self, run: int, outcome: Output | str) -> None:
        """Keep what a run returned, or the text of its error."""
        if isinstance(outcome, str):
            with atomic_write(self._file("failed", run, ".txt")) as file:
                file.write(outcome.encode("utf-8", "backslashreplace"))
            return
        if isinstance(outcome, dict):
            arrays = {f"{_KEY}.{name}": array for name, array in outcome.items()}
        else:
            arrays = {_KEY: outcome}
        flaw = first_flaw(outcome)
        if flaw:
            _save(arrays, self._file("failed", run, ".npz"))
            self.record(run, flaw)
        else:
            save_or_rescue(partial(_save, arrays), self.result_file(run))
            for suffix in (".txt", ".npz"):
                self._file("failed", run, suffix).unlink(missing_ok=True)

    def _file(self, part: str, run: int, suffix: str) -> Path:
        return self.path / part / f"{run:06d}{suffix}"


def first_flaw(output: Output) -> str | None:
    """Where an output is first masked or not finite."""
    for name, array in (output if isinstance(output, dict) else {_KEY: output}).items():
        masked = np.ma.getmaskarray(array)
        values = np.asarray(array)
        flawed = masked | ~np.isfinite(values)
        if flawed.any():
            place = tuple(np.argwhere(flawed)[0].tolist())
            return f"{name}{list(place) or ''} is {'masked' if masked[place] else values[place]}"
    return None


def _save(arrays: Mapping[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        np.savez(file, **arrays)
