"""What both Nsight tools share: finding and running one, a remedy for its usual failures, and the names of ranges."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mirgemm.profiling.errors import ProfilingError

_REMEDIES = {
    "ERR_NVGPUCTRPERM": (
        "The driver denies this user the GPU's performance counters. Run as root (in a container, with "
        "--cap-add=SYS_ADMIN), or put `options nvidia NVreg_RestrictProfilingToAdminUsers=0` in a file under "
        "/etc/modprobe.d and reboot. `mirgemm-profile model` gives time by kernel without counters."
    ),
    "driver resource was unavailable": (
        "Another program holds the GPU's counters. Stop the other profiler, or pause DCGM with `dcgmi profile --pause`."
    ),
    "LibraryNotLoaded": (
        "The profiler cannot load the driver's counter library, as in a gVisor sandbox or with a driver older than "
        "the tool. `mirgemm-profile model` gives time by kernel without counters."
    ),
    "importer binary and its dependencies were not found": (
        "This nsys cannot turn its .qdstrm file into a report. Install the whole of Nsight Systems, and libdw."
    ),
}


def without_layer(name: str) -> str:
    """Layers are alike, so their ranges and launches share a row."""
    return re.sub(r"^layer \d+ ", "", name)


@dataclass(frozen=True)
class Tool:
    command: str
    product: str
    suffix: str  # of its reports

    def locate(self) -> str:
        path = shutil.which(self.command)
        if path is None:
            raise ProfilingError(
                f"{self.command} is not on PATH. Install {self.product} from "
                f"https://developer.nvidia.com/{self.product.lower().replace(' ', '-')}, or add its folder to PATH: "
                "the CUDA Toolkit has it in /usr/local/cuda/bin."
            )
        return path

    def run(self, *arguments: str | Path, makes: Path | None = None) -> str:
        """The tool's output. Both tools may exit with 0 and no report, so `makes` names the file that must appear."""
        environment = os.environ | {"MIRGEMM_NVTX": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [self.locate(), *arguments], capture_output=True, encoding="utf-8", errors="replace", env=environment
        )
        if done.returncode or (makes and not makes.exists()):
            output = done.stdout + done.stderr
            remedies = [remedy for symptom, remedy in _REMEDIES.items() if symptom in output]
            raise ProfilingError("\n".join([f"{self.command} failed:", *output.strip().splitlines()[-15:], *remedies]))
        return done.stdout

    def record(self, options: Sequence[str | Path], target: Mapping[str, Any], report: Path) -> None:
        if report.exists():
            raise ProfilingError(f"{report} exists; name another with --out")
        report.parent.mkdir(parents=True, exist_ok=True)
        # With -P and PYTHONPATH it imports from where this process does, and not from the working folder.
        program = [sys.executable, "-P", "-m", "mirgemm.profiling.nsight.target", json.dumps(target)]
        name = str(report.absolute()).replace("%", "%%")  # both tools expand % in it
        self.run(*options, "-o", name, *program, makes=report)
