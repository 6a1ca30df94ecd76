"""`mirgemm-profile speculation`: what a round costs beside a plain step. How many drafts are kept is forced."""

import random
from argparse import Namespace
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from mirgemm import LLM, SamplingParams
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.random_weights import random_dflash, with_random_mtp
from mirgemm.profiling.whole_model.subject import subject_of

_FIRST_STEPS = 8  # that are not timed: they build the graphs
_ADAPTED_STEPS = 4  # times `--steps`, to take in several of the rounds that try the drafter again
_LONGEST_ANSWER = 4096


class Pace(NamedTuple):
    step_seconds: float
    tokens_per_second: float


def run(args: Namespace) -> None:
    subject, device = subject_of(args, args.model), select_device(args.device)
    config = {"method": args.method, "num_speculative_tokens": args.drafts, "quantization": args.quantization}
    if args.method == "dflash":
        config["model"] = args.drafter or random_dflash(subject.checkpoint.description)
    elif args.method == "mtp" and subject.checkpoint.folder is None:
        subject = replace(subject, checkpoint=with_random_mtp(subject.checkpoint))
    description = subject.checkpoint.description
    context = min(args.prompt + _LONGEST_ANSWER, description.max_positions)

    def paces(config: dict[str, Any] | None, steps: int, skipped: int = _FIRST_STEPS) -> list[Pace]:
        limits = {"max_model_len": context, "max_num_seqs": max(args.batches)}
        with subject.load(device, speculative_config=config, **limits) as llm:
            return [pace(llm, description.vocab_size, batch, args.prompt, steps, skipped) for batch in args.batches]

    def show(label: str, own: list[Pace]) -> None:
        ratios = (each.step_seconds / other.step_seconds for each, other in zip(own, plain, strict=True))
        cells = (f"{each.tokens_per_second:,.0f} ({ratio:.2f})" for each, ratio in zip(own, ratios, strict=True))
        print(f"{label:<16}", *(f"{cell:>15}" for cell in cells), flush=True)

    print(f"{subject.checkpoint.name}, {args.method}: tokens a second with forced acceptance (a step over a plain one)")
    print(f"{'tokens a round':<16}", *(f"{f'batch {batch}':>15}" for batch in args.batches))
    show("no speculation", plain := paces(None, args.steps))
    for length in args.accepted or range(1, args.drafts + 2):
        show(str(length), paces(config | {"adaptive": False, "synthetic_acceptance_length": length}, args.steps))
    show("1, adapted", paces(config | {"synthetic_acceptance_length": 1}, _ADAPTED_STEPS * args.steps, args.steps))


def pace(llm: LLM, vocab_size: int, batch: int, prompt: int, steps: int, skipped: int = _FIRST_STEPS) -> Pace:
    """Of so many steps in which the whole batch decodes. Only the last request streams, to tell the time."""
    choices, params = random.Random(0).choices, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    with llm.session() as session:

        def after(step: int) -> tuple[float, int, int]:
            """The time, the steps and the tokens at the first news from this step on."""
            while True:
                if ended := [answer for answer in session.wait() if answer.done]:
                    raise ended[0].error or ValueError("The context is too short for so many --steps.")
                if (stats := llm.stats).steps >= step:
                    return perf_counter(), stats.steps, stats.generated_tokens

        for index in range(batch):
            session.generate(choices(range(vocab_size), k=prompt), params, streamed=index == batch - 1)
        first = after(after(0)[1] + skipped)
        seconds, taken, tokens = (end - start for start, end in zip(first, after(first[1] + steps), strict=True))
    return Pace(seconds / taken, tokens / seconds)
