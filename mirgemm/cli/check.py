"""Tell, with no GPU and no download of weights, whether a model loads and fits a card, and on which plans."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from mirgemm.cli.arguments import add_model_arguments, model_options

if TYPE_CHECKING:
    from cutlass_plans.runtime import Kernel
    from mirgemm.engine.speculation.spec import SpeculationSpec
    from mirgemm.model.spec import ModelSpec

_TOKENS = (1, 64, 4096)
_H100_BYTES = 79 << 30  # that CUDA reports for an H100 of 80 GB, rounded down


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--plans", metavar="DIR", help="also check that this bundle has every binary")
    parser.add_argument("--arch", help="the GPU's target (default: sm_90a, or those of the bundle)")
    parser.add_argument(
        "--gpu-memory",
        type=_memory,
        metavar="GIB",
        help="fail unless it fits a card of this size (default: tell of an H100)",
    )
    parser.add_argument("--quick", action="store_true", help="check the tensors' headers, but do not read their values")


def run(args: argparse.Namespace) -> None:
    from cutlass_plans import PlanError
    from cutlass_plans.runtime import Bundle, check_bundle, parse_arch
    from mirgemm.binaries import kernels_of, precompile_flags
    from mirgemm.engine.speculation.spec import SpeculationSpec
    from mirgemm.model.checkpoint import Checkpoint
    from mirgemm.model.loading import check_values, resolve
    from mirgemm.speculative_config import SpeculativeConfig

    archs = [parse_arch(args.arch or "sm_90a")]
    if args.plans is not None and not args.arch:
        with suppress(PlanError):  # `check_bundle` says it again, with the remedy
            archs = list(Bundle.open(Path(args.plans).expanduser()).archs) or archs
    checkpoint, options = Checkpoint.open(args.model, args.revision, weights=False), model_options(args)
    specs = {arch: resolve(checkpoint, options, arch) for arch in archs}
    config = SpeculativeConfig.parse(args.speculative_config)
    speculations = {arch: SpeculationSpec.resolve(config, spec) if config else None for arch, spec in specs.items()}
    kernels = {arch: kernels_of(spec, arch, speculations[arch]) for arch, spec in specs.items()}
    spec, speculation = specs[archs[0]], speculations[archs[0]]
    if checkpoint.has_weights and not args.quick:
        check_values(spec)
        verdict = "It loads: the configs and every tensor were checked."
        if drafter := speculation and speculation.drafter:
            if drafter.checkpoint.has_weights:
                check_values(drafter)
            else:
                verdict = "It should load: every tensor was checked, apart from the drafter's, which are not at hand."
    elif checkpoint.has_headers:
        verdict = "It should load: the configs and the tensors' headers were checked, but not their values."
    else:
        verdict = "It should load, by its configs. No tensor was at hand, so the formats are those that they announce."

    print(*_summary(spec, speculation), "", *_layers(spec, archs[0]), "", sep="\n")
    for arch, listed in kernels.items():
        print(f"{len(listed)} binaries for {arch}: {_kinds(listed)}", flush=True)
    if args.plans is not None:
        every = [kernel for listed in kernels.values() for kernel in listed]
        check_bundle(args.plans, every, args.model, precompile_flags(options, args.revision, args.speculative_config))
        print(f"The bundle {args.plans} has them all.")
    print(verdict)
    fits, answer = _fit(spec, speculation, args.gpu_memory)
    print(answer)
    if args.gpu_memory and not fits:
        raise ValueError(f"{checkpoint.name} needs more than --gpu-memory, {_size(args.gpu_memory)}.")


def _memory(text: str) -> int:
    """Cards are sold by the GiB, whichever way it is written."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(?:([gm])(?:i?b)?)?", text.strip().lower())
    if not found or not (count := int(float(found[1]) * (2**20 if found[2] == "m" else 2**30))):
        raise argparse.ArgumentTypeError(f"expected a size such as 24, 80GB or 81559MiB, not {text!r}")
    return count


