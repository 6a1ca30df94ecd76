"""Times short GPU calls by replaying a graph of them, so that the host is not measured."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

MIN_CALLS = 12  # in a graph, to spread the cost of launching it
MIN_REPLAYS, PATIENCE_US = 3, 80_000  # a slow graph is replayed fewer times
MAX_COPIES = 1024


def copies_to_miss_l2(nbytes: int, device: torch.device) -> int:
    """How many copies of a weight the calls must rotate over for each to read it from memory, as a model does."""
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    return min(max(2, math.ceil(4 * l2_bytes / nbytes)), MAX_COPIES)


class Replay:
    """Calls, warmed up and recorded once. On the CPU they are simply made again."""

    def __init__(self, calls: Sequence[Call], device: torch.device, min_calls: int = MIN_CALLS) -> None:
        self._calls = list(calls) * math.ceil(min_calls / len(calls))
        self._graph = _capture(self._calls, device) if device.type == "cuda" else None

    def run(self) -> float:
        """Replays once and waits. Gives the microseconds of one call."""
        if self._graph is None:
            began = time.perf_counter()
            for call in self._calls:
                call()
            return (time.perf_counter() - began) * 1e6 / len(self._calls)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(self._calls)

    def median_us(self, replays: int) -> float:
        times: list[float] = []
        while len(times) < replays and (len(times) < MIN_REPLAYS or sum(times) * len(self._calls) < PATIENCE_US):
            times.append(self.run())
        return statistics.median(times)


def race(replays: Mapping[str, Replay], repeats: int) -> dict[str, float]:
    """Times all in order and then in reverse, so that a card that throttles as it warms up favours none."""
    if replays:  # a card that has rested is faster for a moment
        next(iter(replays.values())).median_us(repeats)
    there = {name: replay.median_us(repeats) for name, replay in replays.items()}
    back = {name: replays[name].median_us(repeats) for name in reversed(there)}
    return {name: (there[name] + back[name]) / 2 for name in replays}


def _capture(calls: Sequence[Call], device: torch.device) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would empty the allocator's cache each time, which takes longer than most measurements.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_capture_stream(device)):
        calls[0]()  # compiles, loads, and gives cuBLAS its workspace for this stream
        torch.cuda.synchronize(device)
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
