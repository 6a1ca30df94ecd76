"""The libraries that plans are timed against: cuBLAS in BF16, and Humming in the 4-bit formats."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from mirgemm.profiling.gemm.operands import BF16_TOLERANCE
from mirgemm.profiling.timing import Call, copies_to_miss_l2


class Peer(Protocol):
    """A library's own form of a weight."""

    tolerance: ClassVar[float]  # of its product, against that of the unquantized weight

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        """The product, once on each of enough copies of the weight to miss L2."""


class Cublas:
    tolerance: ClassVar[float] = BF16_TOLERANCE

    def __init__(self, dense: Tensor) -> None:
        self._copies = [dense.clone() for _ in range(copies_to_miss_l2(dense.nbytes, dense.device))]

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        return [partial(torch.mm, x, weight.T, out=out) for weight in self._copies]


class Humming:
    """Left alone, Humming compiles some thirty kernels a layer. This compiles its choice for each token count."""

    tolerance: ClassVar[float] = 0.2  # it quantizes the weight itself, and 4 bits cost about 0.1

    SCHEMES: ClassVar[dict[str, dict[str, Any]]] = {
        "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
        "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
        "int4": {"dtype": "uint4", "has_zero_point": True},
        "int4-sym": {"dtype": "uint4"},
    }

    def __init__(self, dense: Tensor, format: str, group_size: int) -> None:
        from humming.layer import HummingLayer

        self._device = dense.device
        with self._device:
            self._layer = HummingLayer(
                *dense.shape,
                weight_config=self.SCHEMES[format] | {"group_size": group_size},
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                torch_dtype=torch.bfloat16,
            )
        self._layer.load_from_unquantized(dense)
        self._layer.transform()

    @staticmethod
    def compile_together(peers: Iterable["Humming"], token_counts: Sequence[int]) -> None:
        """Fills Humming's cache on all cores. A kernel that fails here fails again, in the open, when it is called."""
        with ThreadPoolExecutor() as pool:
            for peer in peers:
                for tokens in token_counts:
                    pool.submit(peer._compile, tokens)

    def _compile(self, tokens: int) -> None:
        from humming.kernel.humming import HummingKernel

        torch.cuda.set_device(self._device)  # this is a new thread
        HummingKernel.prepare_kernels(self._layer.humming_config.to_str(), None, self._tuning(tokens))

    def _tuning(self, tokens: int) -> str:
        from humming.tune import get_heuristics_config

        return json.dumps(get_heuristics_config(self._layer.humming_config, shape_m=tokens))

    @cached_property
    def _copies(self) -> list[dict[str, Tensor]]:
        tensors = dict(self._layer.named_parameters())
        count = copies_to_miss_l2(sum(tensor.nbytes for tensor in tensors.values()), self._device)
        return [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count)]

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        from humming.forward import humming_forward

        shared = {"outputs": out, "locks": self._layer.locks, "tuning_config": self._tuning(len(x))}
        return [partial(humming_forward, self._layer.humming_config, x, **shared, **copy) for copy in self._copies]
