import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest

from cutlass_plans.errors import PlanError
from cutlass_plans.runtime.bundle import MANIFEST, Bundle
from cutlass_plans.runtime.store import check_bundle, fetch, using_bundle, write_bundle


@pytest.fixture
def kernels(workshop):
    """Three kernels, in a bundle and no longer in the cache."""
    kernels = [workshop.kernel(name) for name in ("first", "second", "third")]
    assert write_bundle(kernels, workshop.bundle) == kernels
    shutil.rmtree(workshop.cache)
    return kernels


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_moved_bundle_serves_with_no_key_no_compiler_and_no_write(workshop, kernels, monkeypatch):
    expected = [kernel.build() for kernel in kernels]
    monkeypatch.setenv("MIRGEMM_PLANS", str(workshop.bundle.rename(workshop.folder / "else where")))
    monkeypatch.delattr(type(kernels[0]), "ingredients")
    monkeypatch.delattr(type(kernels[0]), "build")
    before = snapshot(workshop.folder)
    assert workshop.fetch_afresh(*kernels) == expected
    assert snapshot(workshop.folder) == before


def test_a_read_only_bundle_serves_a_user_with_no_account_and_no_compiler(workshop, kernels):
    expected = kernels[0].build()

    def work():
        os.environ.clear()
        with using_bundle(workshop.bundle):
            assert fetch(kernels[0]) == expected

    assert workshop.run_as_stranger(work) == 0


def test_an_argument_wins_over_the_environment(workshop, kernels, monkeypatch):
    monkeypatch.setenv("MIRGEMM_PLANS", str(workshop.folder / "absent"))
    with using_bundle(workshop.bundle):
        assert len(workshop.fetch_afresh(*kernels)) == 3
    with using_bundle(None), pytest.raises(PlanError, match="absent is not a bundle"):
        workshop.fetch_afresh(*kernels)


def test_writing_again_adds_only_what_is_missing(workshop, kernels):
    before = snapshot(workshop.bundle)
    assert write_bundle(kernels, workshop.bundle) == []
    assert snapshot(workshop.bundle) == before
    more = [workshop.kernel("fourth"), workshop.kernel("first", arch="sm_120a")]
    assert write_bundle([kernels[0], *more, *more], workshop.bundle) == more
    assert len(workshop.builds) == 5
    assert Bundle.open(workshop.bundle).archs == ["sm_120a", "sm_90a"]
    check_bundle(workshop.bundle, kernels + more)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: os.truncate(path, 10), Path.unlink])
def test_a_damaged_binary_is_refused_by_name_and_mended_by_the_suggested_command(workshop, kernels, damage):
    [file] = workshop.bundle.glob("second.*")
    damage(file)
    with using_bundle(workshop.bundle, "my model", ["--quantize", "nvfp4"]), pytest.raises(PlanError) as refusal:
        workshop.fetch_afresh(*kernels)
    assert file.name in str(refusal.value)
    assert f"mirgemm precompile 'my model' --quantize nvfp4 --arch sm_90a --out {workshop.bundle}" in str(refusal.value)
    assert len(workshop.builds) == 3
    assert write_bundle(kernels, workshop.bundle) == [kernels[1]]
    check_bundle(workshop.bundle, kernels)


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"name": "other"}, "other for sm_90a is missing"),
        ({"name": "first", "arch": "sm_100a"}, "made for sm_90a, not for sm_100a.*--arch sm_100a"),
        ({"name": "first", "interface": "2"}, "another kernel interface"),
    ],
)
def test_a_bundle_that_lacks_the_kernel_is_refused_even_if_the_cache_has_it(workshop, kernels, fields, cause):
    kernel = workshop.kernel(**fields)
    fetch(kernel)
    with pytest.raises(PlanError, match=cause):
        check_bundle(workshop.bundle, [kernel])


def test_a_new_interface_replaces_the_old_binary_and_leaves_other_files(workshop, kernels):
    (workshop.bundle / "notes.cubin").write_text("mine")
    [old] = workshop.bundle.glob("first.*")
    write_bundle([workshop.kernel("first", interface="2")], workshop.bundle)
    assert not old.exists() and len(list(workshop.bundle.glob("*.cubin"))) == 4


def test_a_manifest_with_any_byte_changed_is_refused(workshop, kernels):
    path = workshop.bundle / MANIFEST
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(PlanError, match=MANIFEST):
                Bundle.open(workshop.bundle)
    assert write_bundle(kernels, workshop.bundle) == kernels
    check_bundle(workshop.bundle, kernels)


def test_a_manifest_that_went_through_windows_still_opens(workshop, kernels):
    path = workshop.bundle / MANIFEST
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(Bundle.open(workshop.bundle).records) == 3


def test_a_later_format_is_refused_by_its_number(workshop, kernels):
    (workshop.bundle / MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(PlanError, match="has format 2.*reads format 1"):
        check_bundle(workshop.bundle, kernels)


def test_eight_writers_lose_nothing(workshop):
    kernels = [workshop.kernel(f"k{i}") for i in range(8)]
    together = multiprocessing.get_context("fork").Barrier(8)
    writers = [workshop.start(lambda k=k: (together.wait(), write_bundle([k], workshop.bundle))) for k in kernels]
    for writer in writers:
        writer.join(60)
    assert all(map(Bundle.open(workshop.bundle).holds, kernels))


@pytest.mark.parametrize("renames", range(4))
def test_a_writer_killed_at_any_point_leaves_the_bundle_whole(workshop, kernels, renames):
    more = [workshop.kernel("fourth"), workshop.kernel("fifth")]
    workshop.fetch_afresh(*more)

    def work():
        replace, allowed = os.replace, iter([True] * renames)
        os.replace = lambda *paths: replace(*paths) if next(allowed, False) else os.kill(os.getpid(), signal.SIGKILL)
        write_bundle(more, workshop.bundle)

    victim = workshop.start(work)
    victim.join(60)
    assert victim.exitcode == -signal.SIGKILL
    check_bundle(workshop.bundle, kernels)
    assert write_bundle(kernels + more, workshop.bundle) == more
    assert not list(workshop.bundle.glob("*.partial"))


def test_an_unwritable_folder_fails_before_anything_is_compiled(workshop):
    workshop.bundle.write_text("a file")
    with pytest.raises(PlanError, match="Cannot write the bundle"):
        write_bundle([workshop.kernel()], workshop.bundle)
    assert workshop.builds == []
