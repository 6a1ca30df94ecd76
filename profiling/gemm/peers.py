"""The libraries that plans are timed against: cuBLAS in BF16 and FP8, and Humming in the 4-bit formats."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from cutlass_plans.weights import largest_group
from mirgemm.profiling.gemm.operands import BF16_TOLERANCE, random_matrix
from mirgemm.profiling.timing import Call, copies_to_miss_l2
from mirgemm.profiling.workloads import Shape


class Peer(Protocol):
    """A library's own form of a weight."""

    tolerance: ClassVar[float]  # of its product, against that of the unquantized weight

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        """The GEMM, once on each of enough copies of the weight to miss L2."""


class Cublas:
    tolerance: ClassVar[float] = BF16_TOLERANCE

    def __init__(self, dense: Tensor) -> None:
        self._copies = [dense.clone() for _ in range(copies_to_miss_l2(dense.nbytes, dense.device))]

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        return [partial(torch.mm, x, weight.T, out=out) for weight in self._copies]


class CublasFp8:
    """With one scale for the weight and one for the input, which is quantized beforehand."""

    tolerance: ClassVar[float] = 0.05  # each of the two roundings to FP8 costs 0.027

    def __init__(self, dense: Tensor) -> None:
        codes, self._scale = _in_fp8(dense)
        self._copies = [codes.clone() for _ in range(copies_to_miss_l2(codes.nbytes, dense.device))]

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        codes, scale = _in_fp8(x)
        multiply = partial(torch._scaled_mm, out_dtype=out.dtype, out=out)
        return [partial(multiply, codes, weight.T, scale, self._scale) for weight in self._copies]


def _in_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale = matrix.abs().amax().float() / torch.finfo(torch.float8_e4m3fn).max
    return (matrix.float() / scale).to(torch.float8_e4m3fn), scale


class Humming:
    """Left alone, Humming compiles some thirty kernels a layer. This compiles its choice for each token count."""

    tolerance: ClassVar[float] = 0.2  # it quantizes the weight itself, and 4 bits cost about 0.1

    SCHEMES: ClassVar[dict[str, dict[str, Any]]] = {
        "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
        "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
        "int4": {"dtype": "uint4", "has_zero_point": True},
        "int4-sym": {"dtype": "uint4"},
    }

    def __init__(self, dense: Tensor, format: str, activations: str = "bf16") -> None:
        """It has no NVFP4 with FP8 inputs, so MXFP4 stands in."""
        self._dense, self._fp8 = dense, activations == "fp8"
        self._format = "mxfp4" if self._fp8 and format == "nvfp4" else format

    @staticmethod
    def is_installed() -> bool:
        return find_spec("humming") is not None

    @staticmethod
    def compile(cases: Iterable[tuple[Shape, str, str]], token_counts: Sequence[int], device: torch.device) -> None:
        """Fills Humming's cache on all cores. What fails here fails again, in the open, when it is called."""
        peers = [Humming(random_matrix(shape, device), *formats) for shape, *formats in cases]
        with ThreadPoolExecutor(initializer=partial(torch.cuda.set_device, device)) as pool:
            for peer in peers:
                with suppress(Exception):
                    config = peer._layer.humming_config
                    for tokens in token_counts:
                        pool.submit(_compile_kernel, config, _tuning(config, tokens))

    def calls(self, x: Tensor, out: Tensor) -> list[Call]:
        from humming.forward import humming_forward

        config = self._layer.humming_config
        shared = {"outputs": out, "locks": self._layer.locks, "tuning_config": _tuning(config, len(x))}
        return [partial(humming_forward, config, x, **shared, **copy) for copy in self._copies]

    @cached_property
    def _layer(self) -> Any:
        from humming.layer import HummingLayer

        n, k = self._dense.shape
        group_size = largest_group(self._format.removesuffix("-sym"), [k])
        with self._dense.device:
            layer = HummingLayer(
                n,
                k,
                weight_config=self.SCHEMES[self._format] | {"group_size": group_size},
                input_config={"dtype": "float8e4m3"} if self._fp8 else None,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                torch_dtype=torch.bfloat16,
            )
        layer.load_from_unquantized(self._dense)
        layer.transform()
        return layer

    @cached_property
    def _copies(self) -> list[dict[str, Tensor]]:
        tensors = dict(self._layer.named_parameters())
        count = copies_to_miss_l2(sum(tensor.nbytes for tensor in tensors.values()), self._dense.device)
        return [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count)]


def _tuning(config: Any, tokens: int) -> str:
    from humming.tune import get_heuristics_config

    return json.dumps(get_heuristics_config(config, shape_m=tokens))


def _compile_kernel(config: Any, tuning: str) -> None:
    from humming.kernel.humming import HummingKernel

    HummingKernel.prepare_kernels(config.to_str(), None, tuning)
