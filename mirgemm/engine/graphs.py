"""Decode steps as CUDA graphs: one for each batch size, captured when that size first occurs."""

import gc
from collections.abc import Callable
from contextlib import suppress

import torch

_EXACT_ROWS = 8


def padded_rows(rows: int, most: int) -> int:
    """Small batches are not padded: a padding row would make an expert layer read more weights."""
    return rows if rows <= _EXACT_ROWS else min(rows + -rows % _EXACT_ROWS, most)


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they share their activations

    def run(self, rows: int, step: Callable[[], object]) -> None:
        """`step` must read and write the same memory every time that it is given with these `rows`."""
        if graph := self._graphs.get(rows):
            graph.replay()
        else:
            step()  # loads the kernels, and keeps the GPU busy during the capture
            self._graphs[rows] = self._capture(step)

    def _capture(self, step: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Not `torch.cuda.graph`, which first waits for the device and empties the allocator's cache."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # the finalizer of another engine would make calls that a capture forbids
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            step()
            graph.capture_end()
        except BaseException:
            if torch.cuda.is_current_stream_capturing():
                with suppress(RuntimeError):  # the first error is the one to report
                    graph.capture_end()
            self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()  # torch retires a pool with its last graph
            raise
        finally:
            if collecting:
                gc.enable()
        return graph
