"""`mirgemm-profile speculation`: what a round costs beside a plain step. How many drafts are kept is forced."""

import gc
import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from mirgemm import LLM, SamplingParams
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.random_weights import random_dflash, with_random_mtp
from mirgemm.profiling.whole_model.subject import Subject, subject_of
from mirgemm.speculative_config import SpeculativeConfig

_FIRST_STEPS = 4  # that are not timed: they build the graphs
_LONGER = 2  # times `--steps`: so many steps pass while it adapts, and so many plain and adapted ones are timed
_LONGEST_ANSWER = 4096
_ROW = "{:>5}  {:<16}{:>8}{:>12}{:>12}{:>18}"


class Pace(NamedTuple):
    step_seconds: float
    tokens_per_second: float
    drafts: float  # of one sequence in one step


Timer = Callable[[int, int], Pace]  # lets so many steps pass, and then times so many


def run(args: Namespace) -> None:
    if (most := max(args.accepted or [1])) > args.drafts + 1:
        raise ValueError(f"--accepted is {most}, and a round of {args.drafts} --drafts gives at most {args.drafts + 1}")
    subject, config = with_drafter(subject_of(args, args.model), args)
    SpeculativeConfig.parse(config)  # refuses now what would otherwise fail after the plain steps
    device, description = select_device(args.device), subject.checkpoint.description
    context, many = min(args.prompt + _LONGEST_ANSWER, description.max_positions), _LONGER * args.steps
    limits = {"max_model_len": context, "max_num_seqs": max(args.batches), "enable_prefix_caching": False}
    plain: dict[int, Pace] = {}

    def show(batch: int, label: str, pace: Pace) -> None:
        seconds, rate, drafts = pace
        cells = f"{drafts:.2f}", f"{1e3 * seconds:.3f}", f"{seconds / plain[batch].step_seconds:.3f}", f"{rate:,.0f}"
        print(_ROW.format(batch, label, *cells), flush=True)

    print(f"{subject.checkpoint.name}, {args.method}, with forced acceptance")
    print(_ROW.format("batch", "tokens a round", "drafts", "ms a step", "over plain", "tokens a second"))
    with subject.load(device, **limits) as llm:
        for batch in args.batches:
            with decoding(llm, description.vocab_size, batch, args.prompt) as time:
                plain[batch] = time(many, many)
            show(batch, "no speculation", plain[batch])
    with subject.load(device, speculative_config=config, **limits) as llm:
        for batch in args.batches:
            force(llm, 1, adaptive=True)
            with decoding(llm, description.vocab_size, batch, args.prompt) as time:
                show(batch, "1, adapted", time(many, many))
                for length in args.accepted or (1, args.drafts + 1):
                    force(llm, length, adaptive=False)
                    show(batch, str(length), time(_FIRST_STEPS, args.steps))


def with_drafter(subject: Subject, args: Namespace) -> tuple[Subject, dict[str, Any]]:
    """And its `speculative_config`."""
    config = {"method": args.method, "num_speculative_tokens": args.drafts, "quantization": args.quantization}
    if args.method == "dflash" or args.drafter:
        config["model"] = args.drafter or random_dflash(subject.checkpoint.description)
    elif args.method == "mtp" and subject.checkpoint.folder is None:
        subject = replace(subject, checkpoint=with_random_mtp(subject.checkpoint))
    return subject, config


def force(llm: LLM, length: int, adaptive: bool) -> None:
    """From the next step on, so that one prefill serves all lengths."""
    speculator = llm._engine._core.speculator
    assert speculator
    speculator.config = replace(speculator.config, synthetic_acceptance_length=length, adaptive=adaptive)


@contextmanager
def decoding(llm: LLM, vocab_size: int, batch: int, prompt: int) -> Iterator[Timer]:
    """Prefills a batch, which then decodes without a pause. Only the last request streams, to tell the time."""
    choices, params = random.Random(0).choices, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    with llm.session() as session:

        def after(step: int) -> tuple[float, int, int, int]:
            """The time, the steps, the tokens and the drafts at the first news from this step on."""
            while True:
                if ended := [answer for answer in session.wait() if answer.done]:
                    raise ended[0].error or ValueError("The context is too short for so many --steps.")
                if (stats := llm.stats).steps >= step:
                    return perf_counter(), stats.steps, stats.generated_tokens, stats.drafted_tokens

        def time(skipped: int, steps: int) -> Pace:
            first = after(after(0)[1] + skipped)
            seconds, taken, tokens, drafts = (b - a for a, b in zip(first, after(first[1] + steps), strict=True))
            return Pace(seconds / taken, tokens / seconds, drafts / taken / batch)

        for index in range(batch):
            session.generate(choices(range(vocab_size), k=prompt), params, streamed=index == batch - 1)
        gc.disable()  # as in `timeit`: one full collection takes as long as dozens of steps
        try:
            yield time
        finally:
            gc.enable()
