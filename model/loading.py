"""From a checkpoint to a decoder: one product at a time is read, checked and packed on the device."""

import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

import torch
from torch import Tensor
from tqdm import tqdm

from cutlass_plans.weights import Gate, Weight

from .architectures import parts
from .architectures.parts import Matrix, Vector
from .checkpoint import Checkpoint, CheckpointError, Stored
from .checkpoint.tensors import own_name
from .choices import target_of
from .decoder import Decoder, Layer, page_groups
from .inventory import decoder_kernels, gate_of, weight_bytes
from .kernels.heads import Heads
from .kernels.rows import Norm
from .layers.attention import Attention
from .layers.building import Member, build_projection, finish_writes, has_input_scale
from .layers.feed_forward import Experts, FeedForward
from .layers.projection import Projection
from .layers.residual import Residual
from .options import Options, Treatment

__all__ = ["Options", "check_values", "decoder_kernels", "load_decoder", "load_weight"]


def load_decoder(checkpoint: Checkpoint, options: Options, device: torch.device | str) -> Decoder:
    device = torch.empty(0, device=device).device  # with its index
    treatment = Treatment(checkpoint, options, target_of(device))
    try:
        return _Loader(treatment, device).decoder()
    except torch.OutOfMemoryError:
        pass  # raising outside the handler lets go of what was loaded
    torch.cuda.empty_cache()
    raise ValueError(
        f"There is not enough memory on {device} for {checkpoint.name}: its weights take "
        f"{weight_bytes(treatment) / 2**30:.1f} GiB, and {torch.cuda.mem_get_info(device)[0] / 2**30:.1f} are free."
    )


def load_weight(
    model: str | os.PathLike[str], name: str, *, revision: str | None = None, device: torch.device | str = "cpu"
) -> Weight:
    """The weight of one linear layer of a checkpoint, such as "model.layers.0.self_attn.q_proj", as it is stored."""
    checkpoint, device = Checkpoint.open(model, revision), torch.device(device)
    places = {
        one.name: (product, one)
        for product in checkpoint.products
        for matrix in product
        for one in matrix.each_expert()
    }
    for tied, stored in ((parts.HEAD, checkpoint.head), (parts.EMBEDDING, checkpoint.embedding)):
        places[tied] = places[stored.name]
    module = own_name(f"{name.removesuffix('.weight')}.").removesuffix(".")
    if module not in places:
        near = get_close_matches(module, places, 1, 0)
        raise CheckpointError(f"{checkpoint.name} has no linear layer {name!r}; the nearest name is {near[0]!r}")
    product, one = places[module]
    if checkpoint.tensors.under(one.name):
        return checkpoint.read_matrix(one, device).weight
    return next(each.weight for expert in checkpoint.read(product, device) for each in expert if each.name == one.name)


def check_values(treatment: Treatment) -> None:
    """Refuses what loading would, holding one layer at a time."""
    checkpoint, cpu = treatment.checkpoint, torch.device("cpu")
    for vector in parts.vectors(checkpoint.description):
        checkpoint.read_vector(vector, cpu)
    for product in tqdm(checkpoint.products, "Checking weights", unit="product", leave=False, delay=1):
        deque(_checked(treatment, product, cpu), maxlen=0)


def _checked(treatment: Treatment, product: Sequence[Matrix], device: torch.device) -> Iterator[list[Stored]]:
    fp4 = [treatment.takes_fp4(matrix) for matrix in product]
    for expert in treatment.checkpoint.read(product, device):
        for (name, weight, _), quantized_input in zip(expert, fp4, strict=True):
            if quantized_input and weight.format == "nvfp4" and not has_input_scale(weight):
                raise treatment.no_input_scale(name, "is zero or not finite")
        yield expert


def _members(treatment: Treatment, product: Sequence[Matrix], device: torch.device) -> list[Member]:
    weights, biases = [], []
    for expert in _checked(treatment, product, device):
        weights.append(treatment.quantized(product[0], [stored.weight for stored in expert]))
        biases.append([stored.bias for stored in expert])
    return list(map(Member, zip(*weights, strict=True), zip(*biases, strict=True), map(treatment.takes_fp4, product)))


