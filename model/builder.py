"""The one place that says what a decoder is made of. It runs without the weights, for a spec, and then with them."""

from collections.abc import Callable
from dataclasses import replace

from cutlass_plans.weights import Gate

from .architectures import FeedForwardDescription, parts
from .architectures.parts import Matrix, Vector
from .decoder import Decoder, Layer, page_groups
from .kernels.decode import attention_kernels
from .kernels.heads import Heads
from .kernels.inputs import input_kernel
from .kernels.routing import routing_kernels
from .kernels.rows import Norm, add_normed_kernels, embed_kernels, soft_cap_kernels
from .layers.attention import Attention
from .layers.feed_forward import Experts, FeedForward
from .layers.residual import Residual
from .spec import Source


class Builder:
    """A method for each kind of layer takes its parts from the source, and says which other binaries it `needs`."""

    def __init__(self, source: Source) -> None:
        self._source, self._description = source, source.checkpoint.description
        self._hidden, self._deterministic = self._description.hidden_size, source.options.deterministic

    def decoder(self, after_layer: Callable[[], object] = lambda: None) -> Decoder:
        source, description = self._source, self._description
        groups, places = page_groups(description)
        layers = []
        for index, place in enumerate(places):
            layers.append(Layer(*self._halves(index), *place))
            after_layer()
        # These two come last: they need no repacking, and until then their room serves that of the layers.
        embedding = source.table(source.checkpoint.embedding)
        head, norm = source.head(embedding), self._norm(parts.final_norm(description))
        source.needs(lambda arch: embed_kernels(self._hidden, arch))
        if description.logit_cap:
            source.needs(soft_cap_kernels)
        return Decoder(description, embedding, layers, norm, head, groups, source.weight_bytes, source.formats)

    def _halves(self, index: int) -> tuple[Attention, FeedForward | Experts]:
        attention, feed_forward = self._attention(index), self._feed_forward(index)
        if isinstance(feed_forward, FeedForward):  # which experts follow is not yet known
            out = replace(attention.out, projection=attention.out.projection.followed_by(feed_forward.gate_up))
            attention = replace(attention, out=out)
        return attention, feed_forward

    def _attention(self, index: int) -> Attention:
        names, description = parts.layer(self._description, index), self._description.layers[index].attention
        source, vectors = self._source, names.vectors
        sinks = source.vector(vectors["sinks"]) if description.sinks else None
        q, k = (self._norm(vectors[use]).weight if description.qk_norm else None for use in ("q_norm", "k_norm"))
        heads = Heads.of(description, source.device, sinks, q, k, self._description.norm_eps)
        source.needs(lambda arch: attention_kernels(description, arch, self._deterministic))
        norm, qkv = self._norm(vectors["attention_norm"]), source.projection(names.qkv, norm=True)
        out = self._residual(names.out, vectors.get("attention_output_norm"))
        return Attention(norm, qkv, heads, out, self._deterministic)

    def _feed_forward(self, index: int) -> FeedForward | Experts:
        names, description = parts.layer(self._description, index), self._description.layers[index].feed_forward
        source, vectors, gate = self._source, names.vectors, _gate(description)
        norm = self._norm(vectors["feed_forward_norm"])
        if (routing := description.routing) and names.router:
            source.needs(lambda arch: [input_kernel(self._hidden, arch, norm=True)])
            source.needs(lambda arch: routing_kernels(routing, self._hidden, arch))
            router = source.projection([names.router])
            gate_up = source.projection(names.gate_up, gate, top_k=routing.top_k)
            return Experts(norm, routing, router, gate_up, source.projection([names.down], top_k=routing.top_k))
        scale = source.vector(vectors["scalar"]).item() if "scalar" in vectors else 1.0
        gate_up = source.projection(names.gate_up, gate, norm=True)
        return FeedForward(norm, gate_up, self._residual(names.down, vectors.get("feed_forward_output_norm"), scale))

    def _residual(self, matrix: Matrix, norm: Vector | None, scale: float = 1.0) -> Residual:
        if norm:
            self._source.needs(lambda arch: add_normed_kernels(self._hidden, arch))
        return Residual(self._source.projection([matrix]), self._norm(norm) if norm else None, scale)

    def _norm(self, vector: Vector) -> Norm:
        return Norm(self._source.vector(vector) + self._description.norm_offset, self._description.norm_eps)


def _gate(description: FeedForwardDescription) -> Gate:
    if description.activation == "clamped":
        return Gate.clamped(description.limit, description.alpha)
    return Gate.SILU if description.activation == "silu" else Gate.GELU
