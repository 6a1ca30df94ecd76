"""Small kernels that count their compilations, and real processes to race and to kill."""

import multiprocessing
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from cutlass_plans.runtime import nvcc, store
from cutlass_plans.runtime.kernel import Binary

NO_ACCOUNT = 54321


@dataclass(frozen=True)
class Probe:
    """Without `headers` its compiler is a stand-in that takes no time; with them it is nvcc."""

    folder: Path
    name: str = "probe"
    arch: str = "sm_90a"
    interface: str = "1"
    headers: Path | None = None
    shared_bytes: int = 0

    @property
    def source(self):
        return f'#include "probe.cuh"\nextern "C" __global__ void {self.name}(int* out) {{ *out = kValue; }}\n'

    def ingredients(self):
        if self.headers:
            return nvcc.ingredients(self.source, self.arch, self.headers)
        return {"source": self.source, "arch": self.arch, "interface": self.interface}

    def build(self):
        with open(self.folder / "builds", "a") as log:
            print(self.arch, self.name, file=log)
        if self.headers:
            return nvcc.compile_cubin(self.source, self.arch, self.name, 32, 0, self.headers)
        return Binary(f"\x7fELF\n{self.name}\n{self.interface}\n".encode() * 20, self.name, 32, self.shared_bytes, 8, 0)


class Workshop:
    def __init__(self, folder):
        self.folder, self.cache, self.bundle = folder, folder / "cache", folder / "bundle"
        self.headers = folder / "headers"
        self.headers.mkdir()
        (self.headers / "probe.cuh").write_text("constexpr int kValue = 1;\n")
        self.processes = []

    def kernel(self, name="probe", real=False, **fields):
        return Probe(self.folder, name, **{"headers": self.headers if real else None} | fields)

    @property
    def builds(self):
        log = self.folder / "builds"
        return sorted(log.read_text().splitlines()) if log.exists() else []

    def fetch_afresh(self, *kernels):
        """As a new process would."""
        store._fetched.clear()
        return store.fetch_all(kernels)

    def start(self, work):
        def afresh():
            store._fetched.clear()
            work()

        self.processes.append(multiprocessing.get_context("fork").Process(target=afresh))
        self.processes[-1].start()
        return self.processes[-1]

    def run_as_stranger(self, work):
        """In a process with no home and no account, for which nothing here is writable. Returns its exit code."""

        def as_stranger():
            os.environ.pop("HOME", None)
            if os.geteuid() == 0:
                os.setuid(NO_ACCOUNT)
            work()

        self.set_folder_modes(0o555)
        process = self.start(as_stranger)
        process.join(60)
        return process.exitcode

    def set_folder_modes(self, mode):
        for folder, _, _ in os.walk(self.folder):
            os.chmod(folder, mode)

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def workshop(monkeypatch):
    shop = Workshop(Path(tempfile.mkdtemp()))  # other users cannot enter pytest's own folders
    monkeypatch.setenv("MIRGEMM_CACHE_DIR", str(shop.cache))
    monkeypatch.setattr(store, "_fetched", {})
    yield shop
    for process in shop.processes:
        process.kill()
        process.join()
    shop.set_folder_modes(0o755)
    shutil.rmtree(shop.folder)
