"""The loop that joins the scheduler, the runner and the sampler, and that every caller drives."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from weakref import WeakSet

import torch
from torch import Tensor

from cutlass_plans.runtime import tracing
from mirgemm.devices import explaining_memory
from mirgemm.engine.capacity import Capacity
from mirgemm.engine.pages import PagePool
from mirgemm.engine.request import Request
from mirgemm.engine.runner import Runner
from mirgemm.engine.sampler import Drawing, Sampler, Scoring
from mirgemm.engine.scheduler import Chunk, Scheduler
from mirgemm.engine.transfer import Link
from mirgemm.model.decoder import Decoder

_PATIENCE_SECONDS = 0.002  # how long a caller waits for its turn before it looks at its requests again


@dataclass
class Stats:
    steps: int = 0
    rows: int = 0
    preemptions: int = 0
    host_seconds: float = 0.0  # of work in steps
    wait_seconds: float = 0.0  # of waiting for the GPU


@dataclass
class _Flight:
    """The results of a step that the device may still be running."""

    results: list[Drawing | Scoring] = field(default_factory=list)
    ending: list[Request] = field(default_factory=list)  # requests for no new tokens, whose prompts end in this step
    done: "torch.cuda.Event | None" = None


class Engine:
    """There is no thread of its own: callers take turns at `step`, and each step serves all callers' requests."""

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        prefix_caching: bool = True,
        use_graphs: bool = True,
        binaries: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.capacity, self.stats = capacity, Stats()
        self._windows = [group.kind.window for group in decoder.page_groups]
        self._prefix_caching, self._binaries = prefix_caching, binaries
        remedy = "Lower gpu_memory_utilization, kv_cache_tokens or max_num_batched_tokens."
        self._explaining_memory = partial(explaining_memory, decoder.device, "a step", remedy)
        self._link = Link(decoder.device)
        self._runner = Runner(decoder, capacity, self._link, use_graphs)
        self._sampler = Sampler(capacity.sequences, self._link)
        self.scheduler = self._new_scheduler()
        self._flight: _Flight | None = None
        self._arrivals: deque[Request] = deque()
        self._accepted: WeakSet[Request] = WeakSet()  # to start again from, should a step be cut short
        self._lock = threading.RLock()
        self._stepping = self._broken = self._closed = False
        self._link.mark_caller()  # whose stream is still writing the weights and the buffers

    def submit(self, requests: Iterable[Request]) -> None:
        self._link.mark_caller()
        self._arrivals.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Never waits: the garbage collector calls this for a dropped stream, from any thread, even within a step."""
        for request in requests:
            request.finished = True
        if self._lock.acquire(blocking=False):
            try:
                if not self._stepping and not self._closed:
                    with self._guarded():
                        self._receive()
                        self.scheduler.retire()
            finally:
                self._lock.release()

    @contextmanager
    def serving(self, requests: list[Request]) -> Iterator[None]:
        """However the block ends, nothing of these requests is left in the engine."""
        try:
            self.submit(requests)
            yield
        finally:
            self.cancel(requests)

    @property
    def is_hungry(self) -> bool:
        """Whether the next steps may run out of waiting requests."""
        return len(self._arrivals) + len(self.scheduler.waiting) < self.capacity.sequences

    def pieces(self, request: Request) -> Iterator[str]:
        """The text of a submitted request, with as many steps as each piece takes."""
        assert request.answer is not None
        pieces, shown = request.answer.pieces, 0
        while not request.finished or shown < len(pieces):
            if shown < len(pieces):
                yield pieces[shown]
                shown += 1
            else:
                self.step()
        if request.error:
            raise request.error

    def step(self) -> None:
        """Launches a step and delivers the results of the one before, unless another thread is doing just that."""
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            return
        try:
            if self._closed:
                raise ValueError("This LLM has been closed.")
            if self._stepping:
                raise RuntimeError("A logits processor cannot call the LLM that is running it.")
            began, waited = perf_counter(), self.stats.wait_seconds
            with self._explaining_memory(), self._guarded(), self._link.computing(), self._binaries():
                self._step()
            self.stats.host_seconds += perf_counter() - began - (self.stats.wait_seconds - waited)
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._link.drain()
                self._flight = None
                del self._runner, self._sampler
                if self._link.on_gpu:
                    torch.cuda.empty_cache()

    def _step(self) -> None:
        self._receive()
        self._link.follow_callers()
        preemptions = self.scheduler.preemptions
        chunks = self.scheduler.schedule()
        self.stats.preemptions += self.scheduler.preemptions - preemptions
        if not chunks:
            return self._deliver()
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        rows = sum([chunk.end - chunk.start for chunk in chunks])
        is_decode = rows == len(sampling)

        with tracing.span("decode" if is_decode else "prefill"):
            flight = _Flight()
            if is_decode:
                logits = self._runner.decode(chunks, self._sampler.sampled)
            else:
                hidden = self._runner.prefill(chunks, self._sampler.sampled)
            # The GPU has work for a while. What follows needs the last step's tokens: penalties, grammars, processors.
            self._deliver()
            if not is_decode:
                last_rows = self._read_prompts(chunks, hidden, flight)
                logits = self._runner.logits(hidden, last_rows) if sampling else hidden
            if sampling:
                with tracing.span("sample"):
                    flight.results.append(self._sampler.sample(logits, sampling))
            flight.done = self._link.mark()
            self._flight = flight
        self.stats.steps += 1
        self.stats.rows += rows

    def _read_prompts(self, chunks: list[Chunk[Request]], hidden: Tensor, flight: _Flight) -> list[int]:
        """Serves requests for their prompts' logits or logprobs. Returns the rows of `hidden` to sample from."""
        last_rows, row = [], 0
        for request, start, end, samples in chunks:
            wanted = min(end, request.positions_to_observe)
            if request.observed < wanted:
                unobserved = hidden[row + request.observed - start : row + wanted - start]
                for logits in self._runner.logits_in_slices(unobserved):
                    if request.prompt_logits is not None:
                        self._link.borrow(request.prompt_logits)[request.observed :][: len(logits)] = logits
                    else:
                        flight.results.append(self._sampler.score_prompt(logits, request, request.observed))
                    request.observed += len(logits)
            row += end - start
            if samples:
                last_rows.append(row - 1)
            elif end == request.final_length:
                flight.ending.append(request)
        return last_rows

    def _deliver(self) -> None:
        if not (flight := self._flight):
            return
        if flight.done:
            began = perf_counter()
            flight.done.synchronize()
            self.stats.wait_seconds += perf_counter() - began
        for result in flight.results:
            result.deliver()
        for request in flight.ending:
            request.finish("length")
        self._flight = None

    def _receive(self) -> None:
        while self._arrivals:
            self._accepted.add(self._arrivals[0])
            self.scheduler.add(self._arrivals.popleft())

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """An error or an interrupt can strike between any two statements, so the books are then not trusted at all."""
        try:
            self._stepping = True
            if self._broken:
                self._start_over()
            self._broken = True
            yield
            self._broken = False
        finally:
            self._stepping = False

    def _start_over(self) -> None:
        """Other callers' requests keep their tokens, and are recomputed."""
        self._link.drain()
        self._flight, self.scheduler = None, self._new_scheduler()
        for request in list(self._accepted):
            if not request.finished and request not in self._arrivals:
                request.restart()
                self.scheduler.add(request)

    def _new_scheduler(self) -> Scheduler[Request]:
        pools = [PagePool(count, window) for count, window in zip(self.capacity.pages, self._windows, strict=True)]
        return Scheduler(pools, self.capacity.sequences, self.capacity.rows, self._prefix_caching)
