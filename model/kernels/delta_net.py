"""Gated DeltaNet between its projections: the convolution, the gated delta rule, and the gated norm.

A sequence that decodes takes the fused step, in any batch, and the others the chunked form, which is one launch for the
few rows of a batch that verifies. These round differently, so with `deterministic` every row takes a scan over tokens.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.gemm import stride_multiple
from cutlass_plans.runtime import TARGETS, Kernel, TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.model.architectures.description import DeltaNetDescription
from mirgemm.model.kernels.blocks import power_of_two
from mirgemm.model.kernels.delta_reference import DeltaHeads, reference, replay_reference
from mirgemm.model.kernels.dispatch import arch_of, with_reference
from mirgemm.model.kernels.heads import Context

MOST_VERIFIED_ROWS = 16  # of one sequence
_CHUNK = 64  # tokens
_TOKEN_VALUES = 16  # value features of a program that scans tokens: a lone warp holds their state, and needs no barrier
_CONVOLVED_ROWS = 64
_NORMED_HEADS = 32
_REPLAYED_KEYS = 32  # key features of a program
_STATES, _JOURNAL = "*u8:16 i64:16 *i32 i64 *i32 *i32", "*u8:16 i32:4"


class _Functions(NamedTuple):
    convolve: TritonFunction
    gated_norm: TritonFunction
    scan_tokens: TritonFunction
    solve_chunks: TritonFunction
    scan_chunks: TritonFunction
    delta_step: TritonFunction
    verify_block: TritonFunction


@with_reference(reference)
def delta_net(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, heads: DeltaHeads, context: Context, deterministic: bool = False
) -> Tensor:
    """Advances each sequence's state by its rows, and returns their outputs. Those of padding may be anything.

    The inputs are the projections' outputs, [rows, features]. Interleaved, `z` is `qkv` and `a` is `b`.
    """
    description, rows = heads.description, qkv.shape[0]
    functions, value_heads = _functions(description, arch_of(qkv)), description.value_heads
    out = qkv.new_empty(rows, value_heads * description.head_dim)
    inputs = (qkv, qkv.stride(0), b, b.stride(0), a, a.stride(0), heads.taps, heads.rates, heads.dt_biases)
    gating = (z, z.stride(0), heads.norm.weight, heads.norm.eps)

    if context.verifies and not deterministic:
        programs = context.lengths.shape[0] * value_heads
        functions.verify_block.launch((programs,), out, *_states(context), *inputs, *gating, *_journal(context))
        return out
    if deterministic or not context.is_decode:
        part = context if deterministic else context.prefill_part()
        states, journal, sequences = _states(part), _journal(part), part.lengths.shape[0]
        vectors = qkv.new_empty(rows, description.channels)
        betas, decays = qkv.new_empty(2, value_heads, rows, dtype=torch.float32)
        blocks = (rows // _CONVOLVED_ROWS + sequences) * (2 * description.key_heads + value_heads)
        functions.convolve.launch((blocks,), vectors, betas, decays, rows, *states, sequences, *inputs, *journal)
        if deterministic:
            programs = sequences * out.shape[1] // _TOKEN_VALUES
            functions.scan_tokens.launch((programs,), out, vectors, betas, decays, rows, *states, *journal)
        else:
            squares, blocks = qkv.new_empty(value_heads, rows, 2, _CHUNK), (rows // _CHUNK + sequences) * value_heads
            functions.solve_chunks.launch(
                (blocks,), squares, vectors, betas, decays, rows, part.starts, part.lengths, sequences
            )
            programs = sequences * out.shape[1] // dict(functions.scan_chunks.constants)["VALUES"]
            functions.scan_chunks.launch((programs,), out, squares, vectors, decays, rows, *states)
        functions.gated_norm.launch((ceil_div(rows * value_heads, _NORMED_HEADS),), out, rows * value_heads, *gating)
    if not deterministic:  # last, so that it replaces what the norm made of its rows
        functions.delta_step.launch((context.decodes * value_heads,), out, *_states(context), *inputs, *gating)
    return out


@with_reference(replay_reference)
def replay(kept: Tensor, description: DeltaNetDescription, context: Context) -> None:
    """Advances the states that `delta_net` left alone: the one that starts at row r by `1 + kept[r]` of its journal."""
    grid = _replay_parts(description), context.lengths.shape[0]
    _replay(description).launch(grid, kept, *_states(context), *_journal(context))


def _journal(context: Context) -> tuple[Tensor | None, int]:
    return context.journal, 0 if context.journal is None else context.journal.stride(0) // 4


def _states(context: Context) -> tuple[Tensor | int, ...]:
    pages, table = context.pages, context.table
    return pages, pages.stride(0), table, table.stride(0), context.starts, context.lengths


def delta_net_kernels(description: DeltaNetDescription, arch: str, deterministic: bool) -> list[Kernel]:
    convolve, gated_norm, scan_tokens, *others, _ = _functions(description, arch)
    return [function.kernel(arch) for function in (convolve, gated_norm, *([scan_tokens] if deterministic else others))]


def verifying_kernels(description: DeltaNetDescription, arch: str, deterministic: bool) -> list[Kernel]:
    """Those that a batch which verifies needs beside `delta_net_kernels`."""
    block = [] if deterministic else [_functions(description, arch).verify_block]
    return [function.kernel(arch) for function in (_replay(description), *block)]


def _replay_parts(description: DeltaNetDescription) -> int:
    return description.value_heads * ceil_div(description.head_dim, _REPLAYED_KEYS)


@cache
def _replay(description: DeltaNetDescription) -> TritonFunction:
    return TritonFunction.of(
        "mirgemm.model.kernels.triton.delta_tokens:replay",
        f"*i32 {_STATES} {_JOURNAL}",
        KEY_HEADS=description.key_heads,
        GROUP=description.value_heads // description.key_heads,
        DIM=description.head_dim,
        TAPS=description.taps,
        TAPS_BLOCK=power_of_two(description.taps),
        ROWS=4,
        KEYS=min(_REPLAYED_KEYS, description.head_dim),
        SHARE=power_of_two(ceil_div(description.channels, _replay_parts(description))),
    )


@cache
def _functions(description: DeltaNetDescription, arch: str) -> _Functions:
    dim, group = description.head_dim, description.value_heads // description.key_heads
    # A GEMM's output may hold b and a beside the others, so their widths decide how its rows are aligned.
    aligned = stride_multiple(description.value_heads)
    vector_rows, gate_rows = f"*bf16:{2 * aligned} i64:{aligned}", "*bf16 i64"
    inputs = f"{vector_rows} {gate_rows} {gate_rows} *fp32:16 *fp32 *fp32"
    gating = f"{vector_rows} *fp32:16 fp32"
    layout = {"TAPS": description.taps, "INTERLEAVED": description.interleaved}

    # Hopper's wgmma takes 64 value features and reads its other operand from shared memory. Elsewhere that operand
    # takes registers too, so a thread has room for less of the state.
    chunk_warps, chunk_values = (4, 64) if TARGETS[arch].has_wgmma else (8, 32)

    def function(path: str, signature: str, **options: int) -> TritonFunction:
        sizes = {"KEY_HEADS": description.key_heads, "GROUP": group, "DIM": dim}
        return TritonFunction.of(f"mirgemm.model.kernels.triton.{path}", f"*bf16:16 {signature}", **sizes, **options)

    return _Functions(
        function(
            "delta_rows:convolve",
            f"*fp32 *fp32 i32 {_STATES} i32 {inputs} {_JOURNAL}",
            **layout,
            TAPS_BLOCK=power_of_two(description.taps),
            ROWS=_CONVOLVED_ROWS,
            RUN=8,
            ALIGNMENT=2 * aligned,
        ),
        function("delta_rows:gated_norm", f"i32 {gating}", INTERLEAVED=description.interleaved, HEADS=_NORMED_HEADS),
        function(
            "delta_tokens:scan_tokens",
            f"*bf16:16 *fp32 *fp32 i32 {_STATES} {_JOURNAL}",
            warps=1,
            VALUES=_TOKEN_VALUES,
            STAGES=4,
        ),
        function(
            "delta_chunks:solve_chunks",
            "*bf16:16 *fp32 *fp32 i32 *i32 *i32 i32",
            warps=chunk_warps,
            LEVELS=_CHUNK.bit_length() - 1,
        ),
        function(
            "delta_chunks:scan_chunks",
            f"*bf16:16 *bf16:16 *fp32 i32 {_STATES}",
            warps=chunk_warps,
            stages=3 if TARGETS[arch].shared_bytes > 128 * 1024 else 1,
            CHUNK=_CHUNK,
            VALUES=min(chunk_values, dim),
        ),
        function("delta_tokens:delta_step", f"{_STATES} {inputs} {gating}", **layout),
        function(
            "delta_block:verify_block",
            f"{_STATES} {inputs} {gating} {_JOURNAL}",
            warps=8,
            **layout,
            LEVELS=MOST_VERIFIED_ROWS.bit_length() - 1,
            ALIGNMENT=2 * aligned,
        ),
    )
