"""The program in a local worker process: pickled tasks come in, pickled outcomes go out."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import BinaryIO

from jaxemu.campaign.folder import Task
from jaxemu.campaign.task import attempt

INTERRUPTED = 128 + signal.SIGINT  # the exit status of a worker that was told to stop
STARTED = None  # the reply that precedes each outcome, once the slow imports are done


def main() -> None:
    try:
        _serve()
    except (KeyboardInterrupt, BrokenPipeError, EOFError):
        os._exit(INTERRUPTED)


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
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
            _reply(replies, STARTED)
            _reply(replies, traceback.format_exc())
        else:
            _reply(replies, STARTED)
            _reply(replies, attempt(simulator, task, timeout))


def _reply(replies: BinaryIO, message: object) -> None:
    sys.stdout.flush()
    pickle.dump(message, replies)
    replies.flush()


def _listen(requests: BinaryIO, tasks: "queue.SimpleQueue[Task]") -> None:
    """Pass tasks on until the driver goes, then stop the run so that a resume has no rival."""
    try:
        while True:
            tasks.put(pickle.load(requests))
    except EOFError:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
