"""The trial of the Triton kernels that run outside an `LLM`."""

from dataclasses import replace

import pytest
import torch
from launch_support import recording
from triton_interpreter import interpreted

from cutlass_plans import PlanError, quantize
from cutlass_plans.runtime import trial
from mirgemm.model.kernels import inputs, nvfp4, rows
from mirgemm.model.kernels.comparison import compared
from mirgemm.model.modules import SwiGLU
from mirgemm.model.modules.operator import project
from mirgemm.model.modules.trial import exercises

K, CPU = 256, torch.device("cpu")


def swiglu(kind):
    """Its two weights differ in format, so that it has a separate gate."""
    dense = torch.randn(32, K)
    if kind == "fp4":
        weights = replace(quantize(dense, "nvfp4"), input_scale=300.0), quantize(dense, "mxfp4")
        return SwiGLU(*weights, activations="fp4")
    ordered = replace(quantize(dense, "int4"), group_index=torch.randperm(K) // 128)
    return SwiGLU(ordered, dense, activations="fp8" if kind == "fp8" else "auto")


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("kind", ["act-order", "fp4", "fp8"])
def test_it_has_every_triton_kernel_of_a_call_and_launches_each(kind, normed, monkeypatch):
    projection, tried = swiglu(kind)._projection, set()
    for kernels, exercise in exercises(projection, normed, "sm_90a"):
        with recording(monkeypatch, "sm_90a") as launched:
            exercise(CPU)
        assert {kernel for (kernel,) in launched} == set(kernels)
        with interpreted(), compared():
            exercise(CPU)
        tried.update(kernels)
    with recording(monkeypatch, "sm_90a") as launched:
        for tokens, dtype in (2, torch.bfloat16), (20, torch.float32):
            project(projection, torch.ones(tokens, K, dtype=dtype), torch.ones(K) if normed else None, 1e-6)
    assert {each[0] for each in launched if len(each) == 1} == tried


def spoil(operation, monkeypatch):
    """As if its binary had not been tried, and gave half of what it should."""
    kernel = operation.kernel

    def wrong(*arguments):
        result = kernel(*arguments)
        (result if isinstance(result, torch.Tensor) else result[0])[::2] = 0
        return result

    monkeypatch.setattr(operation, "kernel", wrong)
    monkeypatch.setattr(trial, "_passed", set())


@pytest.mark.gpu
@pytest.mark.parametrize("operation", [inputs.prepare, rows.activate])
@pytest.mark.parametrize("kind", ["act-order", "fp4"])
def test_a_module_refuses_a_wrong_kernel_at_each_call(kind, operation, monkeypatch):
    module, x = swiglu(kind).cuda(), torch.ones(2, K, device="cuda")
    with monkeypatch.context() as patch:
        spoil(operation, patch)
        for _ in range(2):
            with pytest.raises(PlanError, match="as compiled by Triton.*mirgemm plans clear"):
                module(x)
    assert module(x).isfinite().all()


@pytest.mark.gpu
def test_quantizing_refuses_a_wrong_kernel(monkeypatch):
    spoil(nvfp4.round_to_nvfp4, monkeypatch)
    with pytest.raises(PlanError, match="as compiled by Triton"):
        nvfp4.quantize_nvfp4(torch.randn(16, K, device="cuda").bfloat16())
