"""Nsight Systems: time by NVTX range and by kernel, inside graphs too, and the gaps between kernels."""

import csv
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.nsight.tool import Tool, without_layer
from mirgemm.profiling.tables import Table, charge_tables, grouped, short
from mirgemm.profiling.timeline import Launch, charges

TOOL = Tool("nsys", "Nsight Systems", ".nsys-rep")

REPORTS = ("cuda_gpu_trace", "nvtx_gpu_proj_sum")


def record(target: Mapping[str, Any], report: Path, full: bool) -> None:
    options = [
        "profile",
        "--trace=cuda,nvtx",
        *([] if full else ["--sample=none", "--cpuctxsw=none"]),
        "--cuda-graph-trace=node",
        "--capture-range=cudaProfilerApi",
        "--capture-range-end=stop",
    ]
    TOOL.record(options, target, report)


def read(report: Path) -> Iterator[Table]:
    with TemporaryDirectory() as folder:
        trace, ranges = (Path(folder, f"stats_{name}.csv") for name in REPORTS)
        options = [f"--report={','.join(REPORTS)}", "--format=csv", f"--output={folder}/stats"]
        TOOL.run("stats", *options, f"--sqlite={folder}/stats.sqlite", report.absolute(), makes=trace)
        yield from summarize(trace.read_text("utf-8"), ranges.read_text("utf-8") if ranges.exists() else "")


def summarize(trace_csv: str, ranges_csv: str) -> Iterator[Table]:
    launches = [
        Launch(
            row["Name"],
            math.prod(int(row[axis] or 0) for axis in ("GrdX", "GrdY", "GrdZ")),  # a copy has no grid
            float(row["Start (ns)"]) / 1e3,
            float(row["Duration (ns)"]) / 1e3,
        )
        for row in csv.DictReader(trace_csv.splitlines())
    ]
    if not launches:
        raise ProfilingError("the report has no kernels")
    ranges = grouped(csv.DictReader(ranges_csv.splitlines()), _range_name)
    if ranges:
        rows = [
            [
                short(name),
                str(sum(int(row["Range Instances"]) for row in alike)),
                *(
                    f"{sum(float(row[column]) for row in alike) / 1e3:,.1f}"
                    for column in ("Total Proj Time (ns)", "Total Range Time (ns)")
                ),
            ]
            for name, alike in ranges.items()
        ]
        header = ["range", "times", "on the GPU", "on the host"]
        yield Table("Microseconds by range; a range includes those inside it", header, rows)
    yield from charge_tables("The trace", list(charges(launches)))


def _range_name(row: Mapping[str, str]) -> str:
    """Without the colon that stands for the default domain, and with all layers as one."""
    return without_layer(row["Range"].removeprefix(":"))
