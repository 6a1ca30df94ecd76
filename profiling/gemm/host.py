"""What an eager call costs the host, beside `torch.nn.functional.linear`."""

import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch

from mirgemm.model.modules import Linear, ProjectionPack, SwiGLU
from mirgemm.profiling.gemm.operands import random_input, random_matrix, weight_in
from mirgemm.profiling.results import HostCost
from mirgemm.profiling.workloads import Shape

SIDE = 512  # so small that the GPU always keeps up
CALLS, ROUNDS = 200, 15  # too few calls to fill the driver's queue


def time_host(format: str, device: torch.device) -> list[HostCost]:
    dense, x = random_matrix(Shape(SIDE, SIDE), device), random_input(1, SIDE, device)
    weight = weight_in(format, dense)
    modules = Linear(weight), ProjectionPack([weight] * 3), SwiGLU(weight, weight)
    calls = [partial(torch.nn.functional.linear, x, dense), *(partial(module, x) for module in modules)]
    rounds = [[_host_us(call, device) for call in calls] for _ in range(ROUNDS)]
    peer, *ours = map(statistics.median, zip(*rounds, strict=True))
    return [HostCost(type(module).__name__, format, us, peer) for module, us in zip(modules, ours, strict=True)]


def _host_us(call: Callable[[], object], device: torch.device) -> float:
    count = CALLS if device.type == "cuda" else 1
    torch.get_device_module(device).synchronize(device)
    began = perf_counter()
    for _ in range(count):
        call()
    return (perf_counter() - began) * 1e6 / count
