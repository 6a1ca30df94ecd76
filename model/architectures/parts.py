"""The matrices and vectors that a description calls for, by their names in a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from .description import AttentionDescription, DeltaNetDescription, Description, FeedForwardDescription

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class Matrix:
    name: str  # of its module; for experts, with `*` in place of the expert's number
    shape: tuple[int, int]  # outputs, inputs
    bias: bool = False
    # Only projections are quantized while loading. A router is any small matrix whose outputs steer something.
    role: Literal["projection", "router", "head", "embedding"] = "projection"
    experts: int = 0

    def each_expert(self) -> list["Matrix"]:
        """Itself, if it is dense."""
        return [replace(self, name=self.name.replace("*", str(e)), experts=0) for e in range(self.experts)] or [self]


@dataclass(frozen=True)
class Vector:
    name: str
    length: int
    stored_shape: tuple[int, ...] | None = None  # if it is stored with several axes. It is read flat.


@dataclass(frozen=True)
class Parts:
    """Those of a layer, or of the per-layer embeddings, by their use."""

    groups: dict[str, tuple[Matrix, ...]] = field(default_factory=dict)  # of matrices that share an input
    vectors: dict[str, Vector] = field(default_factory=dict)

    def __or__(self, other: "Parts") -> "Parts":
        return Parts(self.groups | other.groups, self.vectors | other.vectors)


def embedding(description: Description) -> Matrix:
    return Matrix(EMBEDDING, (description.vocab_size, description.hidden_size), role="embedding")


def head(description: Description) -> Matrix:
    return Matrix(HEAD, (description.vocab_size, description.hidden_size), role="head")


def final_norm(description: Description) -> Vector:
    return Vector("model.norm.weight", description.hidden_size)


def per_layer_embeddings(description: Description) -> Parts:
    """What makes the embeddings of all layers at once, if the model has them."""
    if not (own := description.per_layer_embeddings):
        return Parts()
    width = len(description.layers) * own.width
    table = Matrix("model.embed_tokens_per_layer", (own.vocab_size, width), role="embedding")
    projection = Matrix("model.per_layer_model_projection", (width, description.hidden_size))
    norm = Vector("model.per_layer_projection_norm.weight", own.width)
    return Parts({"table": (table,), "projection": (projection,)}, {"norm": norm})


def layer(description: Description, index: int) -> Parts:
    prefix, hidden, attention = f"model.layers.{index}", description.hidden_size, description.layers[index].attention
    # Without output norms, "post_attention" names the feed-forward's input norm.
    norms = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
    if description.output_norms:
        norms |= {
            "attention_output_norm": "post_attention_layernorm",
            "feed_forward_norm": "pre_feedforward_layernorm",
            "feed_forward_output_norm": "post_feedforward_layernorm",
        }
    parts = Parts(vectors=_norms(prefix, hidden, norms))
    if isinstance(attention, DeltaNetDescription):
        parts |= _delta_net(f"{prefix}.linear_attn", hidden, attention)
    else:
        parts |= _attention(f"{prefix}.self_attn", hidden, attention)
    parts |= _feed_forward(prefix, hidden, description.layers[index].feed_forward)
    if own := description.per_layer_embeddings:
        gate = Matrix(f"{prefix}.per_layer_input_gate", (own.width, hidden))
        out = Matrix(f"{prefix}.per_layer_projection", (hidden, own.width))
        norm = _norms(prefix, hidden, {"embedding_output_norm": "post_per_layer_input_norm"})
        parts |= Parts({"embedding_gate": (gate,), "embedding_out": (out,)}, norm)
    if description.layer_scalars:
        parts |= Parts(vectors={"scalar": Vector(f"{prefix}.layer_scalar", 1)})
    return parts


def layers(description: Description) -> Iterator[Parts]:
    return (layer(description, index) for index in range(len(description.layers)))


def groups(description: Description) -> list[tuple[Matrix, ...]]:
    """All matrices but the embedding and the head, those that share an input together."""
    inner = (*layers(description), per_layer_embeddings(description))
    return [group for parts in inner for group in parts.groups.values()]


def matrices(description: Description) -> list[Matrix]:
    """All of them. The head is listed even where it is tied."""
    return [embedding(description), head(description), *(matrix for group in groups(description) for matrix in group)]


def vectors(description: Description) -> list[Vector]:
    inner = (*layers(description), per_layer_embeddings(description))
    return [final_norm(description), *(vector for parts in inner for vector in parts.vectors.values())]


def _norms(prefix: str, length: int, names: dict[str, str]) -> dict[str, Vector]:
    return {use: Vector(f"{prefix}.{name}.weight", length) for use, name in names.items()}


def _attention(prefix: str, hidden: int, attention: AttentionDescription) -> Parts:
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    widths = {"q": attention.heads * attention.query_step}
    if attention.kv_source is None:
        widths |= {"k": keys} if attention.values_from_keys else {"k": keys, "v": keys}
    normed = [f"{x}_norm" for x in "qk" if attention.qk_norm and x in widths]
    vectors = _norms(prefix, attention.head_dim, {name: name for name in normed})
    if attention.sinks:
        vectors["sinks"] = Vector(f"{prefix}.sinks", attention.heads)
    qkv = tuple(Matrix(f"{prefix}.{x}_proj", (n, hidden), attention.qkv_bias) for x, n in widths.items())
    return Parts({"qkv": qkv, "out": (Matrix(f"{prefix}.o_proj", (hidden, queries), attention.out_bias),)}, vectors)


def _delta_net(prefix: str, hidden: int, net: DeltaNetDescription) -> Parts:
    heads, values = net.value_heads, net.value_heads * net.head_dim
    wide, gates = {"qkv": net.channels, "z": values}, {"b": heads, "a": heads}
    if net.interleaved:
        wide, gates = {"qkvz": net.channels + values}, {"ba": 2 * heads}
    inputs = [Matrix(f"{prefix}.in_proj_{name}", (n, hidden)) for name, n in wide.items()]
    inputs += [Matrix(f"{prefix}.in_proj_{name}", (n, hidden), role="router") for name, n in gates.items()]
    vectors = {
        "taps": Vector(f"{prefix}.conv1d.weight", net.channels * net.taps, (net.channels, 1, net.taps)),
        "log_rates": Vector(f"{prefix}.A_log", heads),
        "dt_biases": Vector(f"{prefix}.dt_bias", heads),
        "head_norm": Vector(f"{prefix}.norm.weight", net.head_dim),
    }
    return Parts({"qkv": tuple(inputs), "out": (Matrix(f"{prefix}.out_proj", (hidden, values)),)}, vectors)


def _feed_forward(prefix: str, hidden: int, mlp: FeedForwardDescription) -> Parts:
    def projections(use: str, module: str, width: int, experts: int = 0) -> dict[str, tuple[Matrix, ...]]:
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        gate, up, down = (Matrix(f"{module}.{x}_proj", shape, mlp.bias, experts=experts) for x, shape in shapes.items())
        return {f"{use}gate_up": (gate, up), f"{use}down": (down,)}

    if not (routing := mlp.routing):
        return Parts(projections("", f"{prefix}.mlp", mlp.width))
    module = f"{prefix}.{routing.module}"
    parts = Parts({"router": (Matrix(module + routing.router, (routing.experts, hidden), mlp.bias, "router"),)})
    parts |= Parts(projections("expert_", f"{module}experts.*", mlp.width, routing.experts))
    if mlp.shared and mlp.shared.kind == "gated":
        gate = Matrix(f"{module}shared_expert_gate", (1, hidden), role="router")
        parts |= Parts(projections("", f"{module}shared_expert", mlp.shared.width) | {"shared_gate": (gate,)})
    elif mlp.shared:
        norms = {
            "routed_norm": "pre_feedforward_layernorm_2",
            "shared_output_norm": "post_feedforward_layernorm_1",
            "routed_output_norm": "post_feedforward_layernorm_2",
        }
        vectors = _norms(prefix, hidden, norms) | {"router_norm": Vector(f"{module}router.scale", hidden)}
        parts |= Parts(projections("", f"{prefix}.mlp", mlp.shared.width), vectors)
    if routing.scaled:
        parts |= Parts(vectors={"expert_scales": Vector(f"{module}router.per_expert_scale", routing.experts)})
    return parts