class _Loader:
    def __init__(self, treatment: Treatment, device: torch.device) -> None:
        self._treatment, self._device = treatment, device
        self._checkpoint, self._description = treatment.checkpoint, treatment.checkpoint.description
        self._deterministic = treatment.options.deterministic
        self._bytes: dict[int, int] = {}  # by address, so that a tied matrix counts once
        self._formats: Counter[str] = Counter()

    def decoder(self) -> Decoder:
        groups, places = page_groups(self._description)
        with tqdm(desc="Loading weights", total=len(places) + 1, unit="layer", leave=False) as progress:
            layers = []
            for index, place in enumerate(places):
                layers.append(Layer(*self._halves(index), *place))
                progress.update()
            # These two come last: they need no repacking, and until then their room serves that of the layers.
            embedding, head = self._ends()
        norm = self._norm(parts.final_norm(self._description))
        finish_writes(self._device)
        formats = "+".join(name for name, _ in self._formats.most_common())
        return Decoder(self._description, embedding, layers, norm, head, groups, sum(self._bytes.values()), formats)

    def _halves(self, index: int) -> tuple[Attention, FeedForward | Experts]:
        attention, feed_forward = self._attention(index), self._feed_forward(index)
        if isinstance(feed_forward, FeedForward):  # which experts follow is not yet known
            out = replace(attention.out, projection=attention.out.projection.followed_by(feed_forward.gate_up))
            attention = replace(attention, out=out)
        return attention, feed_forward

    def _attention(self, index: int) -> Attention:
        names, description = parts.layer(self._description, index), self._description.layers[index].attention
        vectors = names.vectors
        sinks = self._vector(vectors["sinks"]) if description.sinks else None
        q, k = (self._norm(vectors[use]).weight if description.qk_norm else None for use in ("q_norm", "k_norm"))
        heads = Heads.of(description, self._device, sinks, q, k, self._description.norm_eps)
        out = self._residual(names.out, vectors.get("attention_output_norm"))
        return Attention(
            self._norm(vectors["attention_norm"]), self._projection(names.qkv), heads, out, self._deterministic
        )

    def _feed_forward(self, index: int) -> FeedForward | Experts:
        names, description = parts.layer(self._description, index), self._description.layers[index].feed_forward
        vectors = names.vectors
        norm, gate_up = self._norm(vectors["feed_forward_norm"]), self._projection(names.gate_up, gate_of(description))
        if description.routing and names.router:
            router = self._projection([names.router])
            return Experts(norm, description.routing, router, gate_up, self._projection([names.down]))
        scale = self._vector(vectors["scalar"]).item() if "scalar" in vectors else 1.0
        return FeedForward(norm, gate_up, self._residual(names.down, vectors.get("feed_forward_output_norm"), scale))

    def _ends(self) -> tuple[Tensor, Projection]:
        checkpoint = self._checkpoint
        head = table = checkpoint.read_matrix(checkpoint.embedding, self._device).weight
        if table.format != "bf16":
            head = table = Weight.dense(table.dequantize())
        if checkpoint.head != checkpoint.embedding:
            head = checkpoint.read_matrix(checkpoint.head, self._device).weight
            # Like transformers, believe two stored matrices that differ rather than a config that ties them.
            if self._description.tied_embeddings and head.format == "bf16" and _same(head.codes, table.codes):
                head = table
        return self._counted(table.codes), self._built([Member([head], [None])])

    def _residual(self, matrix: Matrix, norm: Vector | None, scale: float = 1.0) -> Residual:
        return Residual(self._projection([matrix]), self._norm(norm) if norm else None, scale)

    def _projection(self, product: Sequence[Matrix], gate: Gate | None = None) -> Projection:
        members = _members(self._treatment, product, self._device)
        if product[0].role == "projection":
            for weight in (weight for member in members for weight in member.weights):
                self._formats[weight.format] += weight.shape[0] * weight.shape[1]
        return self._built(members, gate, stacked=product[0].experts > 0)

    def _built(self, members: Sequence[Member], gate: Gate | None = None, stacked: bool = False) -> Projection:
        projection = build_projection(members, gate, stacked, self._deterministic)
        for tensor in projection.tensors:
            if tensor is not None:
                self._counted(tensor)
        return projection

    def _norm(self, vector: Vector) -> Norm:
        return Norm(self._counted(self._vector(vector) + self._description.norm_offset), self._description.norm_eps)

    def _vector(self, vector: Vector) -> Tensor:
        return self._checkpoint.read_vector(vector, self._device)

    def _counted(self, tensor: Tensor) -> Tensor:
        self._bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor


def _same(first: Tensor, second: Tensor) -> bool:
    """In pieces: on a GPU, comparing makes a mask as large as its operands."""
    return all(map(torch.equal, first.split(4096), second.split(4096)))
