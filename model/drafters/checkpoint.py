"""A drafter's tensors under the names of a decoder's, so that the same readers, checks and quantizers serve them."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..architectures import Description, parts
from ..architectures.parts import Matrix, Parts
from ..checkpoint import PLAIN, Checkpoint, CheckpointError, Header, TensorSource
from ..checkpoint.reader import Reader
from ..checkpoint.source import HeadersOnly
from ..checkpoint.tensors import FLOATS
from ..settings import Settings

if TYPE_CHECKING:
    from .drafter import Drafter, DrafterBuilder

Stored = tuple[TensorSource, str]


@dataclass(frozen=True)
class Architecture:
    """What a drafter has beside the layers of its description."""

    description: Description
    own: Parts  # with "head" among its groups if it does not use the target's
    taps: tuple[int, ...]  # the target's layers whose outputs it reads
    drafts: int  # for a round, by default
    build: Callable[["DrafterBuilder"], "Drafter"]


class DrafterCheckpoint(Checkpoint):
    """It has no embedding. If it is to be quantized, it gets a copy of the target's head, which is most of its time."""

    def __init__(
        self,
        name: str,
        architecture: Architecture,
        reader: Reader,
        source: TensorSource,
        names: Mapping[str, str],
        target: Checkpoint,
        quantize: str | None,
        head_only: bool = False,
    ) -> None:
        """`names` are those in `source`, by the names that a decoder would have."""
        self.name, self.folder, self._config, self._schemes = name, None, None, {}
        self.head_only = head_only  # see `Options`
        self.description, self.quantize, self._names = architecture.description, quantize, names
        self.reader = Reader(Settings({})) if quantize and not (names or head_only) else reader
        stored, own = {own: (source, theirs) for own, theirs in names.items()}, architecture.own
        if quantize and "head" not in own.groups and target.schemes(target.head) == [PLAIN]:
            own |= Parts({"head": (parts.head(target.description),)})
            stored |= {f"{parts.HEAD}.weight": _head_of(target)} if names else {}
        if quantize and "head" in own.groups:
            own |= Parts({"head": (replace(*own.groups["head"], role="projection"),)})
        self.architecture = replace(architecture, own=own)
        renamed = _Renamed(stored)
        with self.naming_faults():
            self._attach(HeadersOnly(renamed.headers) if isinstance(source, HeadersOnly) else renamed)
            for vector in own.vectors.values() if names else ():
                self.tensors.expect(vector.name, FLOATS, vector.stored_shape or (vector.length,))

    @property
    def fused_groups(self) -> list[tuple[Matrix, ...]]:
        return [*parts.groups(self.description), *self.architecture.own.groups.values()]

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Says that an error is the drafter's, with its tensors named as they are stored."""
        try:
            yield
        except CheckpointError as error:
            message = re.sub(r"\bmodel\.([\w.]+)", lambda found: self._names.get(found[0], found[1]), str(error))
            raise CheckpointError(f"{self.name}: {message}") from None


class _Renamed:
    def __init__(self, stored: Mapping[str, Stored]) -> None:
        self._stored = stored
        self.headers = {own: source.headers[theirs] for own, (source, theirs) in stored.items()}

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        source, theirs = self._stored[name]
        return source.read(theirs, device)


def _head_of(target: Checkpoint) -> Stored:
    name = f"{target.head.name}.weight"
    if not target.has_headers:
        return HeadersOnly({name: Header(torch.bfloat16, target.head.shape)}), name
    return target.tensors.source, target.tensors.stored_names[name]
