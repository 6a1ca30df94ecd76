"""Experts that share a tensor: gpt-oss's, in MXFP4 or BF16, and those that transformers 5 keeps fused."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from .reader import PLAIN, Linear, Reader, Scheme, as_bfloat16
from .tensors import FLOATS, Tensors

_MXFP4 = Scheme(Encoding("mxfp4"))


class GptOss(Reader):
    """`quant_method: mxfp4`, which quantizes stacked experts and nothing else."""

    quantizer = "gpt-oss"

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return [_MXFP4] if ".experts." in matrix.name else []


class Stack:
    """The tensors of one fused group of a layer's experts: gate and up, or down.

    In gpt-oss's layout gate and up alternate, and plain weights are [experts, K, N]. In the other, up follows gate, and
    they are [experts, N, K] or, as Qwen3-VL was published, [experts, K, N].
    """

    def __init__(self, tensors: Tensors, matrices: Sequence[Matrix], gpt_oss: bool) -> None:
        self._tensors, self._matrices, self._gpt_oss = tensors, matrices, gpt_oss
        self._module = matrices[0].name.partition(".*.")[0]
        self._name = f"{self._module}.{'gate_up' if len(matrices) == 2 else 'down'}_proj"

    @property
    def is_used(self) -> bool:
        """Some quantizers split gpt-oss's experts into linear layers."""
        return self._name in self._tensors or (self._gpt_oss and not self._tensors.under(f"{self._module}.0"))

    @property
    def _is_transposed(self) -> bool:
        """A square tensor cannot tell, but gate_up and down are never both square, and they agree."""
        first, tensors = self._matrices[0], self._tensors
        width, hidden = first.shape if len(self._matrices) == 2 else first.shape[::-1]
        name, shape = ("down_proj", (width, hidden)) if width != hidden else ("gate_up_proj", (hidden, 2 * width))
        name = f"{self._module}.{name}"
        return self._gpt_oss or (name in tensors and tensors.header(name).shape[1:] == shape)

    def scheme(self, quantized: bool) -> Scheme:
        """`quantized` says which tensor to ask for if neither is there."""
        tensors, name, first = self._tensors, self._name, self._matrices[0]
        experts, n, k = first.experts, len(self._matrices) * first.shape[0], first.shape[1]
        known = {f"{name}_bias"} if first.bias else set()
        if first.bias:
            tensors.expect(f"{name}_bias", FLOATS, (experts, n))
        if plain := name in tensors or not (quantized or f"{name}_blocks" in tensors):
            tensors.expect(name, FLOATS, (experts, k, n) if self._is_transposed else (experts, n, k))
        else:
            tensors.expect(f"{name}_blocks", [torch.uint8], (experts, n, k // 32, 16))
            tensors.expect(f"{name}_scales", [torch.uint8, torch.float8_e8m0fnu], (experts, n, k // 32))
            known |= {f"{name}_blocks", f"{name}_scales"}
            if k % 32:
                tensors.refuse(f"{name}_blocks", f"cannot hold {k} inputs; MXFP4 needs a multiple of 32")
        for other in (f"{self._module}.{key}" for key in tensors.under(self._module)):
            if other.startswith(name) and other not in (name, *known):
                tensors.refuse(other, "is unknown, and skipping it could change the model")
        return PLAIN if plain else _MXFP4

    def read(self, device: torch.device) -> Iterator[list[Linear]]:
        """Views, for each expert."""
        tensors, name, count = self._tensors, self._name, len(self._matrices)
        biases = tensors.read(f"{name}_bias", device) if self._matrices[0].bias else None
        if name in tensors:
            dense = as_bfloat16(tensors.read(name, device))
            weights = map(Weight.dense, dense.mT if self._is_transposed else dense)
        else:
            blocks, scales = tensors.read(f"{name}_blocks", device), tensors.read_e8m0(f"{name}_scales", device)
            weights = map(partial(Weight, "mxfp4"), blocks.flatten(2), scales)
        n = self._matrices[0].shape[0]
        parts = [slice(i, None, count) if self._gpt_oss else slice(i * n, (i + 1) * n) for i in range(count)]
        for e, weight in enumerate(weights):
            yield [(weight.rows(rows), None if biases is None else biases[e, rows]) for rows in parts]
