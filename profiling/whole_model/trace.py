"""Records the launches of some work with `torch.profiler`, which needs no access to the GPU's counters."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import ProfilerActivity, profile

from mirgemm.profiling.timeline import Launch


def trace(work: Callable[[], object], device: torch.device) -> list[Launch]:
    """Kernels, those inside graphs too. On the CPU, PyTorch's operators stand for them."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    threads = None if on_gpu else _ExperimentalConfig(profile_all_threads=True)  # the engine has its own
    with profile(activities=[activity], acc_events=True, experimental_config=threads) as profiler:
        work()  # leaving the block waits for the device
    with TemporaryDirectory() as folder:  # only the exported form has the grids
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    return [_launch(event) for event in events if event.get("cat") == ("kernel" if on_gpu else "cpu_op")]


def _launch(event: dict[str, Any]) -> Launch:
    return Launch(event["name"], math.prod(event["args"].get("grid", [0])), float(event["ts"]), float(event["dur"]))
