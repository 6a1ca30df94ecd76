"""Loads a model into an `LLM` that has just the room for some workloads, and runs them."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from time import perf_counter

import torch

from mirgemm import LLM, SamplingParams
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.profiling.results import Memory
from mirgemm.profiling.whole_model.subject import Subject
from mirgemm.profiling.workloads import Workload

FEW_TOKENS, MANY_TOKENS = 16, 208  # decode takes the time for many new tokens less the time for few
STEP_TOKENS = 8192
_LONGEST_STEP_SECONDS = 3600  # Nsight Compute replays each kernel many times


class Driver:
    def __init__(
        self,
        subject: Subject,
        workloads: Sequence[Workload],
        device: torch.device,
        plans: Path | None = None,
        eager: bool = False,
    ) -> None:
        checkpoint, on_gpu = subject.checkpoint, device.type == "cuda"
        held = 0
        if on_gpu:
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(device)
            held = torch.cuda.memory_allocated(device)
        self.llm: LLM = subject.load(
            device,
            max_model_len=max(map(final_length, workloads)),
            max_num_seqs=max(workload.batch for workload in workloads),
            max_num_batched_tokens=STEP_TOKENS,
            kv_cache_tokens=max(work.batch * (final_length(work) + 2 * PAGE_TOKENS) for work in workloads),
            enable_prefix_caching=False,
            plans=plans,
            enforce_eager=eager,
        )
        self._held_seconds = 0.0  # for which `decoding` kept the engine waiting
        peak = self.llm.peak_loading_bytes and self.llm.peak_loading_bytes - held
        self.memory = Memory(subject.stored_bytes, self.llm.weight_bytes, peak)
        self._vocabulary = range(checkpoint.description.vocab_size)

    def close(self) -> None:
        self.llm.close()

    @property
    def host_seconds(self) -> float:
        return self.llm.stats.host_seconds - self._held_seconds

    def warm_up(self, workloads: Sequence[Workload]) -> None:
        """One full step of prefill, then a batch that dwindles through every size, to build its graphs."""
        longest = max(workloads, key=lambda workload: workload.batch * workload.prompt)
        prompt = min(longest.prompt, STEP_TOKENS)
        self.generate(Workload("prefill", min(longest.batch, STEP_TOKENS // prompt), prompt), 1)
        if batch := max((workload.batch for workload in workloads if workload.phase == "decode"), default=0):
            # Sizes above 8 share a graph with their neighbours, so those rows end eight at a time.
            ranks = [min(row, 7) + row // 8 for row in range(batch)]
            self.llm.generate([[0]] * batch, [_greedy(1 + ranks[-1] - rank) for rank in ranks], use_tqdm=False)

    def generate(self, workload: Workload, new_tokens: int) -> float:
        """Seconds on the wall clock."""
        prompts, params = self._prompts(workload), _greedy(new_tokens)
        began = perf_counter()
        self.llm.generate(prompts, params, use_tqdm=False)
        return perf_counter() - began

    def decode_seconds(self, workload: Workload, repeats: int) -> float:
        """Of one step."""
        # A prefill's last, short step builds a graph, in tens of ms. In the shorter run that would raise the rate.
        self.generate(workload, FEW_TOKENS)
        few, many = (min(self.generate(workload, new) for _ in range(repeats)) for new in (FEW_TOKENS, MANY_TOKENS))
        return (many - few) / (MANY_TOKENS - FEW_TOKENS)

    @contextmanager
    def decoding(self, workload: Workload) -> Iterator[Callable[[], None]]:
        """Prefills. The result runs one step of the whole batch, and may be called for most of MANY_TOKENS.

        A logits processor holds the engine between a step's forward pass and its sampling.
        """
        arrivals: SimpleQueue[float] = SimpleQueue()
        permits: SimpleQueue[bool] = SimpleQueue()
        stepping = True

        def gate(generated: list[int], logits: torch.Tensor) -> torch.Tensor:
            if stepping and len(generated) >= 3:  # by then the batch has its graph
                began = perf_counter()
                arrivals.put(began)
                permits.get()
                self._held_seconds += perf_counter() - began
            return logits

        def step() -> None:
            permits.put(True)
            arrivals.get(timeout=_LONGEST_STEP_SECONDS)

        params, (*others, last) = _greedy(final_length(workload) - workload.prompt), self._prompts(workload)
        with self.llm.session() as session:
            try:
                for prompt in others:
                    session.generate(prompt, params)
                gated = session.generate(last, replace(params, logits_processors=[gate]), streamed=True)
                tokens = 0
                while tokens < 2 and not gated.done:
                    session.wait()
                    tokens += sum(len(delta.token_ids) for delta in gated.deltas())
                if gated.error:
                    raise gated.error
                arrivals.get(timeout=_LONGEST_STEP_SECONDS)
                yield step
            finally:
                stepping = False
                permits.put(True)
        self.llm.reset_prefix_cache()  # waits for the steps that are under way, which the next timing must not include

    def _prompts(self, workload: Workload) -> list[list[int]]:
        choices = random.Random(0).choices
        return [choices(self._vocabulary, k=workload.prompt) for _ in range(workload.batch)]


def final_length(workload: Workload) -> int:
    """A sequence that is prefilled early decodes for as many more steps as the others' prefill takes."""
    if workload.batch > STEP_TOKENS // 8:
        raise ValueError(f"the workload is {workload}; expected a batch of at most {STEP_TOKENS // 8}")
    if workload.phase == "prefill":
        return workload.prompt + 1
    return workload.prompt + MANY_TOKENS + (workload.batch - 1) * workload.prompt // (STEP_TOKENS - workload.batch)


def _greedy(new_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
