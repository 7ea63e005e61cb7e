"""Runs jobs in forked processes, so that a crash or a hang costs one sample."""

from __future__ import annotations

import gc
import mmap
import multiprocessing
import signal
import struct
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait

from conformance.cases import Job
from conformance.checking import Settings, Tally, check_job

_SECONDS_PER_SAMPLE = 300
_MOST_CRASHES = 8  # in one job, before it is given up
_PLACE = struct.Struct("qq")  # the sample and the way being checked

Crashes = dict[tuple[int, str], str]


class _Worker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._place = mmap.mmap(-1, _PLACE.size)
        self.pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs,), daemon=True
        )
        self._process.start()
        theirs.close()

    def give(self, job: Job, crashes: Crashes) -> None:
        self.job, self.crashes = job, crashes
        _PLACE.pack_into(self._place, 0, -1, 0)
        self.pipe.send((job, crashes))

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def note_crash(self) -> bool:
        """Say whether the job can go on past it."""
        self._process.join()
        code = self._process.exitcode or 0
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        index, way = _PLACE.unpack_from(self._place)
        self.crashes[index, self.settings.ways[way]] = (
            "it hangs" if code == -signal.SIGALRM else f"the process ended with {cause}"
        )
        return index >= 0 and len(self.crashes) < _MOST_CRASHES

    def _serve(self, pipe: Connection) -> None:
        self.pipe.close()
        while True:
            job, self.crashes = pipe.recv()
            tallies = check_job(job, self.settings, self._begin)
            signal.alarm(0)
            pipe.send(tallies)

    def _begin(self, index: int, way: str) -> str | None:
        _PLACE.pack_into(self._place, 0, index, self.settings.ways.index(way))
        signal.alarm(_SECONDS_PER_SAMPLE)
        return self.crashes.get((index, way))


def run(jobs: Iterator[Job], settings: Settings, processes: int) -> Iterator[list[Tally]]:
    """Each job's tallies, as it ends."""
    gc.freeze()  # or each collection would walk the whole database
    idle = [_Worker(settings) for _ in range(processes)]
    busy: list[_Worker] = []
    try:
        while True:
            while idle and (job := next(jobs, None)):
                busy.append(idle.pop())
                busy[-1].give(job, {})
            if not busy:
                return
            ready = wait([worker.pipe for worker in busy])[0]
            worker = next(worker for worker in busy if worker.pipe is ready)
            busy.remove(worker)
            try:
                tallies = worker.pipe.recv()
            except EOFError:
                job, crashes = worker.job, worker.crashes
                if worker.note_crash():
                    busy.append(_Worker(settings))
                    busy[-1].give(job, crashes)
                    continue
                worker, tallies = _Worker(settings), _given_up(job, crashes)
            idle.append(worker)
            yield tallies
    finally:
        for worker in idle + busy:
            worker.stop()


def _given_up(job: Job, crashes: Crashes) -> list[Tally]:
    return [
        Tally(*job, way, samples=1, valid=1, failures=[f"#{index}: {cause}; the job was given up"])
        for (index, way), cause in crashes.items()
    ]
