"""The program that an Nsight tool runs. It warms up, and only then turns the profiler on."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import torch

from cutlass_plans.product import matmul
from cutlass_plans.packing import pack
from cutlass_plans.tracing import span
from mirgemm.profiling.cli import reporting_errors
from mirgemm.profiling.gemm.operands import random_input, random_matrix, weight_in
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.driver import Driver
from mirgemm.profiling.whole_model.subject import open_subject
from mirgemm.profiling.workloads import Shape, Workload


def run_products(
    device: str, shapes: Sequence[str], formats: Sequence[str], tokens: Sequence[int], deterministic: bool
) -> None:
    gpu, calls = select_device(device), []
    for shape, format in product(map(Shape.parse, shapes), formats):
        packed = pack(weight_in(format, random_matrix(shape, gpu)))
        for count in tokens:
            x = random_input(count, shape.k, gpu)
            calls.append((x, packed, matmul(x, packed, deterministic=deterministic)))
    with _profiled(), span("gemm"):
        for x, packed, out in calls:
            matmul(x, packed, out=out, deterministic=deterministic)


def run_model(
    device: str, model: str, format: str | None, layers: int | None, workload: str, deterministic: bool, eager: bool
) -> None:
    subject, work = open_subject(model, format, layers), Workload.parse(workload)
    with (
        Driver(subject, [work], select_device(device), deterministic, eager) as driver,
        driver.warmed_up(work) as run_once,
        _profiled(),
    ):
        run_once()


@contextmanager
def _profiled() -> Iterator[None]:
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        yield
        torch.cuda.synchronize()


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    with reporting_errors():
        (run_model if "model" in arguments else run_products)(**arguments)
