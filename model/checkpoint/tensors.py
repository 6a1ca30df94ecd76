"""A checkpoint's tensors by the text model's own names, checked as they are looked at and read."""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from cutlass_plans.weights import decode_e8m0

from ..errors import CheckpointError
from .source import Header, TensorSource

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SCALE_TYPES = (*FLOATS, torch.float8_e8m0fnu)
SCALAR = ((), (1,), (1, 1))

Shape = Sequence[int | None]  # None is any size but 0

# Multimodal wrappers nest the text model, in two ways, and a model saved without its head has no prefix at all.
_PREFIX = re.compile(r"^(language_model\.model\.|model\.language_model\.|)(?=embed_tokens|per_layer_|layers\.|norm\.)")


def own_name(stored: str) -> str:
    return _PREFIX.sub("model.", stored).removeprefix("language_model.")


def spellings(own: str) -> list[str]:
    """The names under which a module may be stored."""
    return [own, f"language_model.{own}", own.replace("model.", "model.language_model.", 1)]


class Tensors:
    def __init__(self, source: TensorSource) -> None:
        self.source = source
        self.stored_names = {own_name(name): name for name in source.headers}
        self._sorted = sorted(self.stored_names)

    def __contains__(self, name: str) -> bool:
        return name in self.stored_names

    def under(self, module: str) -> list[str]:
        first, end = (bisect_left(self._sorted, module + mark) for mark in "./")  # "/" follows "." in ASCII
        return [name[len(module) + 1 :] for name in self._sorted[first:end]]

    def header(self, name: str) -> Header:
        if name not in self:
            raise CheckpointError(f"The tensor {name} is missing from the checkpoint")
        return self.source.headers[self.stored_names[name]]

    def refuse(self, name: str, fault: str) -> NoReturn:
        raise CheckpointError(f"The tensor {self.stored_names.get(name, name)} {fault}")

    def expect(self, name: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Header:
        header = self.header(name)
        if header.dtype not in dtypes or not any(_fits(header.shape, shape) for shape in shapes):
            types = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            sizes = str(list(shapes[0])).replace("None", "any")
            self.refuse(name, f"is {header}; config.json and the format call for {types} {sizes}")
        return header

    def read_unchecked(self, name: str, device: torch.device) -> Tensor:
        return self.source.read(self.stored_names[name], device)

    def read(self, name: str, device: torch.device) -> Tensor:
        """Refuses NaN and infinity. The checks reduce, so that they need no memory beside a large tensor."""
        tensor = self.read_unchecked(name, device)
        if tensor.dtype == torch.float8_e4m3fn:  # its NaNs, 0x7F and 0xFF, are the largest int8 and the largest uint8
            finite = int(tensor.view(torch.int8).max()) != 0x7F and int(tensor.view(torch.uint8).max()) != 0xFF
        else:
            finite = not tensor.is_floating_point() or all(map(math.isfinite, torch.aminmax(tensor)))
        if not finite:
            self.refuse(name, "holds NaN or infinity")
        return tensor

    def read_e8m0(self, name: str, device: torch.device) -> Tensor:
        exponents = self.read_unchecked(name, device).view(torch.uint8)
        if exponents.max() == 255:
            self.refuse(name, "holds 255, which is NaN in E8M0")
        return exponents

    def read_scales(self, name: str, device: torch.device) -> Tensor:
        """Of any of `SCALE_TYPES`, as float32."""
        is_float = self.header(name).dtype in FLOATS
        return self.read(name, device).float() if is_float else decode_e8m0(self.read_e8m0(name, device))

    def check_tensor_scale(self, name: str, scale: float, codes: Tensor) -> None:
        """A scale of zero is right only for a layer of zeros, and would silence any other."""
        if not math.isfinite(scale) or (not scale and codes.view(torch.uint8).any()):
            self.refuse(name, "is zero, NaN or infinite")


@dataclass(frozen=True)
class Module:
    """The tensors of one linear layer, by their last names. It notes which ones a reader has accounted for."""

    tensors: Tensors
    name: str
    shape: tuple[int, int]
    known: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return self.path(key) in self.tensors

    def path(self, key: str) -> str:
        return f"{self.name}.{key}"

    def dtype(self, key: str) -> torch.dtype | str:
        return self.tensors.header(self.path(key)).dtype

    def expect(self, key: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Header:
        self.known.add(key)
        return self.tensors.expect(self.path(key), dtypes, *shapes)

    def optional(self, key: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> bool:
        return key in self and bool(self.expect(key, dtypes, *shapes))

    def read(self, key: str, device: torch.device) -> Tensor:
        return self.tensors.read(self.path(key), device)

    def refuse(self, key: str, fault: str) -> NoReturn:
        self.tensors.refuse(self.path(key), fault)


def _fits(found: tuple[int, ...], shape: Shape) -> bool:
    return len(found) == len(shape) and all(a > 0 and b in (a, None) for a, b in zip(found, shape, strict=True))