def _fit(spec: "ModelSpec", speculation: "SpeculationSpec | None", card_bytes: int | None) -> tuple[bool, str]:
    from mirgemm.engine.capacity import Reserve, default_capacity
    from mirgemm.model.decoder import page_groups

    description = spec.description
    card = f"a card of {_size(card_bytes)}" if card_bytes else "an H100 of 80 GB"
    card_bytes = card_bytes or _H100_BYTES
    groups, weight_bytes, reserve = page_groups(description)[0], spec.weight_bytes, Reserve()
    if speculation:
        groups, reserve = groups + speculation.page_groups, speculation.reserve
        weight_bytes += speculation.weight_bytes
    try:
        capacity = default_capacity(description, groups, weight_bytes, card_bytes, reserve)
    except ValueError:
        if weight_bytes >= card_bytes:
            return False, f"It does not fit {card}: the weights alone take {_size(weight_bytes)}."
        return False, (
            f"It does not fit {card} at the default settings: the weights and a step's activations leave no room for a "
            "cache. It may with a higher gpu_memory_utilization, or a lower max_num_batched_tokens or max_num_seqs."
        )
    whole = "its whole" if capacity.context == description.max_positions else "a"
    room = f"{whole} context of {capacity.context:,} tokens and {_size(capacity.cache_bytes)} of cache"
    return True, f"It fits {card}, with {room}."


def _summary(spec: "ModelSpec", speculation: "SpeculationSpec | None") -> Iterator[str]:
    checkpoint, description = spec.checkpoint, spec.description
    yield f"model     {checkpoint.name}"
    yield (
        f"type      {description.model_type}, {len(description.layers)} layers, {description.max_positions:,} "
        f"positions, written by {checkpoint.reader.quantizer}"
    )
    yield f"weights   {_size(spec.weight_bytes)}"
    yield f"KV cache  {_size(description.kv_bytes_per_token)} a token"
    if description.state_bytes:
        yield f"states    {_size(description.state_bytes)} a sequence"
    if speculation:
        weights = f", {_size(speculation.weight_bytes)} in {speculation.drafter.formats}" if speculation.drafter else ""
        yield f"drafts    up to {speculation.drafts} a round by {speculation.config.method}{weights}"


def _layers(spec: "ModelSpec", arch: str) -> list[str]:
    """A table with a row for each kind of matrix, and the layers that have it."""
    planned = {matrix: ("",) * len(_TOKENS) for matrix in spec.tables}
    for projection in spec.projections.values():
        for matrices, form in projection.forms.items():
            planned |= dict.fromkeys(matrices, tuple(projection.plan(form, tokens) for tokens in _TOKENS))
    layers: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for matrix, plans in planned.items():
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", matrix.name)
        formats = "+".join(sorted(set(map(str, spec.schemes.stored(matrix)))))
        shape = "x".join(map(str, (*([matrix.experts] if matrix.experts else []), *matrix.shape)))
        layers[found[2] if found else matrix.name, shape, formats, *plans] += [int(found[1])] if found else []
    rows = [("matrix", "layers", "shape", "format", f"plan on {arch} for {_TOKENS[0]} token", *map(str, _TOKENS[1:]))]
    rows += [(name, _runs(numbers), *rest) for (name, *rest), numbers in layers.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _runs(numbers: list[int]) -> str:
    """[0, 1, 2, 5] -> "0-2,5". Layers of alternating kinds, which would take a line, are counted."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(spans) if len(spans) <= 4 else f"{','.join(spans[:2])},... ({len(numbers)})"


def _kinds(kernels: Iterable["Kernel"]) -> str:
    names = (re.sub(r"_([0-9a-f]{10}$|((wg)?mma_|fp8_)?\d+x.*)", "", kernel.name) for kernel in kernels)
    return ", ".join(f"{name} ({count})" if count > 1 else name for name, count in sorted(Counter(names).items()))


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 10) // 10, 3)
    return f"{count / 1024**power:.2f} {' KMG'[power]}iB"
