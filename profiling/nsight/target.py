"""The program that an Nsight tool runs. It warms up, and only then turns the profiler on."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from cutlass_plans import matmul, pack
from mirgemm.profiling.cli import exit_status
from mirgemm.profiling.gemm.operands import random_input, random_matrix, weight_in
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.driver import Driver
from mirgemm.profiling.whole_model.subject import open_subject
from mirgemm.profiling.workloads import GEMM_FORMATS, Shape, Workload, split_format


def run(
    target: str, device: str, tokens: Sequence[int], layers: int | None, deterministic: bool, eager: bool, workload: str
) -> None:
    name, format = split_format(target, GEMM_FORMATS)
    try:
        shape = Shape.parse(name)
    except ValueError:
        return _run_model(target, select_device(device), layers, deterministic, eager, Workload.parse(workload))
    _run_products(shape, select_device(device), format or "nvfp4", tokens, deterministic)


def _run_products(shape: Shape, device: torch.device, format: str, tokens: Sequence[int], deterministic: bool) -> None:
    packed = pack(weight_in(format, random_matrix(shape, device)))
    inputs = [random_input(count, shape.k, device) for count in tokens]
    outputs = [matmul(x, packed, deterministic=deterministic) for x in inputs]
    with _profiled(device):
        for x, out in zip(inputs, outputs, strict=True):
            matmul(x, packed, out=out, deterministic=deterministic)


def _run_model(
    model: str, device: torch.device, layers: int | None, deterministic: bool, eager: bool, workload: Workload
) -> None:
    with closing(Driver(open_subject(model, layers, deterministic), [workload], device, eager=eager)) as driver:
        if workload.phase == "decode":
            with driver.decoding(workload) as step, _profiled(device):
                step()
        else:
            driver.generate(workload, 1)
            with _profiled(device):
                driver.generate(workload, 1)


@contextmanager
def _profiled(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        yield
        torch.cuda.synchronize()


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run(**json.loads(sys.argv[1]))))
