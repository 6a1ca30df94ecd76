"""Multi-token prediction: the one more layer that Qwen3.5's checkpoints have under `mtp.`.

Its row at position p takes the hidden state at p and the token at p + 1, and predicts the token at p + 2.
"""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_plans.weights import QUANTIZABLE

from ..architectures import AttentionDescription
from ..architectures.parts import Matrix, Parts, Vector
from ..batch import Batch
from ..cache import Cache
from ..checkpoint import PLAIN, CheckpointError
from ..decoder import Decoder
from ..kernels.drafting import copy_rows
from ..kernels.inputs import prepare
from ..kernels.rows import Norm, embed
from ..spec import ModelSpec
from .checkpoint import Architecture, DrafterCheckpoint
from .drafter import Drafter, DrafterBuilder, context_of

_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_LEAST_GROUP = 32  # with which every format can be made
_STORED = re.compile(r"(?:.*\.)?mtp\.(.*)")


@dataclass(frozen=True, repr=False)
class Mtp(Drafter):
    is_sequential = True
    lookahead = 2

    embedding_norm: Norm
    hidden_norm: Norm

    def absorb(self, target: Decoder, batch: Batch, cache: Cache, features: Tensor) -> None:
        self._store(self._input(target, batch, features), self.layers[0].attention.norm, batch, cache)

    def forward(self, target: Decoder, batch: Batch, cache: Cache, carried: Tensor, logits: Tensor) -> None:
        (layer,) = self.layers
        hidden = layer.attention(self._input(target, batch, carried), context_of(layer, batch, cache))
        hidden = layer.feed_forward(hidden)
        copy_rows(carried, prepare(hidden, self.norm))
        (self.head or target.head)(hidden, self.norm, dtype=torch.float32, out=logits)

    def _input(self, target: Decoder, batch: Batch, hidden: Tensor) -> Tensor:
        embedded, joined = embed(target.embedding, batch.tokens), hidden.new_empty(len(hidden), 2, hidden.shape[1])
        copy_rows(joined[:, 0], prepare(embedded, self.embedding_norm))
        copy_rows(joined[:, 1], prepare(hidden, self.hidden_norm))
        return self.fc(joined.flatten(1))


def open_mtp(spec: ModelSpec, quantize: str | None) -> DrafterCheckpoint:
    """Every draft reads the whole head. So a BF16 one is copied in the model's format, if `quantize` makes that."""
    target, format = spec.checkpoint, spec.formats.partition("+")[0]
    description, source = target.description, target.tensors.source
    if description.model_type not in _MODEL_TYPES:
        raise CheckpointError(
            f'"mtp" needs the head of {", ".join(_MODEL_TYPES)}, but {target.name} is {description.model_type}'
        )
    names = {f"model.{found[1]}": name for name in source.headers if (found := _STORED.fullmatch(name))}
    if target.has_headers and not names:
        raise CheckpointError(f'"mtp" needs the tensors under mtp., and {target.name} was saved without them')
    if any(name.startswith("model.layers.1.") for name in names):
        raise CheckpointError(f"{target.name} has several layers under mtp.; expected one")

    layer = next(each for each in reversed(description.layers) if isinstance(each.attention, AttentionDescription))
    hidden, name = description.hidden_size, f"The MTP head of {target.name}"
    norms = {use: Vector(f"model.pre_fc_norm_{use}.weight", hidden) for use in ("embedding", "hidden")}
    own = Parts({"fc": (Matrix("model.fc", (hidden, 2 * hidden)),)}, norms)
    alone = replace(description, layers=(layer,), tied_embeddings=False)
    architecture = Architecture(alone, own, taps=(len(description.layers) - 1,), drafts=3, build=_build)
    fits = format in QUANTIZABLE and hidden % _LEAST_GROUP == 0 and target.schemes(target.head) == [PLAIN]
    if fits and not quantize:
        return DrafterCheckpoint(name, architecture, target.reader, source, names, target, format, head_only=True)
    return DrafterCheckpoint(name, architecture, target.reader, source, names, target, quantize)


def _build(builder: DrafterBuilder) -> Mtp:
    return Mtp(**builder.common(), embedding_norm=builder.norm("embedding"), hidden_norm=builder.norm("hidden"))
