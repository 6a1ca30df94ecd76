"""What a decoder will need, told without its weights or a GPU: its binaries and its memory."""

from collections.abc import Sequence

from cutlass_plans.binaries.kernel import Kernel
from cutlass_plans.encoding import Gate
from cutlass_plans.packing import Form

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
        encodings = {storage.encoding for storage in treatment.storages(matrix)}
        encoding = encodings.pop() if len(encodings) == 1 else PLAIN.encoding
        if (
            matrix != checkpoint.embedding
            and matrix.role == "head"
            and encoding == PLAIN.encoding
            and checkpoint.description.tied_embeddings
        ):
            continue
        form = Form(encoding, matrix.shape[1], matrix.shape[0])
        epilogue = 4 * (matrix.bias + (encoding.format not in ("bf16", "int4")))
        row = form.columns * encoding.code_bits // 8 + form.records * encoding.scale_bytes + epilogue
        total += max(matrix.experts, 1) * form.rows * row
    return total
