"""What the two benchmarks share: the device, and results that are printed and saved as soon as they are known."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from mirgemm.devices import explaining_memory
from mirgemm.extras import require
from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.machine import measure_machine, select_device
from mirgemm.profiling.results import Results
from mirgemm.profiling.tables import Table, describe_machine


@dataclass(frozen=True)
class Session:
    device: torch.device
    results: Results
    json: Path | None

    def progress(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        self.save()

    def fail(self, message: str) -> None:
        """The rest is still measured, and the command fails at its end."""
        self.results.failures.append(message)
        self.progress(f"FAILED: {message}")

    def show(self, tables: Iterable[Table]) -> None:
        for table in tables:
            print(f"\n{table}", end="", flush=True)
        self.save()

    def save(self) -> None:
        if self.json:
            self.json.write_text(self.results.to_json(), "utf-8")


@contextmanager
def measuring(args: Namespace) -> Iterator[Session]:
    for path in filter(None, (args.json, args.html)):
        if path.is_dir() or not path.parent.is_dir():
            raise ProfilingError(f"cannot write {path}; expected a file's name in a folder that exists")
    if args.html:
        require("matplotlib", "plots")
    device = select_device(args.device)
    with explaining_memory(device, "the benchmark", "Free the GPU, or ask for less."):
        results = Results(args.command_line, measure_machine(device), args.deterministic)
        print(describe_machine(results.machine), flush=True)
        yield Session(device, results, args.json)
    if args.html:
        from mirgemm.profiling.page import render_page

        args.html.write_text(render_page(results), "utf-8")
    if results.failures:
        raise ProfilingError(f"{len(results.failures)} measurements failed. The first: {results.failures[0]}")
