"""`mirgemm-profile sweep`: times the likely tiles on published models' GEMMs, for `fit`."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch

from cutlass_plans import Card, Gate, Spec, candidates, make_plan, matmul, quantize_input
from cutlass_plans.gemm import Tile, best_input_format, build_plan, follows_a_full_card, gemm_kernels, try_gemms
from cutlass_plans.runtime.launch import preload
from cutlass_plans.weights import ENCODINGS_BY_NAME, Encoding, Form, random_packed
from mirgemm.model.kernels.inputs import prepare
from mirgemm.model.kernels.rows import Norm
from mirgemm.profiling.gemm import in_model, published
from mirgemm.profiling.gemm.operands import check, cold_copies, random_input
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.timing import Call, Replay

# Each shape takes all of the first and every other one of the second. The benchmarks' odd counts stay unseen.
ALWAYS = (1, 8, 16, 64)
ALTERNATING = (24, 32, 48, 56, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 1024, 1280, 1536,
               2048)  # fmt: skip
_PREFILL = 8192
_DECODE_TOKENS = 64  # up to here it matters which kernel came before, since PDL overlaps the two
_GRAPH_US, _REPLAYS = 400, 3


def run(args: Namespace) -> None:
    device = select_device(args.device)
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; tiles can be timed only on a GPU")
    card, forms = Card.of(device), [specs for each in args.activations for specs in published_specs(each)]
    kernels = [
        kernel for each in {specs[0].form.encoding for specs in forms} for kernel in gemm_kernels(each, card.arch)
    ]
    preload(kernels)
    try_gemms(kernels, device.index)
    with open(args.timings, "w", encoding="utf-8") as file:
        for done, specs in enumerate(forms, 1):
            for spec, us in _timings(specs, card, device, args.within):
                print(_line(spec, us, card), file=file, flush=True)
            print(f"{done} of {len(forms)}: {specs[0]}", file=sys.stderr, flush=True)
        for model in args.models:
            for spec, us in in_model.timings(model, device, args.within):
                print(_line(spec, us, card, in_model=True), file=file, flush=True)
            print(model, file=sys.stderr, flush=True)


def _line(spec: Spec, us: dict[str, float], card: Card, in_model: bool = False) -> str:
    form = spec.form
    case = form.encoding.name, form.in_features, form.out_features, bool(form.gate), form.experts
    line = {"form": case, "tokens": spec.tokens, "fp32": spec.out_dtype == torch.float32, "us": us}
    line |= {"after_gemm": follows_a_full_card(spec), "multiprocessors": card.multiprocessors, "in_model": in_model}
    return json.dumps(line)


def published_specs(activations: str) -> Iterator[list[Spec]]:
    """For each weight, its specs. NVFP4 takes every shape, and the other quantized formats take turns."""
    fp8, halves = activations == "fp8", cycle((ALTERNATING[0::2], ALTERNATING[1::2]))
    nvfp4, int4, e4m3 = (ENCODINGS_BY_NAME[name]._replace(for_fp8=fp8) for name in ("nvfp4", "int4g128z", "fp8"))
    for hidden, width, experts, top_k in published.EXPERTS.values():
        for form in Form(nvfp4, hidden, width, Gate.SILU, experts), Form(nvfp4, width, hidden, None, experts):
            yield _specs(form, [tokens * top_k for tokens in (*ALWAYS, *next(halves), _PREFILL)], settled=not form.gate)
    llama = published.DENSE["llama-3.1-8b"].shapes
    if not fp8:
        bf16 = Encoding("bf16")
        for shape in published.HEADS:
            yield _specs(Form(bf16, shape.k, shape.n), (*ALWAYS, 32, 128, 256, 512), out_dtype=torch.float32)
        for shape in *published.UNQUANTIZED, *llama:
            yield _dense_specs(Form(bf16, shape.k, shape.n), (*ALTERNATING, _PREFILL))
    shapes = dict.fromkeys(shape for model in published.DENSE.values() for shape in model.shapes)
    for shape, other in zip(shapes, cycle((int4, None, e4m3 if fp8 else None, None, None)), strict=False):
        for encoding in filter(None, (nvfp4, e4m3 if fp8 and shape in llama else other)):
            counts = (*ALTERNATING, _PREFILL) if shape in llama else next(halves)
            yield _dense_specs(Form(encoding, shape.k, shape.n), counts)


def _dense_specs(form: Form, counts: Sequence[int]) -> list[Spec]:
    """A projection back to the hidden size is also timed as a model runs it: it adds to the residual.

    An FP8 input always comes from a small kernel, so that makes no difference to it.
    """
    adds = form.out_features in published.HIDDEN_SIZES and not form.encoding.for_fp8
    return _specs(form, (*ALWAYS, *counts)) + _specs(form, (*ALWAYS, 32) if adds else (), accumulate=True)


def _specs(form: Form, counts: Sequence[int], **fields: Any) -> list[Spec]:
    """For the counts that are multiplied in the form's own input format."""
    own = (tokens for tokens in counts if best_input_format(form, tokens) == form.input_format)
    return [Spec(tokens, form, input_format=form.input_format, **fields) for tokens in own]


