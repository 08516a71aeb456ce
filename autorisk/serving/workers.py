"""The workers, and the bounded queue from which they take jobs."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import asynccontextmanager

from autorisk.errors import InputError
from autorisk.serving.service import Job, JobResult, ScoringService, ServiceDescription
from autorisk.utils.environment import use_environment_default

# The limits of the queued jobs that a worker computes together. They bound the latency that one adds to another.
_MAX_COMBINED_JOBS = 16
_MAX_COMBINED_BYTES = 2**20

_worker_state = threading.local()  # `service` is the worker's `ScoringService`


class WorkerPool:
    """Computes jobs outside the event loop: on a thread for one worker, and in child processes for more.

    Attributes:
        description: What the workers serve.
        has_failed: Whether a worker has died. The pool does not replace it, and the server must stop.
    """

    def __init__(self, load_service: Callable[[], ScoringService], worker_count: int, max_queue_length: int) -> None:
        """Start the workers, and wait until all are ready.

        Args:
            load_service: Called once in each worker. It must be picklable if `worker_count` is above 1.
            worker_count: The number of workers.
            max_queue_length: The number of waiting jobs at which `is_full` becomes true.
        """
        self.has_failed = False
        self._max_queue_length = max_queue_length
        self._queue: dict[asyncio.Future[JobResult], Job] = {}  # in order of arrival
        self._has_jobs = asyncio.Event()
        self._executors: list[Executor] = [ThreadPoolExecutor(1)]
        if worker_count > 1:
            context = multiprocessing.get_context("spawn")
            self._executors = [ProcessPoolExecutor(1, context, _attach_to_parent) for _ in range(worker_count)]
        thread_count = max(1, (os.process_cpu_count() or 1) // worker_count)
        try:
            with use_environment_default("OMP_NUM_THREADS", str(thread_count)):
                futures = [executor.submit(_load_service, load_service) for executor in self._executors]
            self.description, *other_descriptions = (future.result() for future in futures)
            if any(description != self.description for description in other_descriptions):
                raise InputError("serve: the model or a scorer was replaced while the workers started; start it again")
        except BaseException:
            self.close()
            raise

    @property
    def queue_length(self) -> int:
        """The number of jobs that wait for a worker."""
        return len(self._queue)

    @property
    def is_full(self) -> bool:
        """Whether the caller must reject a job instead of submitting it."""
        return len(self._queue) >= self._max_queue_length

    def submit(self, job: Job) -> asyncio.Future[JobResult]:
        """Enqueue `job`, and return the future of its result."""
        future = asyncio.get_running_loop().create_future()
        self._queue[future] = job
        self._has_jobs.set()
        return future

    def cancel(self, future: asyncio.Future[JobResult]) -> None:
        """Drop the job of `future` from the queue. If a worker has already started it, its result is discarded."""
        self._queue.pop(future, None)
        future.cancel()

    @asynccontextmanager
    async def run(self, on_failure: Callable[[], None]) -> AsyncIterator[None]:
        """Dispatch jobs for the duration of the block, and then stop the workers. A dead worker calls `on_failure`."""
        tasks = [asyncio.create_task(self._dispatch_jobs(executor, on_failure)) for executor in self._executors]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.close()

    def close(self) -> None:
        """Stop the workers once their current jobs have ended."""
        for executor in self._executors:
            executor.shutdown(cancel_futures=True)

    async def _dispatch_jobs(self, executor: Executor, on_failure: Callable[[], None]) -> None:
        while True:
            while not self._queue:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            await self._compute_jobs(executor, self._take_jobs(), on_failure)

    async def _compute_jobs(
        self, executor: Executor, job_by_future: dict[asyncio.Future[JobResult], Job], on_failure: Callable[[], None]
    ) -> None:
        try:
            results = await asyncio.wrap_future(executor.submit(_process_jobs, list(job_by_future.values())))
        except Exception:  # `process_jobs` turns every exception into a result, so the worker itself has failed
            self.has_failed = True
            on_failure()
            for future in job_by_future:
                future.cancel()
            return
        for future, result in zip(job_by_future, results, strict=True):
            if not future.cancelled():
                future.set_result(result)

    def _take_jobs(self) -> dict[asyncio.Future[JobResult], Job]:
        """Remove the oldest job from the queue, and as many of the next ones as may be computed with it."""
        job_by_future: dict[asyncio.Future[JobResult], Job] = {}
        byte_count = 0
        for future in list(self._queue)[:_MAX_COMBINED_JOBS]:
            byte_count += len(self._queue[future].body)
            if job_by_future and byte_count > _MAX_COMBINED_BYTES:
                break
            job_by_future[future] = self._queue.pop(future)
        return job_by_future


def _attach_to_parent() -> None:
    """Make a child process ignore the signals of its process group, and exit when its parent does."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _load_service(load_service: Callable[[], ScoringService]) -> ServiceDescription:
    _worker_state.service = load_service()
    return _worker_state.service.description


def _process_jobs(jobs: list[Job]) -> list[JobResult]:
    try:
        return _worker_state.service.process_jobs(jobs)
    except BaseException as error:  # a panic in a Rust extension is not an `Exception`
        raise RuntimeError(type(error).__name__) from None
