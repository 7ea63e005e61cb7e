"""A process of its own for one object, so that its memory, threads and crashes are its own too."""

import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import torch

Subject = TypeVar("Subject")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# Workers fork from a server that has done the slow imports but has started no thread pool.
_CONTEXT = multiprocessing.get_context("forkserver")


class WorkerError(Exception):
    """A call in a worker raised, or the worker died."""


def preload(modules: Iterable[str]) -> None:
    """Name the modules that every worker starts with. Call this before making the first."""
    _CONTEXT.set_forkserver_preload(sorted(set(modules)))


class Worker(Generic[Subject]):
    def __init__(self, subject: Subject, threads: int) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, subject, threads))
        self._process.start()
        theirs.close()

    def call(
        self,
        method: Callable[Concatenate[Subject, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Call a method of the worker's copy of the subject, and wait for its result."""
        try:
            self._pipe.send((method, args, kwargs))
            result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise WorkerError(f"the process ended with status {self._process.exitcode}") from None
        if isinstance(result, WorkerError):
            raise result
        return cast("Result", result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(timeout=10)
        self._process.kill()


def _serve(pipe: Connection, subject: Any, threads: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads)
    while True:
        try:
            method, args, kwargs = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            with torch.no_grad():
                pipe.send(method(subject, *args, **kwargs))
        except Exception as error:  # noqa: BLE001 - any failure of a peer belongs in the report
            cause = " ".join(str(error).split())[:300]
            pipe.send(WorkerError(f"{type(error).__name__}: {cause}"))
