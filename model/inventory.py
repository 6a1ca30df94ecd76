"""What a decoder will need, told without its weights or a GPU: its binaries, its memory and its plans."""

from collections.abc import Sequence
from functools import cache

import torch

from cutlass_plans.gemm import Card, Spec, candidates
from cutlass_plans.gemm.stock import block_scaled
from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Encoding, Form, Gate

from .architectures import FeedForwardDescription, parts
from .architectures.parts import Matrix
from .checkpoint import PLAIN, Checkpoint
from .kernels.decode import attention_kernels
from .kernels.inputs import input_kernel
from .kernels.routing import routing_kernels
from .kernels.rows import add_normed_kernels, embed_kernels, soft_cap_kernels
from .layers.building import Outline, projection_kernels
from .options import Options, Treatment


def gate_of(description: FeedForwardDescription) -> Gate:
    if description.activation == "clamped":
        return Gate.clamped(description.limit, description.alpha)
    return Gate.SILU if description.activation == "silu" else Gate.GELU


def decoder_kernels(checkpoint: Checkpoint, options: Options, arch: str) -> list[Kernel]:
    """Every binary that the model can reach. From the configs alone, that for any way of storing it that they allow."""
    treatment, description = Treatment(checkpoint, options, arch), checkpoint.description
    hidden, deterministic = description.hidden_size, options.deterministic

    def projection(
        product: Sequence[Matrix], norm: bool = False, gate: Gate | None = None, rows: bool = False
    ) -> list[Kernel]:
        first, widths = product[0], [matrix.shape[0] for matrix in product]
        outlines = treatment.outlines(product)
        if first.role == "head" and description.tied_embeddings:
            outlines.append(Outline(PLAIN.encoding))
        return projection_kernels(
            outlines, first.shape[1], widths, arch,
            gate=gate, experts=first.experts, norm=norm, rows=rows, deterministic=deterministic,
        )  # fmt: skip

    head = checkpoint.head if checkpoint.has_headers else parts.head(description)
    kernels = embed_kernels(hidden, arch) + projection([head], norm=True) + projection([head], norm=True, rows=True)
    if description.output_norms:
        kernels += add_normed_kernels(hidden, arch)
    if description.logit_cap:
        kernels += soft_cap_kernels(arch)
    for layer, names in zip(description.layers, parts.layers(description), strict=True):
        kernels += projection(names.qkv, norm=True) + projection([names.out])
        kernels += attention_kernels(layer.attention, arch, deterministic)
        kernels += projection(names.gate_up, not names.router, gate_of(layer.feed_forward)) + projection([names.down])
        if names.router and (routing := layer.feed_forward.routing):
            kernels += [input_kernel(hidden, arch, norm=True), *projection([names.router])]
            kernels += routing_kernels(routing, hidden, arch)
    return list(dict.fromkeys(kernels))


def weight_bytes(treatment: Treatment) -> int:
    """Nearly what `Decoder.weight_bytes` will be."""
    checkpoint = treatment.checkpoint
    total = sum(4 * vector.length for vector in parts.vectors(checkpoint.description))
    for matrix in (matrix for product in checkpoint.products for matrix in product):
        encoding = _encoding(treatment, matrix)
        stored_twice = checkpoint.description.tied_embeddings and checkpoint.head != checkpoint.embedding
        if not (stored_twice and matrix.role == "head" and encoding == PLAIN.encoding):
            form = Form(encoding, matrix.shape[1], matrix.shape[0])
            epilogue = 4 * (matrix.bias + (encoding.format not in ("bf16", "int4")))
            row = form.columns * encoding.code_bits // 8 + form.records * encoding.scale_bytes + epilogue
            total += max(matrix.experts, 1) * form.rows * row
    return total


def planned(treatment: Treatment, product: Sequence[Matrix], arch: str, tokens: Sequence[int]) -> list[list[str]]:
    """For each matrix of a product, the plan that will multiply it at each token count, on a full-size card."""
    checkpoint, first, deterministic = treatment.checkpoint, product[0], treatment.options.deterministic
    if first.role == "embedding" and checkpoint.head != first:
        return [[""] * len(tokens)]
    layers = zip(checkpoint.description.layers, parts.layers(checkpoint.description), strict=True)
    feed_forward = next(
        (layer.feed_forward for layer, names in layers if first in (names.gate_up[0], names.down)), None
    )
    copies = feed_forward.routing.top_k if feed_forward and feed_forward.routing else 1
    dtype, encodings = (
        torch.bfloat16 if first.role == "projection" else torch.float32,
        [_encoding(treatment, m) for m in product],
    )

    def plan(matrix: Matrix, encoding: Encoding, count: int) -> str:
        widths = [other.shape[0] for other, its in zip(product, encodings, strict=True) if its == encoding]
        gate = gate_of(feed_forward) if feed_forward and len(widths) == 2 else None
        form = Form(encoding, first.shape[1], widths[0] if gate else sum(widths), gate, first.experts)
        if treatment.takes_fp4(matrix) and block_scaled.fits(form, arch):
            return block_scaled.select(count, form, arch, Card().multiprocessors, deterministic).name
        return _best(Spec(count * copies, form, dtype, deterministic=deterministic), arch)

    return [[plan(matrix, its, count) for count in tokens] for matrix, its in zip(product, encodings, strict=True)]


@cache
def _best(spec: Spec, arch: str) -> str:
    return str(candidates(spec, Card(arch))[0])


def _encoding(treatment: Treatment, matrix: Matrix) -> Encoding:
    """Experts that differ are widened."""
    encodings = {storage.encoding for storage in treatment.storages(matrix)}
    return encodings.pop() if len(encodings) == 1 else PLAIN.encoding
