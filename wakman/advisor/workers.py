"""Runs a verb's simulations on several cores, so that one can start long before it is needed."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any, NamedTuple, TypeVar

from joblib import effective_n_jobs
from joblib.externals.loky import ProcessPoolExecutor

from wakman.progress import progress

Key = TypeVar("Key")
Result = TypeVar("Result")


class _Processes:
    """loky fails to stop while a job has yet to reach its queue, so `kill` waits for that."""

    def __init__(self, count: int) -> None:
        self._executor, self._handing_over = ProcessPoolExecutor(count), Lock()

    def run(self, job: Callable[[], Result]) -> Result:
        with self._handing_over:
            future: Future[Result] = self._executor.submit(job)
            while not (future.running() or future.done()):
                time.sleep(0.001)
        return future.result()

    def kill(self) -> None:
        with self._handing_over:
            self._executor.shutdown(kill_workers=True)


class Workers(NamedTuple):
    """With no threads, a job runs in the caller's own once its result is asked for."""

    threads: Executor | None = None
    processes: _Processes | None = None
    """Each thread hands these one job at a time, so that their queue always has room."""
    on_done: Callable[[], Any] = lambda: None

    def start(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Queue a job, and return a function that waits for its result."""

        def work() -> Result:
            found = self.processes.run(job) if self.processes else job()
            self.on_done()
            return found

        return self.threads.submit(work).result if self.threads else cache(work)

    def run(self, jobs: Mapping[Key, Callable[[], Result]]) -> dict[Key, Result]:
        started = {key: self.start(job) for key, job in jobs.items()}
        return {key: result() for key, result in started.items()}


IN_TURN = Workers()


@contextmanager
def working(count: int | None, unit: str, in_processes: bool = False) -> Iterator[Workers]:
    """Yield `count` workers, or one a core, and show how many of their jobs are done.

    Threads start at once and share the trace, but suit only jobs that mostly run compiled code.
    """
    with ExitStack() as stack:
        bar, threads, processes = stack.enter_context(progress("Simulating", unit)), None, None
        if (count := effective_n_jobs(count or -1)) > 1:
            threads = stack.enter_context(ThreadPoolExecutor(count))
            if in_processes:
                stack.enter_context(warnings.catch_warnings())
                # loky takes a large fleet's memory for a leak.
                warnings.filterwarnings("ignore", "A worker stopped")
                stack.callback((processes := _Processes(count)).kill)
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        yield Workers(threads, processes, bar.update)
