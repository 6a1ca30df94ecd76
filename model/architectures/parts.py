"""The matrices and vectors that a description calls for, by their names in a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .description import Description

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class Matrix:
    name: str  # of its module; for experts, with `*` in place of the expert's number
    shape: tuple[int, int]  # outputs, inputs
    bias: bool = False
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
class LayerParts:
    qkv: tuple[Matrix, ...]
    out: Matrix
    gate_up: tuple[Matrix, Matrix]
    down: Matrix
    router: Matrix | None
    vectors: dict[str, Vector]  # by their use

    @property
    def products(self) -> list[tuple[Matrix, ...]]:
        """The matrices, those that share an input together."""
        return [self.qkv, (self.out,), *([(self.router,)] if self.router else []), self.gate_up, (self.down,)]


def embedding(description: Description) -> Matrix:
    return Matrix(EMBEDDING, (description.vocab_size, description.hidden_size), role="embedding")


def head(description: Description) -> Matrix:
    return Matrix(HEAD, (description.vocab_size, description.hidden_size), role="head")


def final_norm(description: Description) -> Vector:
    return Vector("model.norm.weight", description.hidden_size)


def layer(description: Description, index: int) -> LayerParts:
    prefix, hidden = f"model.layers.{index}", description.hidden_size
    attention, mlp = description.layers[index].attention, description.layers[index].feed_forward
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    widths = {"q": queries, "k": keys} | ({} if attention.values_from_keys else {"v": keys})
    experts = mlp.routing.experts if mlp.routing else 0

    def feed_forward(name: str, shape: tuple[int, int]) -> Matrix:
        return Matrix(f"{prefix}.mlp.{'experts.*.' if experts else ''}{name}_proj", shape, mlp.bias, experts=experts)

    # Without output norms, "post_attention" names the feed-forward's input norm.
    norms = {"attention_norm": "input", "feed_forward_norm": "post_attention"}
    if description.output_norms:
        norms |= {
            "attention_output_norm": "post_attention",
            "feed_forward_norm": "pre_feedforward",
            "feed_forward_output_norm": "post_feedforward",
        }
    vectors = {use: Vector(f"{prefix}.{name}_layernorm.weight", hidden) for use, name in norms.items()}
    if attention.qk_norm:
        vectors |= {use: Vector(f"{prefix}.self_attn.{use}.weight", attention.head_dim) for use in ("q_norm", "k_norm")}
    if attention.sinks:
        vectors["sinks"] = Vector(f"{prefix}.self_attn.sinks", attention.heads)
    if description.layer_scalars:
        vectors["scalar"] = Vector(f"{prefix}.layer_scalar", 1)
    router = None
    if mlp.routing:
        router = Matrix(f"{prefix}.mlp.{mlp.routing.router}", (experts, hidden), mlp.bias, "router")

    return LayerParts(
        qkv=tuple(Matrix(f"{prefix}.self_attn.{x}_proj", (n, hidden), attention.qkv_bias) for x, n in widths.items()),
        out=Matrix(f"{prefix}.self_attn.o_proj", (hidden, queries), attention.out_bias),
        gate_up=(feed_forward("gate", (mlp.width, hidden)), feed_forward("up", (mlp.width, hidden))),
        down=feed_forward("down", (hidden, mlp.width)),
        router=router,
        vectors=vectors,
    )


def layers(description: Description) -> Iterator[LayerParts]:
    return (layer(description, index) for index in range(len(description.layers)))


def matrices(description: Description) -> list[Matrix]:
    """All of them. The head is listed even where it is tied."""
    inner = (matrix for parts in layers(description) for product in parts.products for matrix in product)
    return [embedding(description), head(description), *inner]


def vectors(description: Description) -> list[Vector]:
    return [final_norm(description), *(vector for parts in layers(description) for vector in parts.vectors.values())]
