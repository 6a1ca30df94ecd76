"""Loads a model into an `LLM` that has just the room for some workloads, and runs them."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import torch

from mirgemm import SamplingParams
from mirgemm.engine.graphs import padded_rows
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.profiling.results import Memory
from mirgemm.profiling.whole_model.subject import Subject
from mirgemm.profiling.workloads import Workload

FEW_TOKENS, MANY_TOKENS = 16, 208  # decode takes the time for many new tokens less the time for few
STEP_TOKENS = 8192


class Driver:
    def __init__(
        self, subject: Subject, workloads: Sequence[Workload], device: torch.device, plans: Path | None = None
    ) -> None:
        checkpoint, on_gpu = subject.checkpoint, device.type == "cuda"
        held = 0
        if on_gpu:
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(device)
            held = torch.cuda.memory_allocated(device)
        self.llm = subject.load(
            device,
            max_model_len=max(map(final_length, workloads)),
            max_num_seqs=max(workload.batch for workload in workloads),
            max_num_batched_tokens=STEP_TOKENS,
            kv_cache_tokens=max(work.batch * (final_length(work) + 2 * PAGE_TOKENS) for work in workloads),
            enable_prefix_caching=False,
            plans=plans,
        )
        self.stats = self.llm._engine.stats
        peak = self.llm._peak_loading_bytes - held if on_gpu else None
        self.memory = Memory(subject.stored_bytes, self.llm.weight_bytes, peak)
        self._vocabulary = range(checkpoint.description.vocab_size)

    def close(self) -> None:
        self.llm.close()

    def turn_graphs_off(self) -> None:
        self.llm._engine._runner._graphs = None

    def warm_up(self, workloads: Sequence[Workload]) -> None:
        """One full step of prefill, then a batch that dwindles through every size that has a graph of its own."""
        most = self.llm._engine.capacity.sequences
        longest = max(workloads, key=lambda workload: workload.batch * workload.prompt)
        prompt = min(longest.prompt, STEP_TOKENS)
        self.generate(Workload("prefill", min(longest.batch, STEP_TOKENS // prompt), prompt), 1)
        if batch := max((workload.batch for workload in workloads if workload.phase == "decode"), default=0):
            sizes = {padded_rows(rows, most) for rows in range(1, batch + 1)}
            self.llm.generate([[0]] * batch, [_greedy(sum(size > row for size in sizes)) for row in range(batch)])

    def generate(self, workload: Workload, new_tokens: int) -> float:
        """Seconds on the wall clock."""
        prompts, params = self._prompts(workload), _greedy(new_tokens)
        began = perf_counter()
        self.llm.generate(prompts, params)
        return perf_counter() - began

    def decode_seconds(self, workload: Workload, repeats: int) -> float:
        """Of one step."""
        few, many = (min(self.generate(workload, new) for _ in range(repeats)) for new in (FEW_TOKENS, MANY_TOKENS))
        return (many - few) / (MANY_TOKENS - FEW_TOKENS)

    @contextmanager
    def decoding(self, workload: Workload) -> Iterator[Callable[[], None]]:
        """Prefills. The result runs one step of the whole batch, and may be called for most of MANY_TOKENS."""
        engine, params = self.llm._engine, _greedy(final_length(workload) - workload.prompt)
        requests = [self.llm._frontend.request(prompt, params) for prompt in self._prompts(workload)]
        with engine.serving(requests):
            while len(requests[-1].generated) < 3 and not requests[-1].finished:  # by then its graph is captured
                engine.step()
            yield engine.step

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
