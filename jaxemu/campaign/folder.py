"""A campaign on disk.

    design.npz          `names` and `theta`, and `received` if a command's formats round `theta`
    simulator.json      the simulator's fingerprint; a folder without one takes the next simulator
    lock                held by the driver while it lives
    runs/000012.npz     what run 12 returned: `output`, or one `output.NAME` for each named array
    failed/000012.txt   why run 12 failed, beside its output if that was infinite or empty
    work/000012/        the log and the output file of a command
    job.sh              for a job array, the script that does one run

Runs are numbered from 0, as the rows of the design. The driver is the process that starts the runs
and saves their results.
"""

import errno
import json
import os
import platform
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemu.core.atomic import atomic_write, save_or_rescue
from jaxemu.tables.binary import naming_failures
from jaxemu.tables.grids import is_grid

Output = np.ndarray | dict[str, np.ndarray]
Outcome = Output | str  # a run's arrays, or the text of its error

SAME_VALUE = 1e-12  # the relative difference that a trip through a text file may leave

_KEY = "output"
# The system's lock belongs to the whole process, so it cannot keep two threads apart.
_THREAD_LOCKS: dict[Path, threading.Lock] = {}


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
        """Add the new rows to the design, and update the values that the simulator receives.

        The `settled` runs keep their recorded values. Returns the other runs whose values changed.
        """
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

    def record(self, run: int, outcome: Outcome) -> None:
        """Keep what a run returned, or the text of its error."""
        if isinstance(outcome, str):
            with atomic_write(self._file("failed", run, ".txt")) as file:
                file.write(outcome.encode("utf-8", "backslashreplace"))
            return
        if isinstance(outcome, dict):
            arrays = {f"{_KEY}.{name}": array for name, array in outcome.items()}
        else:
            arrays = {_KEY: outcome}
        if flaw := first_flaw(outcome):
            _save(arrays, self._file("failed", run, ".npz"))
            self.record(run, flaw)
        else:
            save_or_rescue(partial(_save, arrays), self.result_file(run))
            for suffix in (".txt", ".npz"):
                self._file("failed", run, suffix).unlink(missing_ok=True)

    def _file(self, part: str, run: int, suffix: str) -> Path:
        return self.path / part / f"{run:06d}{suffix}"


def first_flaw(output: Output) -> str | None:
    """Why a run has failed, or None. Values may be missing, but not all, and none is infinite."""
    arrays = output if isinstance(output, dict) else {_KEY: output}
    for name, array in arrays.items():
        if (infinite := np.isinf(array)).any():
            place = tuple(np.argwhere(infinite)[0].tolist())
            return f"{name}{list(place) or ''} is {array[place]}"
    results = [name for name, array in arrays.items() if not is_grid(name, array)]
    if results and all(np.isnan(arrays[name]).all() for name in results):
        return f"every value of {', '.join(results)} is missing"
    return None


def _save(arrays: Mapping[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        np.savez(file, **arrays)


@contextmanager
def sole_driver(folder: Path) -> Iterator[None]:
    """Lock the folder, or refuse it if it has a driver. Jobs and readers need no lock.

    The system frees the lock however its holder ends.
    """
    if folder.is_file():
        raise ValueError(f"{folder} is a file; a campaign needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # an archived campaign can still be read
        yield
        return
    among_threads = _THREAD_LOCKS.setdefault(folder.resolve(), threading.Lock())
    if not among_threads.acquire(blocking=False):
        raise _in_use(folder, "this process")
    try:
        with open(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)  # unlike flock, not passed on by fork
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise _in_use(folder, file.read().strip() or "another process") from None
                warnings.warn(
                    f"{folder} cannot be locked ({error.strerror}), so a second driver there "
                    "would go unnoticed and repeat runs.",
                    stacklevel=1,
                )
            file.truncate()
            print(f"process {os.getpid()} on {platform.node()}", file=file, flush=True)
            yield
    finally:
        among_threads.release()


def _in_use(folder: Path, holder: str) -> ValueError:
    return ValueError(
        f"The campaign in {folder} is already running, in {holder}. Wait for it, stop it, or "
        "choose another folder. To spread one campaign over nodes, use Dask or a job array."
    )
