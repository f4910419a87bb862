"""One run of a simulator, and the program that does such runs in a local worker process.

A worker reads pickled tasks from its standard input, and writes pickled outcomes to its output.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from jaxemu.campaign.command import Command
from jaxemu.campaign.folder import Outcome, Task

Simulator = Callable[[dict[str, float]], Any] | Command
Keep = Callable[[Task, Outcome], None]  # saves a run's outcome

INTERRUPTED = 128 + signal.SIGINT  # the exit status of a worker that was told to stop
_STARTED = None  # the reply that starts a run's clock, once the slow imports are done


def attempt(simulator: Simulator, task: Task, timeout: float | None) -> Outcome:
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
    """What a simulator returned as an array of real numbers, with NaN where it is masked."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or array.size == 0:
        raise ValueError(
            "A simulator must return real numbers, as an array or a dict of arrays, "
            f"not {value!r:.80}."
        )
    mask = _mask(value)
    return np.where(mask, np.nan, array) if mask.any() else array


def _mask(value: Any) -> np.ndarray:
    """The mask that `np.asarray` drops, also of masked arrays inside lists."""
    if isinstance(value, list | tuple) and not all(isinstance(item, float | int) for item in value):
        return np.array([_mask(item) for item in value])
    return np.broadcast_to(np.ma.getmask(value), np.shape(value))


def main() -> None:
    try:
        _serve()
    except (KeyboardInterrupt, BrokenPipeError, EOFError):
        os._exit(INTERRUPTED)


def _serve() -> None:
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    # The simulator may read and print as it likes without touching the two pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    packed, timeout = pickle.load(requests)
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, tasks), daemon=True).start()
    simulator = None
    while True:
        task = tasks.get()
        try:
            if simulator is None:
                simulator = pickle.loads(packed)
        except Exception:
            _reply(replies, _STARTED)
            _reply(replies, traceback.format_exc())
        else:
            _reply(replies, _STARTED)
            _reply(replies, attempt(simulator, task, timeout))


def _reply(replies: BinaryIO, message: object) -> None:
    sys.stdout.flush()
    pickle.dump(message, replies)
    replies.flush()


def _listen(requests: BinaryIO, tasks: "queue.SimpleQueue[Task]") -> None:
    """Queue each task. When the driver has gone, stop the run, as a resume will repeat it."""
    try:
        while True:
            tasks.put(pickle.load(requests))
    except EOFError:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
