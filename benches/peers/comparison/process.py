"""A peer in a process of its own, which is stopped between its turns.

Most peers' idle threads spin for a while, and would slow whoever is timed next.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Concatenate, ParamSpec, TypeVar, cast

from . import PeerDied
from .worker import Worker

P = ParamSpec("P")
R = TypeVar("R")


class PeerProcess:
    def __init__(self, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = name
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, threads))
        self._process.start()
        theirs.close()

    def call(
        self, method: Callable[Concatenate[Worker, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Wakes the process for one call to its `Worker`."""
        try:
            self._signal(signal.SIGCONT)
            self._pipe.send((method, args, kwargs))
            result = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise PeerDied(f"{self._name} failed; --peer can leave it out") from error
        self._signal(signal.SIGSTOP)
        return cast(R, result)

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _signal(self, number: signal.Signals) -> None:
        os.kill(cast(int, self._process.pid), number)


def _serve(pipe: Connection, name: str, threads: int) -> None:
    # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = Worker(name, threads)
    while True:
        method, args, kwargs = pipe.recv()
        pipe.send(method(worker, *args, **kwargs))
