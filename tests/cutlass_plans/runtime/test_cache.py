import multiprocessing
import os
import pwd
import shutil
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from cutlass_plans.errors import PlanError
from cutlass_plans.runtime import cache, nvcc
from cutlass_plans.runtime.store import fetch, fetch_all


def test_eight_processes_on_an_empty_cache_compile_each_binary_once(workshop):
    kernels = [workshop.kernel("real", real=True), *(workshop.kernel(f"k{i}") for i in range(6))]
    together = multiprocessing.get_context("fork").Barrier(8)

    def work(order):
        together.wait()
        for kernel, binary in zip(order, fetch_all(order), strict=True):
            assert binary.image.startswith(b"\x7fELF") and binary.entry == kernel.name

    processes = [workshop.start(lambda i=i: work(kernels[i:] + kernels[:i])) for i in range(8)]
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 8
    assert workshop.builds == sorted(f"sm_90a {kernel.name}" for kernel in kernels)


def test_a_process_killed_while_nvcc_runs_holds_nobody_up(workshop, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(workshop.folder))
    kernel = workshop.kernel(real=True)
    victim = workshop.start(lambda: fetch(kernel))
    workshop.wait_for(lambda: list(workshop.folder.glob("mirgemm-*/kernel.cu")))
    os.kill(victim.pid, signal.SIGSTOP)  # with the lock held
    waiter = workshop.start(lambda: fetch(kernel))
    victim.kill()
    waiter.join(120)
    assert waiter.exitcode == 0
    assert fetch(kernel).image.startswith(b"\x7fELF")
    assert len(workshop.builds) == 2


def test_what_a_process_killed_while_writing_leaves_is_not_loaded(workshop):
    kernel = workshop.kernel()

    def die_halfway(path, content):
        with open(path, "wb") as file:
            file.write(content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        Path.write_bytes = die_halfway
        fetch(kernel)

    victim = workshop.start(work)
    victim.join(60)
    assert victim.exitcode == -signal.SIGKILL and list(workshop.cache.glob("*.partial"))
    assert fetch(kernel) == kernel.build()
    assert not list(workshop.cache.glob("*.partial"))


def test_an_entry_with_any_byte_changed_or_cut_anywhere_is_not_read(workshop):
    kernel = workshop.kernel()
    binary, path = fetch(kernel), cache.entry_path(kernel)
    whole = path.read_bytes()
    assert cache.read_entry(path) == binary
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.read_entry(path) is None


def test_a_damaged_entry_is_recompiled_and_a_whole_one_is_not(workshop):
    kernel = workshop.kernel()
    first = workshop.fetch_afresh(kernel)
    assert workshop.fetch_afresh(kernel) == first and len(workshop.builds) == 1
    os.truncate(cache.entry_path(kernel), 200)
    assert workshop.fetch_afresh(kernel) == first and len(workshop.builds) == 2


def edited_headers(workshop, name, text):
    copy = shutil.copytree(workshop.headers, workshop.folder / "copy")
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_bytes(text.encode())
    return {"headers": copy}


CHANGES = {
    "source": lambda shop, patch: patch.setattr(type(shop.kernel()), "source", "int other;"),
    "header": lambda shop, patch: edited_headers(shop, "probe.cuh", "constexpr int kValue = 2;\n"),
    "nested header": lambda shop, patch: edited_headers(shop, "deeper/more.cuh", "int more;\n"),
    "flag": lambda shop, patch: patch.setattr(nvcc, "FLAGS", (*nvcc.FLAGS, "--use_fast_math")),
    "flag from the environment": lambda shop, patch: patch.setenv("NVCC_APPEND_FLAGS", "-G"),
    "target": lambda shop, patch: {"arch": "sm_100a"},
    "compiler": lambda shop, patch: patch.setattr(nvcc, "nvcc_version", lambda: "13.9.1"),
    "cutlass": lambda shop, patch: patch.setattr(nvcc, "_cutlass", lambda: SimpleNamespace(version="9.9")),
}


def key(kernel):
    return cache.entry_path(kernel).name.split(".")[2]


@pytest.mark.parametrize("change", CHANGES)
def test_each_ingredient_changes_the_key(workshop, monkeypatch, change):
    before = key(workshop.kernel(real=True))
    assert key(workshop.kernel(real=True, **CHANGES[change](workshop, monkeypatch) or {})) != before


def test_paths_times_and_line_ends_do_not_change_the_key(workshop):
    elsewhere = edited_headers(workshop, "probe.cuh", "constexpr int kValue = 1;\r\n")
    assert key(workshop.kernel(**elsewhere)) == key(workshop.kernel(real=True))


def test_an_unwritable_cache_serves_what_it_has_and_says_what_to_do_about_the_rest(workshop):
    binary = fetch(workshop.kernel("held"))

    def work():
        assert fetch(workshop.kernel("held")) == binary
        with pytest.raises(PlanError, match="Permission denied.*MIRGEMM_CACHE_DIR.*precompile"):
            fetch(workshop.kernel("new"))

    assert workshop.run_as_stranger(work) == 0


def test_a_full_disk_says_what_to_do_and_leaves_no_entry(workshop):
    kernel, path = workshop.kernel(), cache.entry_path(workshop.kernel())
    workshop.cache.mkdir()
    Path(f"{path}.partial").symlink_to("/dev/full")
    with pytest.raises(PlanError, match="No space left.*MIRGEMM_CACHE_DIR"):
        fetch(kernel)
    assert not path.exists()
    assert fetch(kernel) == kernel.build()


def test_a_user_with_no_account_is_told_to_name_a_cache(workshop, monkeypatch):
    for name in ("MIRGEMM_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1 + max(user.pw_uid for user in pwd.getpwall()))
    with pytest.raises(PlanError, match="no home folder.*MIRGEMM_CACHE_DIR"):
        fetch(workshop.kernel())


def test_without_a_host_compiler_the_message_names_it(workshop, monkeypatch):
    nvcc.nvcc_version()
    monkeypatch.setenv("PATH", str(workshop.folder))
    with pytest.raises(PlanError, match=r"Install g\+\+.*precompile"):
        fetch(workshop.kernel(real=True))


def test_without_nvcc_the_message_names_the_wheel(workshop, monkeypatch):
    monkeypatch.setattr(nvcc.metadata, "distributions", lambda name: [])
    monkeypatch.setenv("PATH", str(workshop.folder))
    with pytest.raises(PlanError, match="nvcc was not found.*pip install.*precompile"):
        fetch(workshop.kernel(real=True))


def test_a_compile_error_carries_the_compilers_words(workshop):
    with pytest.raises(PlanError, match='identifier "kValue" is undefined'):
        fetch(workshop.kernel(**edited_headers(workshop, "probe.cuh", "")))
    assert not list(workshop.cache.glob("*.entry"))


def test_a_kernel_that_the_target_has_no_room_for_is_refused_while_compiling(workshop):
    assert fetch(workshop.kernel(shared_bytes=100 << 10)).shared_bytes == 100 << 10
    with pytest.raises(PlanError, match="102400 bytes of shared memory; sm_120a has 101376"):
        fetch(workshop.kernel(shared_bytes=100 << 10, arch="sm_120a"))
