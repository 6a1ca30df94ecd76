"""The program that an Nsight tool runs. It warms up, and only then turns the profiler on."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from cutlass_plans import matmul, pack, quantize_input
from mirgemm.profiling.cli import exit_status
from mirgemm.profiling.gemm.operands import random_input, random_matrix, weight_in
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.driver import Driver
from mirgemm.profiling.whole_model.subject import subject_of
from mirgemm.profiling.workloads import GEMM_FORMATS, Shape, Workload, split_format


def run(args: Namespace) -> None:
    name, format = split_format(args.target, GEMM_FORMATS)
    try:
        shape = Shape.parse(name)
    except ValueError:
        return _run_model(args, select_device(args.device), Workload.parse(args.workload))
    _run_gemms(args, select_device(args.device), shape, format or "nvfp4")


def _run_gemms(args: Namespace, device: torch.device, shape: Shape, format: str) -> None:
    activations = "bf16" if args.activations == "auto" else args.activations
    packed = pack(weight_in(format, random_matrix(shape, device)), activations=activations)
    plain = [random_input(count, shape.k, device) for count in args.tokens]
    inputs = [quantize_input(x) if activations == "fp8" else x for x in plain]
    outputs = [matmul(x, packed, deterministic=args.deterministic) for x in inputs]
    with _profiled(device):
        for x, out in zip(inputs, outputs, strict=True):
            matmul(x, packed, out=out, deterministic=args.deterministic)


def _run_model(args: Namespace, device: torch.device, workload: Workload) -> None:
    with closing(Driver(subject_of(args, args.target), [workload], device, eager=args.eager)) as driver:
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
    sys.exit(exit_status(lambda: run(Namespace(**json.loads(sys.argv[1])))))
