"""One run of a simulator, wherever it takes place."""

import pickle
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxemu.campaign.command import Command
from jaxemu.campaign.folder import Output, Task

Function = Callable[[dict[str, float]], Any]
Simulator = Function | Command
Keep = Callable[[Task, Output | str], None]


def attempt(simulator: Simulator, task: Task, timeout: float | None) -> Output | str:
    """Return the run's arrays, or the text of its error.

    Only a command heeds `timeout` here. A function is stopped from outside, with its process.
    """
    try:
        if isinstance(simulator, Command):
            return simulator.execute(task, timeout)
        returned = simulator(dict(task.params))
        if isinstance(returned, Mapping) and returned:
            return {str(name): _numbers(value) for name, value in returned.items()}
        return _numbers(returned)
    except (Exception, SystemExit) as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        trace = traceback.format_exc()
        return trace if trace.endswith(f"{summary}\n") else trace + summary


def pack(simulator: Simulator) -> bytes:
    """The simulator as another process can receive it, even if it is a lambda."""
    import cloudpickle

    try:
        return cloudpickle.dumps(simulator)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ValueError(
            f"The simulator cannot be sent to another process ({error}). "
            "Pass workers=0 to run it in this one."
        ) from error


def _numbers(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or array.size == 0:
        raise ValueError(
            "A simulator must return real numbers, as an array or a dict of arrays, "
            f"not {value!r:.80}."
        )
    mask = _mask(value)
    return np.ma.array(array, mask=mask) if mask.any() else array


def _mask(value: Any) -> np.ndarray:
    """The mask that `np.asarray` drops, also of masked arrays inside lists."""
    if isinstance(value, list | tuple) and not all(isinstance(item, float | int) for item in value):
        return np.array([_mask(item) for item in value])
    return np.broadcast_to(np.ma.getmask(value), np.shape(value))
