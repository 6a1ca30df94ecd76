"""The one place that says what a decoder is made of. It runs without the weights, for a spec, and then with them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Gate

from .architectures import AttentionDescription, DeltaNetDescription, FeedForwardDescription, Routing, parts
from .architectures.parts import Parts, Vector
from .decoder import Decoder, Layer, page_groups
from .kernels.delta_net import delta_net_kernels
from .kernels.delta_reference import DeltaHeads
from .kernels.heads import E4M3_MAX, Heads
from .kernels.inputs import input_kernel
from .kernels.router import router_kernels
from .kernels.routing import combine_kernels, routing_kernels
from .kernels.rows import Norm, add_normed_kernels, embed_kernels, multiply_by_gate_kernels, soft_cap_kernels
from .kernels.shared_expert import ExpertNorms, shared_expert_kernels
from .kernels.store_and_attend import attention_kernels
from .layers.attention import Attention, DeltaNet
from .layers.feed_forward import AnyFeedForward, Experts, FeedForward, GatedSharedExperts, NormedSharedExperts, Routed
from .layers.per_layer import PerLayerInput, PerLayerTable
from .layers.residual import Residual
from .spec import Source


class Builder:
    """A method for each kind of layer takes its parts from the source, and says which other binaries it `needs`."""

    def __init__(self, source: Source) -> None:
        self._source, self._description = source, source.description
        self._hidden, self._deterministic = self._description.hidden_size, source.options.deterministic

    def decoder(self, after_layer: Callable[[], object] = lambda: None) -> Decoder:
        source, description = self._source, self._description
        groups, places = page_groups(description)
        layers = []
        for index, place in enumerate(places):
            layers.append(self._layer(index, *place))
            after_layer()
        per_layer_table = self._per_layer_table()
        # These two come last: they need no repacking, and until then their room serves that of the layers.
        embedding = source.table(source.checkpoint.embedding)
        head, norm = source.head(embedding), self._norm(parts.final_norm(description))
        source.needs(lambda arch: embed_kernels(self._hidden, arch))
        if description.logit_cap:
            source.needs(soft_cap_kernels)
        return Decoder(
            description, embedding, per_layer_table, layers, norm, head, groups, source.weight_bytes, source.formats
        )

    def _layer(self, index: int, page_group: int, place: int) -> Layer:
        names, description = parts.layer(self._description, index), self._description.layers[index]
        attention: Attention | DeltaNet
        if isinstance(description.attention, DeltaNetDescription):
            attention = self._delta_net(names, description.attention)
        else:
            attention = self._attention(index, names, description.attention)
        # The layer's scalar goes into whichever kernel ends the layer.
        scale = self._source.vector(names.vectors["scalar"]).item() if "scalar" in names.vectors else 1.0
        per_layer_input = self._per_layer_input(names, _gate(description.feed_forward), scale)
        feed_forward = self._feed_forward(names, description.feed_forward, 1.0 if per_layer_input else scale)
        if not isinstance(feed_forward, Experts):  # which of the routed experts follow is not yet known
            out = replace(attention.out, projection=attention.out.projection.followed_by(feed_forward.gate_up))
            attention = replace(attention, out=out)
        return Layer(attention, feed_forward, per_layer_input, page_group, place)

    def _attention(self, index: int, names: Parts, description: AttentionDescription) -> Attention:
        source, vectors = self._source, names.vectors
        sinks = source.vector(vectors["sinks"]) if description.sinks else None
        q, k = (self._norm(vectors[use]).weight if use in vectors else None for use in ("q_norm", "k_norm"))
        scales = self._cache_scales(index) if description.fp8_cache else (None, None)
        heads = Heads.of(description, source.device, sinks, q, k, self._description.norm_eps, scales)
        source.needs(lambda arch: attention_kernels(description, arch, self._deterministic))
        if description.gated:
            source.needs(lambda arch: multiply_by_gate_kernels(description.heads, description.head_dim, None, arch))
        norm, qkv = self._norm(vectors["attention_norm"]), source.projection(names.groups["qkv"], norm=True)
        return Attention(norm, qkv, heads, self._residual(names, "out", "attention_output_norm"), self._deterministic)

    def _cache_scales(self, index: int) -> list[Tensor | None]:
        """Of a layer's keys and values: the checkpoint's, or else those at which no normed vector can saturate."""
        description = self._description.layers[index].attention
        assert isinstance(description, AttentionDescription)
        if description.kv_source is not None:
            return self._cache_scales(description.kv_source)
        keys, values = self._source.cache_scales(index)
        # A normed vector has the length sqrt(head_dim), which RoPE keeps and no feature can exceed.
        unit = description.head_dim**0.5 / E4M3_MAX
        if keys is None and description.qk_norm:
            weight = self._norm(parts.layer(self._description, index).vectors["k_norm"]).weight
            keys = weight.abs().max().clamp(min=1e-6) * (unit * max(description.rope.scale, 1))
        if values is None and description.value_norm:
            values = torch.tensor(unit, dtype=torch.float32)
        return [keys, values]

    def _delta_net(self, names: Parts, description: DeltaNetDescription) -> DeltaNet:
        source, vectors = self._source, names.vectors
        taps, log_rates, dt_biases, weight = (
            source.vector(vectors[use]) for use in ("taps", "log_rates", "dt_biases", "head_norm")
        )
        head_norm = Norm(weight, self._description.norm_eps)  # the one norm that is stored without the offset
        taps = taps.view(-1, description.taps).T.contiguous()
        heads = DeltaHeads(description, taps, log_rates.exp(), dt_biases, head_norm)
        source.needs(lambda arch: delta_net_kernels(description, arch, self._deterministic))
        source.needs(self._router_kernels)
        norm, inputs = self._norm(vectors["attention_norm"]), source.projection(names.groups["qkv"], norm=True)
        return DeltaNet(norm, inputs, heads, self._residual(names, "out", "attention_output_norm"), self._deterministic)

    def _feed_forward(self, names: Parts, description: FeedForwardDescription, scale: float) -> AnyFeedForward:
        source, groups, vectors, gate = self._source, names.groups, names.vectors, _gate(description)
        norm = self._norm(vectors["feed_forward_norm"])
        if not (routing := description.routing):
            gate_up = source.projection(groups["gate_up"], gate, norm=True)
            return FeedForward(norm, gate_up, self._residual(names, "down", "feed_forward_output_norm", scale))
        routed = self._routed(names, routing, gate)
        if not description.shared:
            source.needs(lambda arch: combine_kernels(routing.top_k, self._hidden, arch))
            return Experts(norm, routed)

        gated = description.shared.kind == "gated"
        source.needs(lambda arch: shared_expert_kernels(gated, routing.top_k, self._hidden, arch))
        gate_up, down = source.projection(groups["gate_up"], gate, norm=not gated), source.projection(groups["down"])
        if gated:
            return GatedSharedExperts(norm, gate_up, down, source.table(*groups["shared_gate"]), routed)
        router_norm = Norm(source.vector(vectors["router_norm"]) * self._hidden**-0.5, norm.eps)
        weights = (self._norm(vectors[f"{use}_output_norm"]).weight for use in ("shared", "routed", "feed_forward"))
        output_norms = ExpertNorms(tuple(weights), norm.eps, scale)
        routed_norm = self._norm(vectors["routed_norm"])
        return NormedSharedExperts(norm, gate_up, down, routed_norm, router_norm, routed, output_norms)

    def _routed(self, names: Parts, routing: Routing, gate: Gate) -> Routed:
        source, groups = self._source, names.groups
        source.needs(lambda arch: [input_kernel(self._hidden, arch, norm=True)])
        source.needs(lambda arch: routing_kernels(routing, self._hidden, arch))
        if source.options.activations == "fp8":
            source.needs(lambda arch: routing_kernels(routing, self._hidden, arch, fp8=True))
        source.needs(self._router_kernels)
        router = source.projection(groups["router"])
        gate_up = source.projection(groups["expert_gate_up"], gate, top_k=routing.top_k)
        scales = source.vector(names.vectors["expert_scales"]) if routing.scaled else None
        return Routed(routing, router, gate_up, source.projection(groups["expert_down"], top_k=routing.top_k), scales)

    def _router_kernels(self, arch: str) -> list[Kernel]:
        return [] if self._deterministic else router_kernels(self._hidden, arch)

    def _per_layer_table(self) -> PerLayerTable | None:
        if not (own := self._description.per_layer_embeddings):
            return None
        source, names = self._source, parts.per_layer_embeddings(self._description)
        table, norm = source.table(*names.groups["table"]), self._norm(names.vectors["norm"])
        source.needs(lambda arch: embed_kernels(table.shape[1], arch) + add_normed_kernels(own.width, arch))
        # The projection is meant to be divided by the root of the hidden size, which a norm notices only in its eps.
        norm = replace(norm, eps=norm.eps * self._hidden)
        return PerLayerTable(own, table, source.projection(names.groups["projection"]), norm)

    def _per_layer_input(self, names: Parts, activation: Gate, scale: float) -> PerLayerInput | None:
        if not (own := self._description.per_layer_embeddings):
            return None
        self._source.needs(lambda arch: multiply_by_gate_kernels(1, own.width, activation, arch))
        gate = self._source.projection(names.groups["embedding_gate"])
        return PerLayerInput(gate, activation, self._residual(names, "embedding_out", "embedding_output_norm", scale))

    def _residual(self, names: Parts, group: str, output_norm: str, scale: float = 1.0) -> Residual:
        if norm := names.vectors.get(output_norm):
            self._source.needs(lambda arch: add_normed_kernels(self._hidden, arch))
        return Residual(self._source.projection(names.groups[group]), self._norm(norm) if norm else None, scale)

    def _norm(self, vector: Vector) -> Norm:
        return Norm(self._source.vector(vector) + self._description.norm_offset, self._description.norm_eps)


def _gate(description: FeedForwardDescription) -> Gate:
    if description.activation == "clamped":
        return Gate.clamped(description.limit, description.alpha)
    return Gate.SILU if description.activation == "silu" else Gate.GELU
