"""`mirgemm-profile update`: what `update_weights`, `sleep` and `wake_up` take, and what a sleeping engine holds."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch

from mirgemm import SamplingParams
from mirgemm.profiling.errors import WrongResult
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.subject import subject_of
from mirgemm.profiling.workloads import MODEL_FORMATS, split_format

PROMPT = list(range(3, 60))
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
REPEATS = 3


def run(args: Namespace) -> None:
    (name, format), device = split_format(args.model, MODEL_FORMATS), select_device(args.device)
    subject = subject_of(args, f"{name}:bf16")
    subject = replace(subject, options=replace(subject.options, quantize=None if format == "bf16" else format))
    source = subject.checkpoint.tensors.source
    tensors = {name: source.read(name, device) for name in source.headers}  # the trainer's
    trainers, _ = _memory(device)

    def timed(label: str, call: Callable[[], object]) -> None:
        began = perf_counter()
        call()
        seconds, (torchs, card) = perf_counter() - began, (held - trainers for held in _memory(device))
        print(f"{label:16} {seconds:7.3f} {torchs:9.3f} {card:9.3f}", flush=True)

    with subject.load(device, gpu_memory_utilization=0.5) as llm:
        expected = llm.generate(PROMPT, PARAMS)

        def generate() -> None:
            llm.reset_prefix_cache()
            if llm.generate(PROMPT, PARAMS) != expected:
                raise WrongResult("The same weights gave other tokens or logprobs than at first.")

        print(f"{llm.name} in {llm.formats}. Beside the trainer's tensors, the GiB that are held after each call:")
        print("by torch; and on the whole card, with CUDA's context and any other process.")
        print(f"{'':16} seconds     torch      card")
        for _ in range(REPEATS):
            timed("update_weights", lambda: llm.update_weights(iter(tensors.items())))
        timed("generate", generate)
        for level in (1, 2):
            timed(f"sleep({level})", partial(llm.sleep, level))
            timed("wake_up", llm.wake_up)
            if level == 2:
                timed("update_weights", lambda: llm.update_weights(tensors))
            timed("generate", generate)


def _memory(device: torch.device) -> tuple[float, float]:
    if device.type != "cuda":
        return 0, 0
    free, total = torch.cuda.mem_get_info(device)
    return torch.cuda.memory_reserved(device) / 2**30, (total - free) / 2**30
