"""Experts that share a tensor: gpt-oss's, and those that transformers 5 keeps fused."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from .fp8 import FP8, FP8_BLOCK, Block, block_grid, with_block_scales
from .reader import PLAIN, Linear, Reader, Scheme, as_bfloat16
from .source import Header
from .tensors import FLOATS, SCALAR, SCALE_TYPES, Shape, Tensors

_MXFP4 = Scheme(Encoding("mxfp4"))


class GptOss(Reader):
    """`quant_method: mxfp4`, which quantizes stacked experts and nothing else."""

    quantizer = "gpt-oss"

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return [_MXFP4] if ".experts." in matrix.name else []


class Stack:
    """The tensors of one fused group of a layer's experts: gate and up, or down. Their names share a stem.

    In gpt-oss's layout gate and up alternate, and tensors are [experts, K, N] unless they are MXFP4. In the other, up
    follows gate, and they are [experts, N, K] or, as Qwen3-VL was published, [experts, K, N].
    """

    def __init__(self, tensors: Tensors, matrices: Sequence[Matrix], reader: Reader, gpt_oss: bool) -> None:
        self._tensors, self._matrices, self._reader, self._gpt_oss = tensors, matrices, reader, gpt_oss
        self._module = matrices[0].name.partition(".*.")[0]
        self._stem = f"{self._module}.{'gate_up' if len(matrices) == 2 else 'down'}_proj"
        self._experts, self._shape = matrices[0].experts, (len(matrices) * matrices[0].shape[0], matrices[0].shape[1])
        self._known: set[str] = set()

    @property
    def is_used(self) -> bool:
        """Some quantizers split gpt-oss's experts into linear layers."""
        return self._has("") or (self._gpt_oss and not self._tensors.under(f"{self._module}.0"))

    def scheme(self) -> Scheme:
        """Checks the headers."""
        if self._matrices[0].bias:
            self._expect("_bias", FLOATS, (self._experts, self._shape[0]))
        scheme = {"mxfp4": self._mxfp4_scheme, "nvfp4": self._nvfp4_scheme, "fp8": self._fp8_scheme}.get(
            self._format, self._plain_scheme
        )()
        for name in (f"{self._module}.{key}" for key in self._tensors.under(self._module)):
            if name.startswith(self._stem) and name not in self._known:
                self._tensors.refuse(name, "is unknown, and skipping it could change the model")
        return scheme

    def read(self, device: torch.device) -> Iterator[list[Linear]]:
        """Views, for each expert."""
        count, n = len(self._matrices), self._matrices[0].shape[0]
        biases = self._tensors.read(f"{self._stem}_bias", device) if self._matrices[0].bias else None
        read = {"mxfp4": self._mxfp4, "nvfp4": self._nvfp4, "fp8": self._fp8}.get(self._format, self._plain)
        parts = [slice(i, None, count) if self._gpt_oss else slice(i * n, (i + 1) * n) for i in range(count)]
        for e, weight in enumerate(read(device)):
            yield [(weight.rows(rows), None if biases is None else biases[e, rows]) for rows in parts]

    def _plain_scheme(self) -> Scheme:
        self._expect("", FLOATS, self._stored(*self._shape))
        return PLAIN

    def _plain(self, device: torch.device) -> Iterator[Weight]:
        return map(Weight.dense, self._by_output(as_bfloat16(self._tensors.read(self._stem, device))))

    def _mxfp4_scheme(self) -> Scheme:
        shape = (self._experts, self._shape[0], self._groups("_blocks", 32))
        self._expect("_blocks", [torch.uint8], (*shape, 16))
        self._expect("_scales", [torch.uint8, torch.float8_e8m0fnu], shape)
        return _MXFP4

    def _mxfp4(self, device: torch.device) -> Iterator[Weight]:
        blocks = self._tensors.read(f"{self._stem}_blocks", device).flatten(2)
        return map(partial(Weight, "mxfp4"), blocks, self._tensors.read_e8m0(f"{self._stem}_scales", device))

    def _nvfp4_scheme(self) -> Scheme:
        """As Model Optimizer writes it."""
        n, k = self._shape
        self._expect("", [torch.uint8], self._stored(n, k // 2))
        self._expect("_weight_scale", [torch.float8_e4m3fn], self._stored(n, self._groups("", 16)))
        self._expect("_weight_scale_2", FLOATS, *self._scalars)
        return Scheme(Encoding("nvfp4"), fp4_inputs=self._optional_scalars("_input_scale"))

    def _nvfp4(self, device: torch.device) -> Iterator[Weight]:
        codes, scales = (self._by_output(self._tensors.read(self._stem + s, device)) for s in ("", "_weight_scale"))
        inputs = self._read_scalars("_input_scale") if self._has("_input_scale") else [None] * self._experts
        for e, row_scale in enumerate(self._tensor_scales("_weight_scale_2", codes)):
            yield Weight(
                "nvfp4", codes[e].contiguous(), scales[e].contiguous(), row_scale=row_scale, input_scale=inputs[e]
            )

    def _fp8_scheme(self) -> Scheme:
        self._expect("", [torch.float8_e4m3fn], self._stored(*self._shape))
        for suffix in ("_input_scale", "_activation_scale"):  # the activations stay BF16
            self._optional_scalars(suffix)
        by_row = (self._experts, self._shape[0])
        header = self._expect(self._fp8_scale, SCALE_TYPES, *self._block_shapes, by_row, *self._scalars)
        return FP8_BLOCK if header.shape in self._block_shapes else FP8

    def _fp8(self, device: torch.device) -> Iterator[Weight]:
        codes = self._by_output(self._tensors.read(self._stem, device))
        scales = self._tensors.read_scales(self._stem + self._fp8_scale, device)
        if block := self._block_shapes.get(tuple(scales.shape)):
            return map(partial(with_block_scales, block=block), codes, self._by_output(scales))
        row_scales = scales if scales.numel() > self._experts else self._tensor_scales(self._fp8_scale, codes)
        return (Weight("fp8", own, row_scale=scale) for own, scale in zip(codes, row_scales, strict=True))

    @property
    def _format(self) -> str:
        if self._has(""):
            dtype = self._tensors.header(self._stem).dtype
            return "nvfp4" if dtype == torch.uint8 else "fp8" if dtype == torch.float8_e4m3fn else "bf16"
        return "mxfp4" if self._has("_blocks") or _MXFP4 in self._reader.possible(self._matrices[0]) else "bf16"

    @property
    def _fp8_scale(self) -> str:
        return "_weight_scale" if self._has("_weight_scale") else "_scale_inv"

    @property
    def _block_shapes(self) -> dict[tuple[int, ...], Block]:
        return {self._stored(*block_grid(self._shape, block)): block for block in self._reader.fp8_blocks}

    @property
    def _scalars(self) -> tuple[Shape, ...]:
        """The shapes of one number for all experts, or for each."""
        return (*SCALAR, (self._experts,), (self._experts, 1, 1))

    @cached_property
    def is_transposed(self) -> bool:
        """A square tensor cannot tell, but gate_up and down are never both square, and they agree."""
        first, tensors = self._matrices[0], self._tensors
        width, hidden = first.shape if len(self._matrices) == 2 else first.shape[::-1]
        name, outputs = ("down_proj", hidden) if width != hidden else ("gate_up_proj", 2 * width)
        name = f"{self._module}.{name}"
        return self._gpt_oss or (name in tensors and tensors.header(name).shape[1:2] != (outputs,))

    def _stored(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return (self._experts, inputs, outputs) if self.is_transposed else (self._experts, outputs, inputs)

    def _by_output(self, stored: Tensor) -> Tensor:
        return stored.mT if self.is_transposed else stored

    def _has(self, suffix: str) -> bool:
        return self._stem + suffix in self._tensors

    def _expect(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Header:
        self._known.add(self._stem + suffix)
        return self._tensors.expect(self._stem + suffix, dtypes, *shapes)

    def _optional_scalars(self, suffix: str) -> bool:
        return self._has(suffix) and bool(self._expect(suffix, FLOATS, *self._scalars))

    def _read_scalars(self, suffix: str) -> Sequence[float | None]:
        values = self._tensors.read_unchecked(self._stem + suffix, torch.device("cpu"))
        return values.float().flatten().expand(self._experts).tolist()

    def _tensor_scales(self, suffix: str, codes: Tensor) -> Tensor:
        """Float32 [experts, 1]."""
        scales = self._tensors.read_scales(self._stem + suffix, codes.device).flatten().expand(self._experts)
        for scale, own in zip(scales.tolist(), codes, strict=True):
            self._tensors.check_tensor_scale(self._stem + suffix, scale, own)
        return scales[:, None]

    def _groups(self, suffix: str, group: int) -> int:
        if (k := self._shape[1]) % group:
            self._tensors.refuse(self._stem + suffix, f"cannot hold {k} inputs; it needs a multiple of {group}")
        return k // group
