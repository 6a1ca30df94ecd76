"""What sets one architecture apart from another, as data. The one decoder is built from it."""

from dataclasses import dataclass, field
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
    router: str  # the router's name under `mlp`
    stacked: bool = False  # all experts are stored in one tensor, with gate and up interleaved


@dataclass(frozen=True)
class FeedForwardDescription:
    width: int
    activation: Literal["silu", "gelu", "clamped"]  # GELU is the tanh form
    bias: bool = False  # on every projection, and on the router
    routing: Routing | None = None
    limit: float = 0.0  # this and alpha belong to the clamped activation
    alpha: float = 0.0


@dataclass(frozen=True)
class LayerDescription:
    attention: AttentionDescription
    feed_forward: FeedForwardDescription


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

    @property
    def kv_bytes_per_token(self) -> int:
        """BF16 keys and values of all layers, for a token that every window still holds."""
        return sum(2 * 2 * layer.attention.kv_heads * layer.attention.head_dim for layer in self.layers)
