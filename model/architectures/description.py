"""What sets one architecture apart from another, as data. The one decoder is built from it."""

from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """With P frequencies, features i and i + P of a head turn by position * frequencies[i]; those from 2P on stay.

    Partial RoPE has fewer frequencies than half a head. Proportional RoPE has zeros among them.
    """

    frequencies: tuple[float, ...] = field(repr=False)
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class QueryScaling:
    """Queries are multiplied by 1 + beta * ln(1 + position // period), which sharpens attention in long contexts."""

    beta: float
    period: int


@dataclass(frozen=True)
class AttentionDescription:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    rope: Rope
    window: int | None = None  # includes the current token
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False  # an RMSNorm with no weight
    values_from_keys: bool = False  # no V projection: V is the K projection's output, before K's norm and RoPE
    sinks: bool = False
    gated: bool = False  # in the Q projection each head's query is followed by a gate, whose sigmoid scales its output
    query_scaling: QueryScaling | None = None
    kv_source: int | None = None  # an earlier layer whose keys and values this one reads, having none of its own
    causal: bool = True  # else a row also sees the later rows of its sequence, as in a drafter's block
    fp8_cache: bool = False  # its pages hold E4M3. An option sets this, and no config.

    @property
    def query_step(self) -> int:
        """From one head's query to the next one's, in the output of the Q projection."""
        return (1 + self.gated) * self.head_dim


@dataclass(frozen=True)
class DeltaNetDescription:
    """Gated DeltaNet, which keeps a state of fixed size in place of keys and values."""

    key_heads: int
    value_heads: int  # a multiple of key_heads
    head_dim: int  # of queries, keys and values alike
    taps: int  # of the causal convolution, the current token included
    interleaved: bool = False  # two projections, not four: [q, k, v, z] and [b, a], each ordered by key head

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, then all keys, then all values."""
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    @property
    def state_bytes(self) -> int:
        """A float32 matrix for each value head, then the convolution's latest inputs in BF16."""
        return 4 * self.value_heads * self.head_dim**2 + 2 * self.taps * self.channels


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    renormalize: bool  # the softmax is over the chosen experts, not over all
    router: str  # the router's name under `module`
    stacked: bool = False  # all experts are stored in one tensor, with gate and up interleaved
    module: str = "mlp."  # where a layer keeps its router and its experts
    scaled: bool = False  # each expert has a stored number that multiplies its weight


@dataclass(frozen=True)
class SharedExpert:
    """A dense feed-forward that every token takes beside its routed experts.

    Qwen's is "gated": a sigmoid of the input scales it. Gemma's is "normed": it, the router and the routed experts each
    have their own norm of the input, and both outputs are normed before they are added.
    """

    width: int
    kind: Literal["gated", "normed"]


@dataclass(frozen=True)
class FeedForwardDescription:
    width: int
    activation: Literal["silu", "gelu", "clamped"]  # GELU is the tanh form
    bias: bool = False  # on every projection, and on the router
    routing: Routing | None = None
    limit: float = 0.0  # this and alpha belong to the clamped activation
    alpha: float = 0.0
    shared: SharedExpert | None = None


@dataclass(frozen=True)
class LayerDescription:
    attention: AttentionDescription | DeltaNetDescription
    feed_forward: FeedForwardDescription


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Each layer ends by gating, projecting and adding an embedding of the token that is the layer's own."""

    vocab_size: int
    width: int
    scale: float  # multiplies the table's rows


@dataclass(frozen=True)
class Description:
    model_type: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerDescription, ...] = field(repr=False)
    norm_eps: float
    tied_embeddings: bool
    norm_offset: float = 0.0  # added to every stored norm weight
    output_norms: bool = False  # attention's and the feed-forward's outputs are normed before they join the residual
    layer_scalars: bool = False  # each layer ends by multiplying the hidden state by a stored number
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    per_layer_embeddings: PerLayerEmbeddings | None = None

    def with_cache(self, fp8: bool) -> "Description":
        layers = (
            replace(layer, attention=replace(layer.attention, fp8_cache=fp8))
            if isinstance(layer.attention, AttentionDescription)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    @property
    def kv_bytes_per_token(self) -> int:
        """The keys and values of all layers, for a token that every window still holds."""
        attentions = (layer.attention for layer in self.layers if isinstance(layer.attention, AttentionDescription))
        owners = (each for each in attentions if each.kv_source is None)
        return sum(2 * each.kv_heads * each.head_dim * (1 if each.fp8_cache else 2) for each in owners)

    @property
    def state_bytes(self) -> int:
        """The recurrent states of all layers, for one sequence."""
        attentions = (layer.attention for layer in self.layers)
        return sum(each.state_bytes for each in attentions if isinstance(each, DeltaNetDescription))

    @property
    def activation_width(self) -> int:
        """About the most BF16 values that a forward pass holds at once for each of its rows."""
        hidden, widths = self.hidden_size, []
        for layer in self.layers:
            attention, mlp = layer.attention, layer.feed_forward
            if isinstance(attention, DeltaNetDescription):
                widths.append(2 * attention.channels + 3 * attention.value_heads * attention.head_dim)
            else:
                widths.append(2 * (attention.heads * attention.query_step + attention.kv_heads * attention.head_dim))
            shared = mlp.shared.width + 2 * hidden if mlp.shared else 0
            widths.append((mlp.routing.top_k if mlp.routing else 1) * (mlp.width + 3 * hidden) + shared)
        per_layer = len(self.layers) * self.per_layer_embeddings.width if self.per_layer_embeddings else 0
        return 2 * hidden + 2 * per_layer + max(widths)
