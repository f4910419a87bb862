"""One run of a simulator, wherever it takes place."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxemu.campaign.folder import Output

Simulator = Callable[[dict[str, float]], Any]


@dataclass(frozen=True)
class Task:
    """A row of the design, with the folder in which a command may leave its files."""

    run: int
    params: dict[str, float]
    work: Path


def attempt(simulator: Simulator, task: Task) -> Output | str:
    """Return the run's arrays, or the text of its error."""
    try:
        return as_output(simulator(dict(task.params)))
    except (Exception, SystemExit):
        return traceback.format_exc()


def as_output(returned: Any) -> Output:
    if isinstance(returned, Mapping) and returned:
        return {str(name): _numbers(value) for name, value in returned.items()}
    return _numbers(returned)


def _numbers(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or array.size == 0:
        raise ValueError(
            "A simulator must return real numbers, as an array or a dict of arrays, "
            f"not {value!r:.80}."
        )
    return array
