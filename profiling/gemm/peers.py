"""The libraries that plans are timed against: cuBLAS in BF16, and Humming in the 4-bit formats."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from mirgemm.profiling.timing import Call, copies_to_miss_l2


class Peer(Protocol):
    """A library's own form of a weight."""

    tolerance: ClassVar[float]  # of its product, against that of the unquantized weight

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        """The product, once on each of enough copies of the weight to miss L2."""


class Cublas:
    tolerance: ClassVar[float] = 1e-2

    def __init__(self, dense: Tensor) -> None:
        self._dense = dense

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        copies = copies_to_miss_l2(self._dense.nbytes, x.device)
        return [partial(torch.mm, x, self._dense.clone().T, out=out) for _ in range(copies)]


class Humming:
    """Left alone, Humming compiles some thirty kernels a layer. This takes from its table those that are needed."""

    tolerance: ClassVar[float] = 0.2  # it quantizes the weight itself, and 4 bits cost about 0.1

    SCHEMES: ClassVar[dict[str, dict[str, Any]]] = {
        "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
        "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
        "int4": {"dtype": "uint4", "has_zero_point": True},
    }

    def __init__(self, dense: Tensor, format: str, group_size: int, token_counts: Sequence[int]) -> None:
        from humming.kernel.humming import HummingKernel
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        torch.cuda.set_device(dense.device)  # this may be a new thread
        layer = HummingLayer(
            *dense.shape,
            weight_config=self.SCHEMES[format] | {"group_size": group_size},
            pad_n_to_multiple=256,  # as vLLM pads it
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        ).to(dense.device)
        layer.load_from_unquantized(dense)
        layer.transform()
        table = get_heuristics_config(layer.humming_config)  # rows of (above, up to, kernel), by token count
        self._tuning = json.dumps([row for row in table if any(row[0] < count <= row[1] for count in token_counts)])
        HummingKernel.prepare_kernels(layer.humming_config.to_str(), None, self._tuning)
        self._layer = layer

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        from humming.forward import humming_forward

        layer = self._layer
        tensors = dict(layer.named_parameters())
        forward = partial(
            humming_forward, layer.humming_config, x, outputs=out, locks=layer.locks, tuning_config=self._tuning
        )
        copies = copies_to_miss_l2(sum(tensor.nbytes for tensor in tensors.values()), x.device)
        return [partial(forward, **{name: tensor.clone() for name, tensor in tensors.items()}) for _ in range(copies)]
