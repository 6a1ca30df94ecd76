"""The Nsight commands. Stand-ins play the tools, but for one test of the real Nsight Compute."""

import csv
import io
import shutil
import sys

import pytest

from mirgemm.profiling.nsight import compute, systems


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def install(name, source):
        (tmp_path / name).write_text(f"#!{sys.executable}\nimport pathlib, subprocess, sys\n{source}")
        (tmp_path / name).chmod(0o755)

    return install


def raw_page(*launches):
    page = io.StringIO()
    rows = [{"ID": 0, "Grid Size": "(1, 1, 1)", compute.MULTIPROCESSORS: 132} | launch for launch in launches]
    writer = csv.DictWriter(page, rows[0], quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows([{}, *rows])
    return "==PROF== Connected\n" + page.getvalue()


def launch(name, memory=10, tensor=10, blocks=132):
    stall = "smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio"
    units = {compute.UNITS["memory"]: memory, compute.UNITS["tensor cores"]: tensor}
    return {"Kernel Name": name, compute.TIME: "12,500", compute.BLOCKS: blocks, stall: 3.5, **units}


def test_what_bounds_each_kernel():
    layers = launch("layer 0 attention/a", 80), launch("layer 1 attention/a", 90)
    launches = *layers, launch("b", 65, 88), launch("c", blocks=2), launch("d")
    assert [row[:5] for row in compute.summarize(raw_page(*launches)).rows] == [
        ["attention/a", "memory", "2", "12.5", "85"],
        ["b", "tensor cores", "1", "12.5", "65"],
        ["c", "too few blocks", "1", "12.5", "10"],
        ["d", "latency (long scoreboard)", "1", "12.5", "10"],
    ]


def test_time_by_range_by_kernel_and_in_gaps():
    trace = "Start (ns),Duration (ns),GrdX,GrdY,GrdZ,Name\n0,4000,2,3,1,a\n3000,3000,1,1,1,b\n8000,2000,,,,copy\n"
    ranges = (
        "Range,Total Proj Time (ns),Total Range Time (ns),Range Instances\n"
        ":layer 0 attention,4000,9000,1\n:layer 1 attention,2000,1000,1\n"
    )
    by_range, by_kernel = systems.summarize(trace, ranges)
    assert by_range.rows == [["attention", "2", "6.0", "10.0"]]
    assert {row[0]: row[2:] for row in by_kernel.rows} == {
        "a": ["4.0", "0.0", "40.0%"],
        "b": ["2.0", "0.0", "20.0%"],
        "copy": ["2.0", "2.0", "40.0%"],
    }


@pytest.mark.parametrize("target", ["16x64:mxfp4", "llama-bf16"])
def test_the_target_runs_under_the_tool_and_its_report_is_kept(profile, stand_in, checkpoints, tmp_path, target):
    source = f"""
if "--import" in sys.argv:
    sys.exit(print({raw_page(launch("gemm", 90))!r}))
report, *program = sys.argv[sys.argv.index("-o") + 1 :]
subprocess.run(program, check=True)
pathlib.Path(report).touch()
"""
    stand_in("ncu", source)
    arguments = "ncu", target if ":" in target else checkpoints / target, "--workload", "decode:1x5", "--device", "cpu"
    status, output, _ = profile(*arguments)
    assert status == 0 and "gemm    memory" in output and (tmp_path / "mirgemm.ncu-rep").exists()
    assert "name another with --out" in profile(*arguments)[2]
    assert profile("ncu", "mirgemm.ncu-rep")[1] in output


def test_a_missing_tool_or_denied_counters_come_with_the_remedy(profile, stand_in):
    assert "Install Nsight Systems" in profile("nsys", "16x64")[2]
    stand_in("ncu", "print('==ERROR== ERR_NVGPUCTRPERM')")
    status, _, errors = profile("ncu", "16x64")
    assert status == 1 and "NVreg_RestrictProfilingToAdminUsers" in errors


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_nsight_compute_sees_the_range_and_the_kernel(profile, tmp_path):
    status, output, _ = profile("ncu", "512x512", "--out", tmp_path / "report")
    assert status == 0 and "nvfp4 512x512, 1 tokens/gemm_nvfp4_" in output
