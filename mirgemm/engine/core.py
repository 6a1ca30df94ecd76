"""The loop's body: schedule a step, launch it, and commit the outputs of the one before. Only one thread calls it."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from time import perf_counter, sleep
from typing import NamedTuple

from mirgemm.engine.capacity import Capacity
from mirgemm.engine.generation import Generation
from mirgemm.engine.kernels.draw import NO_TOKEN
from mirgemm.engine.packing import Recipients, pack_draws, pack_step
from mirgemm.engine.pages import Arena
from mirgemm.engine.request import Receiver, Request, Scores, Update
from mirgemm.engine.scheduler import Scheduler
from mirgemm.engine.speculation.packing import pack_round_draws
from mirgemm.engine.speculation.round import Guess
from mirgemm.engine.speculation.spec import SpeculationSpec
from mirgemm.engine.speculation.speculator import Speculator
from mirgemm.engine.step import Logprobs, Outputs, Step
from mirgemm.engine.worker import Worker
from mirgemm.stats import Stats


class _InFlight(NamedTuple):
    step: Step
    outputs: Outputs
    recipients: Recipients
    guesses: list[Guess]  # if it is a round


class Core:
    """What a request's own code raises ends that request, and what the worker raises ends those in the step.

    Anything that `step` itself raises is fatal: the GPU is lost, or the books cannot be trusted.
    """

    def __init__(
        self,
        worker: Worker,
        capacity: Capacity,
        prefix_caching: bool,
        launching: Callable[[], AbstractContextManager[object]],
        speculation: SpeculationSpec | None = None,
    ) -> None:
        self.worker, self._launching = worker, launching
        arena = Arena(capacity.layout, capacity.slabs, capacity.page_limit)
        self.scheduler: Scheduler[Generation] = Scheduler(arena, capacity.sequences, capacity.rows, prefix_caching)
        self.speculator = speculation and Speculator(speculation, self.scheduler, worker.shapes)
        self._requests: dict[Request, list[Generation]] = {}  # those with a sample that has not finished
        self._in_flight: _InFlight | None = None
        self._outbox: defaultdict[Receiver, list[Update]] = defaultdict(list)
        self._steps = self._computed_tokens = self._generated_tokens = 0
        self._host_seconds = self._waited_seconds = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self._in_flight or self._outbox)

    @property
    def stats(self) -> Stats:
        """Any thread may read it."""
        scheduler, speculator = self.scheduler, self.speculator
        return Stats(
            steps=self._steps,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            computed_tokens=self._computed_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=speculator.drafted_tokens if speculator else 0,
            accepted_tokens=speculator.accepted_tokens if speculator else 0,
            host_seconds=self._host_seconds,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_cache_usage=scheduler.arena.usage,
        )

    def add(self, request: Request, receiver: Receiver) -> None:
        samples = [Generation(request, index, receiver, self.worker.vocab_size) for index in range(request.params.n)]
        self._requests[request] = samples
        self.scheduler.add(samples)

    def cancel(self, request: Request, sample: int | None = None) -> None:
        """A single sample may be cancelled only once it has a token: until then, others may depend on it."""
        for generation in self._requests.get(request, ()):
            generation.finished |= sample in (None, generation.sample)
        self._forget_if_finished(request)

    def fail_all(self, error: Callable[[], BaseException]) -> None:
        for samples in list(self._requests.values()):
            self._fail(samples[0], error())
        self.send()

    def step(self) -> None:
        began, self._waited_seconds = perf_counter(), 0.0
        if not (chunks := self.scheduler.schedule()):
            if self.scheduler.running and not self._in_flight:
                sleep(0.001)  # all of them wait for masks
            self.send()
            self._commit()
            return self.send()
        if self.speculator:
            step, recipients, guesses = self.speculator.pack(chunks, self._in_flight.guesses if self._in_flight else ())
        else:
            (step, recipients), guesses = pack_step(chunks, self.scheduler.arena, self.worker.shapes), []
        failure = self._attempt(lambda: self.worker.run(step))
        # Callers wake only now, to make text while this thread waits for the GPU and has no use for the GIL.
        self.send()
        self._commit()

        def sample() -> None:
            draws = pack_draws(recipients.draws, self.worker.vocab_size) if recipients.draws else None
            draws = pack_round_draws(guesses, self.worker.vocab_size) if guesses else draws
            self._in_flight = _InFlight(step, self.worker.sample(step, draws), recipients, guesses)
            if any(guess.drafts and guess.generation.edits_on_host for guess in guesses):
                self._commit()  # such a round's draws are not final without the host
            self.worker.conclude(step)
            # A full step takes about as long as the last one, and recording takes about twice what the launches did.
            is_full = step.shape.rows == self.scheduler.max_tokens and step.shape.decodes
            if is_full and self._waited_seconds > 2 * (perf_counter() - began - self._waited_seconds):
                self.worker.record_ahead(len(self.scheduler.running))

        if failure := failure or self._attempt(sample):
            for generation in self.scheduler.running:
                self._fail(generation, failure)
            self._in_flight = None
            return self.scheduler.clear()
        self._steps += 1
        self._computed_tokens += len(step.draw_rows) if guesses else sum([chunk.end - chunk.start for chunk in chunks])
        self._host_seconds += perf_counter() - began - self._waited_seconds

    def send(self) -> None:
        while self._outbox:
            receiver, updates = self._outbox.popitem()
            try:
                receiver(updates)
            except RuntimeError:  # its event loop has been closed
                for update in updates:
                    self.cancel(update.request)

    def _attempt(self, launch: Callable[[], None]) -> Exception | None:
        try:
            with self._launching():
                launch()
        except Exception as error:
            self.worker.streams.drain()
            traceback.clear_frames(error.__traceback__)  # or the error would keep the step's activations
            return error
        return None

    def _wait(self, outputs: Outputs) -> Outputs:
        began = perf_counter()
        outputs.wait()
        self._waited_seconds += perf_counter() - began
        return outputs

    def _commit(self) -> None:
        """Waits for the step in flight."""
        if not self._in_flight:
            return
        (step, outputs, recipients, guesses), self._in_flight = self._in_flight, None
        self._wait(outputs)
        if guesses:
            return self._commit_round(step, outputs, guesses)
        for generation, slices in zip(recipients.readouts, outputs.prompt_logprobs, strict=True):
            for row in (row for logprobs in slices for row in _rows(logprobs)):
                _add_scores(generation.prompt_scores, generation.params.prompt_logprobs, *row)
        drawn = _Drawn(outputs)
        for draw, generation in enumerate(recipients.draws):
            if self._accept(generation, drawn, draw) and generation.request.incremental:
                self._report(generation)
        for generation in recipients.ending:
            if not generation.finished:
                generation.finish("length")
                self._report(generation)

    def _commit_round(self, step: Step, outputs: Outputs, guesses: list[Guess]) -> None:
        """Each sequence takes the draws of its first row and of its kept drafts.

        A grammar or a processor must see the tokens before, so a sequence with one draws each later position again.
        """
        drawn, edited = _Drawn(outputs), []

        def goes_on(index: int, draw: int) -> bool:
            guess = guesses[index]
            keeps = self._accept(guess.generation, drawn, draw) and guess.taken < drawn.kept[index]
            guess.taken += keeps
            return keeps

        for index, guess in enumerate(guesses):
            while goes_on(index, guess.next_row):
                if guess.generation.edits_on_host:
                    edited.append(index)
                    break
        while edited:
            draws = pack_draws([guesses[index].generation for index in edited], self.worker.vocab_size)
            rows = [guesses[index].next_row for index in edited]
            drawn = _Drawn(self._wait(self.worker.sample_again(step, rows, draws)))
            edited = [index for draw, index in enumerate(edited) if goes_on(index, draw)]
        assert self.speculator
        self.speculator.settle(guesses, drawn.kept)
        for guess in guesses:
            if guess.generation.request.incremental and not guess.generation.finished:
                self._report(guess.generation)

    def _accept(self, generation: Generation, drawn: "_Drawn", draw: int) -> bool:
        """Returns whether the sample goes on. If it ends here, that is reported."""
        if draw in drawn.errors:
            self._fail(generation, drawn.errors[draw])
        if generation.finished:
            return False
        if generation.scores:
            _add_scores(generation.scores, generation.params.logprobs, *drawn.scores[draw])
        try:
            if drawn.tokens[draw] == NO_TOKEN:
                raise ValueError("No token can be sampled: every logit is -inf or NaN.")
            generation.accept(drawn.tokens[draw])
        except Exception as error:
            self._fail(generation, error)
            return False
        self._generated_tokens += 1
        if generation.finished:
            self._report(generation)
        return not generation.finished

    def _report(self, generation: Generation) -> None:
        self._outbox[generation.receiver].append(generation.update())
        if generation.finished:
            self._forget_if_finished(generation.request)

    def _fail(self, generation: Generation, error: BaseException) -> None:
        if generation.request in self._requests:
            self._outbox[generation.receiver].append(Update(generation.request, generation.sample, error=error))
            self.cancel(generation.request)

    def _forget_if_finished(self, request: Request) -> None:
        if all(each.finished for each in self._requests.get(request, ())):
            self._requests.pop(request, None)


class _Drawn:
    """The outputs' draws, as lists."""

    def __init__(self, outputs: Outputs) -> None:
        self.tokens: list[int] = [] if outputs.tokens is None else outputs.tokens.tolist()
        self.kept: list[int] = [] if outputs.kept is None else outputs.kept.tolist()
        self.scores, self.errors = list(_rows(outputs.logprobs)) if outputs.logprobs else [], dict(outputs.errors)
        outputs.errors.clear()  # the worker keeps its last outputs, and an error's traceback would keep the LLM alive


def _rows(logprobs: Logprobs) -> Iterable[tuple[list[float], list[int]]]:
    return zip(logprobs.values.tolist(), logprobs.tokens.tolist(), strict=True)


def _add_scores(scores: Scores | None, top_count: int | None, values: list[float], tokens: list[int]) -> None:
    if scores:
        best = slice(1, 1 + (top_count or 0))
        scores.chosen.append(values[0])
        scores.top.append(dict(zip(tokens[best], values[best], strict=True)))