def _timings(
    specs: list[Spec], card: Card, device: torch.device, within: float
) -> Iterator[tuple[Spec, dict[str, float]]]:
    form = specs[0].form
    copies, norm = cold_copies(random_packed(form, device)), Norm(torch.ones(4096, device=device), 1e-6)
    for spec in specs:
        hidden = random_input(spec.tokens, 4096, device)
        # Each call has a routing of its own, or few tokens would find their experts in L2.
        routings = [_random_offsets(spec, device) for _ in range(8)] if form.experts else [None]
        values = random_input(spec.tokens, form.in_features, device)
        x = quantize_input(values) if spec.input_format == "fp8" else values
        expected = matmul(x, copies[0], out_dtype=spec.out_dtype, offsets=routings[0]).float()
        out, choices, us = torch.empty_like(expected, dtype=spec.out_dtype), candidates(spec, card), {}
        filler = _filler(spec.tokens, device) if follows_a_full_card(spec) and spec.tokens <= _DECODE_TOKENS else None
        filler_us = Replay([filler] * 24, device, 1).median_us(_REPLAYS) if filler else 0
        for choice in choices:
            if isinstance(choice.tile, Tile) and choice.microseconds <= within * choices[0].microseconds:
                plan = build_plan(spec, choice, device.index)
                execute = partial(plan.execute, workspace=out.new_empty(plan.workspace_bytes, dtype=torch.uint8))
                check(execute(x, copies[0], out.fill_(0 if spec.accumulate else torch.nan), routings[0]), expected)
                count = max(2, math.ceil(min(_GRAPH_US / choices[0].microseconds, 24) / 2) * 2)
                calls: list[Call] = []
                for turn, weight, offsets in zip(range(count), cycle(copies), cycle(routings), strict=False):
                    if filler:
                        calls.append(filler)
                    elif spec.tokens <= _DECODE_TOKENS and turn % 2:  # the others are as in a chain of GEMMs
                        calls.append(partial(prepare, hidden, norm))
                    calls.append(partial(execute, x, weight, out, offsets))
                us[str(choice)] = round(
                    Replay(calls, device, 1).median_us(_REPLAYS) * len(calls) / count - filler_us, 2
                )
        yield spec, us


@cache
def _filler(tokens: int, device: torch.device) -> Call:
    """A short GEMM whose blocks fill the card in twos, as those of gate and up do."""
    card = Card.of(device)
    tile = next(
        each for each in (Tile(112, 8, 4), Tile(128, 16, 4), Tile(128, 64, 2, wgmma=True)) if tokens <= each.tokens
    )
    spec = Spec(tokens, Form(Encoding("nvfp4"), 1024, 2 * card.multiprocessors * tile.rows))
    plan = make_plan(
        spec, device, next(each for each in candidates(spec, card) if (each.tile, each.split) == (tile, 1))
    )
    x = random_input(tokens, spec.form.in_features, device)
    return partial(plan.execute, x, random_packed(spec.form, device), x.new_empty(tokens, spec.form.out_features))


def _random_offsets(spec: Spec, device: torch.device) -> torch.Tensor:
    counts = torch.randint(spec.form.experts, (spec.tokens,)).bincount(minlength=spec.form.experts)
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(device, torch.int32)
