"""Nsight Compute: for each kernel, how near it comes to each unit's peak, and what bounds it."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from statistics import fmean
from typing import Any

from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.nsight.tool import Tool, without_layer
from mirgemm.profiling.tables import Table, grouped, short

TOOL = Tool("ncu", "Nsight Compute", ".ncu-rep")

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
UNITS = {
    "memory": f"gpu__dram_throughput{_OF_PEAK}",
    "tensor cores": f"sm__pipe_tensor_cycles_active{_OF_PEAK}",
    "L2": f"lts__throughput{_OF_PEAK}",
    "L1, shared": f"l1tex__throughput{_OF_PEAK}",
    "issue": f"sm__issue_active{_OF_PEAK}",
}
TIME, OCCUPANCY = "gpu__time_duration.sum", "sm__warps_active.avg.pct_of_peak_sustained_active"
BLOCKS, MULTIPROCESSORS = "launch__grid_size", "device__attribute_multiprocessor_count"
REGISTERS = "launch__registers_per_thread"
STALL = re.compile(r"smsp__average_warps_issue_stalled_(?!selected|not_selected)(\w+)_per_issue_active\.ratio")

BUSY_PERCENT = 60  # below this in every unit, Nsight Compute's own rules call a kernel bound by latency


def record(target: Mapping[str, Any], report: Path, full: bool) -> None:
    sections = [f"--section={name}" for name in ("SpeedOfLight", "LaunchStats", "Occupancy", "WarpStateStats")]
    options = [
        "--profile-from-start=off",
        "--clock-control=none",  # the default locks the clocks, for everyone who shares the card
        "--nvtx",
        f"--metrics={','.join(UNITS.values())}",
        *(["--set=full", "--import-source=yes"] if full else sections),
    ]
    TOOL.record(options, target, report)


def read(report: Path) -> Iterator[Table]:
    options = ["--page=raw", "--csv", "--print-units=base", "--print-kernel-base=function"]
    yield summarize(TOOL.run("--import", report, *options, "--print-nvtx-rename=kernel"))


def summarize(raw_page: str) -> Table:
    """The raw page has a row of names, one of units, and then one for each launch, named RANGE/KERNEL."""
    lines = dropwhile(lambda line: not line.startswith('"ID"'), raw_page.splitlines())
    launches = list(csv.DictReader(lines))[1:]
    if not launches:
        raise ProfilingError("the report has no kernels")
    rows = []
    kinds = grouped(launches, lambda row: (without_layer(row["Kernel Name"]), row["Grid Size"]))
    for (name, _), alike in kinds.items():
        means = _means(alike)
        percents = [f"{means[metric]:.0f}" if metric in means else "-" for metric in (*UNITS.values(), OCCUPANCY)]
        counts = [f"{means[metric]:.0f}" if metric in means else "-" for metric in (BLOCKS, REGISTERS)]
        microseconds = f"{means[TIME] / 1e3:.1f}" if TIME in means else "-"
        rows.append([short(name), bound(means), str(len(alike)), microseconds, *percents, *counts])
    header = ["kernel", "bound by", "launches", "us each", *UNITS, "occupancy", "blocks", "registers"]
    return Table("Each kernel alone, from cold caches; units and occupancy in percent of peak", header, rows, labels=2)


def bound(metrics: Mapping[str, float]) -> str:
    busiest = max(UNITS, key=lambda unit: metrics.get(UNITS[unit], 0))
    if metrics.get(UNITS[busiest], 0) >= BUSY_PERCENT:
        return busiest
    if metrics.get(BLOCKS, 0) < metrics.get(MULTIPROCESSORS, 0) / 2:
        return "too few blocks"
    stalls = {match[1]: value for name, value in metrics.items() if (match := STALL.fullmatch(name))}
    return f"latency ({max(stalls, key=stalls.__getitem__).replace('_', ' ')})" if stalls else "latency"


def _means(launches: Sequence[Mapping[str, str]]) -> dict[str, float]:
    means = {}
    for metric in launches[0]:
        cells = [launch[metric].replace(",", "") for launch in launches]  # thousands are separated
        if all(re.fullmatch(r"[0-9]+(\.[0-9]+)?", cell) for cell in cells):
            means[metric] = fmean(map(float, cells))
    return means
