"""Dynamic batching of concurrent requests. A batch never waits for more requests to arrive."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from zoo.preprocessing import PredictionOptions
from zoo.serving.predictor import JobResult, Predictor
from zoo.serving.protocol import PredictRequest, Row

MAX_BATCH_SIZE = 256  # in rows; a single request may exceed it


@dataclass(frozen=True, eq=False)
class Job:
    """A queued request, with the future that receives its predictions."""

    rows: list[Row]
    prediction_options: PredictionOptions
    is_isolated: bool  # whether it must be the only job in its batch
    future: asyncio.Future


class DynamicBatcher:
    """Runs the predictor in one worker thread. The jobs that arrive during a batch form the next batch."""

    def __init__(self, predictor: Predictor, record_batch_size: Callable[[int], None]) -> None:
        self.predictor, self.record_batch_size = predictor, record_batch_size
        self.pending_jobs: deque[Job] = deque()
        self.executor = ThreadPoolExecutor(1, "zoo-predict")
        self.is_busy = False

    async def warm_up_predictor(self) -> None:
        await asyncio.wrap_future(self.executor.submit(self.predictor.warm_up_model))

    def submit_job(self, request: PredictRequest) -> Job:
        """Queue `request`. Drift is counted per batch, so a request for drift counts is batched alone."""
        loop = asyncio.get_running_loop()
        is_isolated = request.returns_drift_counts or self.predictor.depends_on_other_rows(request.rows)
        job = Job(request.rows, request.prediction_options, is_isolated, loop.create_future())
        self.pending_jobs.append(job)
        if not self.is_busy:
            self.is_busy = True
            loop.call_soon(self._start_next_batch)  # lets the other requests of this loop iteration join the batch
        return job

    def drop_job(self, job: Job, error: Exception) -> None:
        """Fail an unfinished `job` with `error`, and dequeue it unless it has started."""
        if job in self.pending_jobs:
            self.pending_jobs.remove(job)
        if not job.future.done():
            job.future.set_exception(error)

    def _start_next_batch(self) -> None:
        self.is_busy = bool(self.pending_jobs)
        if self.pending_jobs:
            jobs = self._pop_batch()
            self.record_batch_size(sum(len(job.rows) for job in jobs))
            self.executor.submit(self._run_batch, jobs)

    def _pop_batch(self) -> list[Job]:
        """Dequeue the oldest job, and the others with the same options that fit in its batch."""
        first = self.pending_jobs.popleft()
        jobs = [first]
        capacity = 0 if first.is_isolated else MAX_BATCH_SIZE - len(first.rows)
        for job in list(self.pending_jobs):
            if len(job.rows) <= capacity and job.prediction_options == first.prediction_options and not job.is_isolated:
                self.pending_jobs.remove(job)
                jobs.append(job)
                capacity -= len(job.rows)
        return jobs

    def _run_batch(self, jobs: list[Job]) -> None:
        results = self.predictor.predict_requests([job.rows for job in jobs], jobs[0].prediction_options)
        jobs[0].future.get_loop().call_soon_threadsafe(self._resolve_futures, jobs, results)

    def _resolve_futures(self, jobs: list[Job], results: list[JobResult]) -> None:
        for job, result in zip(jobs, results, strict=True):
            if job.future.done():  # dropped while its batch was running
                continue
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)
        asyncio.get_running_loop().call_soon(self._start_next_batch)  # runs after these responses are sent
