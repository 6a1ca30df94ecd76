"""The device under test, and its two ceilings as measured there: bytes read and BF16 operations a second."""

import platform

import torch

from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.results import Machine
from mirgemm.profiling.timing import Replay


def select_device(name: str) -> torch.device:
    """Makes the named device current. The CPU is never chosen unasked, since its timings say nothing."""
    kind, colon, number = name.strip().lower().partition(":")
    if kind == "cpu" and not colon:
        return torch.device("cpu")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise ValueError(f"--device is {name!r}; expected cuda, cuda:N or cpu")
    index, count = int(number or 0), torch.cuda.device_count()
    if index >= count:
        raise ProfilingError(
            f"cannot use {name}: PyTorch sees {count} GPUs. To try the command out, pass --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def measure_machine(device: torch.device) -> Machine:
    on_gpu = device.type == "cuda"
    data = torch.rand(2**29 if on_gpu else 2**20, device=device)  # far larger than the caches of a GPU
    total = data.new_empty(())
    read_us = Replay([lambda: torch.sum(data, 0, out=total)], device, min_calls=4).median_us(3)

    side = 8192 if on_gpu else 128
    a, b, product = torch.randn(3, side, side, device=device, dtype=torch.bfloat16)  # zeros would multiply faster
    multiply = Replay([lambda: torch.mm(a, b.T, out=product)], device, min_calls=4)
    multiply_us = min(multiply.run() for _ in range(3))  # the least, since the card soon throttles

    return Machine(
        device=torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()} CPU",
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        bytes_per_second=data.nbytes / read_us * 1e6,
        flops_per_second=2 * side**3 / multiply_us * 1e6,
    )
