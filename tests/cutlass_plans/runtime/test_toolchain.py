"""What keeps a compiler or a C library that differs from ours from giving wrong binaries, or none."""

import ctypes
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from cutlass_plans import Card, PlanError, Spec, candidates
from cutlass_plans.gemm.kernel import GemmKernel
from cutlass_plans.runtime import nvcc
from cutlass_plans.runtime.structures import fields, layout_asserts
from cutlass_plans.runtime.trial import TRIED_TOOLCHAINS
from cutlass_plans.weights import Encoding, Form

ROOT = Path(__file__).parents[3]
# The releases of each package, and the compiler that each brings.
RELEASES = {
    "cuda-toolkit": {
        "13.0.0": "13.0.48",
        "13.0.2": "13.0.88",
        "13.0.3.0": "13.0.88",
        "13.1.1": "13.1.115",
        "13.2.0": "13.2.51",
        "13.2.1": "13.2.78",
        "13.2.2": "13.2.86",
        "13.3.1": "13.3.73",
        "13.4.3": "13.4.92",
        "13.5.0": "13.5.37",
        "13.5.1": "13.5.79",
        "13.6.0": "a later one",
    },
    "triton": {each: each for each in ("3.5.1", "3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0", "3.9.1", "3.10.0")},
}


@pytest.mark.parametrize("package, compiler", [("cuda-toolkit", "nvcc"), ("triton", "Triton")])
def test_pip_may_take_the_tried_compilers_alone_and_the_manual_lists_them(package, compiler):
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = [need.specifier for need in needs if need.name == package]
    assert {RELEASES[package][each] for each in allowed.filter(RELEASES[package])} == set(TRIED_TOOLCHAINS[compiler])
    assert f"| {compiler} | {', '.join(TRIED_TOOLCHAINS[compiler])} |" in (ROOT / "docs" / "bundles.md").read_text()


def test_no_source_makes_a_pointer_to_another_blocks_shared_memory():
    """`cluster.cuh` says what nvcc 13.2 and 13.5 make of one."""
    sources = [*ROOT.glob("cutlass_plans/**/*.cuh"), *ROOT.glob("model/**/*.cuh")]
    assert sources and not [path for path in sources if "map_shared_rank" in path.read_text()]


def test_a_plan_compiles_against_the_declarations_of_glibc_2_42(tmp_path, monkeypatch):
    """The C library here may be older, so a header in front of it adds what 2.42 has added, under the same guard."""
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits" / "mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n"
        "#if !defined __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 || __GLIBC_USE (IEC_60559_FUNCS_EXT_C23)\n"
        "__MATHCALL (rsqrt,, (_Mdouble_ __x));\n"
        "#endif\n"
    )
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-isystem={tmp_path}")
    form = Form(Encoding("bf16"), 4096, 4096)
    assert GemmKernel(form.encoding, candidates(Spec(1, form), Card())[0].tile, "sm_90a").build().image
    if nvcc.nvcc_version().startswith(("13.0.", "13.1.")):  # later ones have mended their own declaration
        monkeypatch.setattr(nvcc, "COMMON_HEADERS", tmp_path / "none")
        with pytest.raises(PlanError, match="rsqrt"):
            nvcc.run_nvcc("", "sm_90a", tmp_path / "none", ["-cubin"])


class Arguments(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "out"), *fields(ctypes.c_int32, "rows columns"), ("scale", ctypes.c_float))


@pytest.mark.parametrize(
    "members, agrees",
    [
        ("float* out; int rows, columns; float scale;", True),
        ("float* out; int columns, rows; float scale;", False),
        ("float* out; int rows, columns, scale;", False),
        ("long out; int rows, columns; float scale;", False),
        ("float* out; int rows; short columns; float scale;", False),
        ("float* out; int rows, columns; float scale; int in_the_padding;", False),
    ],
)
def test_a_struct_compiles_only_if_it_is_its_twin_in_python(members, agrees):
    source = f"struct Arguments {{ {members} }};\n{layout_asserts(Arguments, 'Arguments')}"
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    assert (subprocess.run(command, input=source, capture_output=True, text=True).returncode == 0) == agrees
