"""Which binaries a decoder launches, found without a GPU."""

from contextlib import contextmanager

import torch
from model_support import Session
from triton_interpreter import interpreted

from cutlass_plans.gemm.multiply import gemm_kernels
from cutlass_plans.runtime import TritonFunction
from mirgemm.model.kernels.prefill import attend_prefill, prefill_kernel
from mirgemm.model.layers import gemm


@contextmanager
def recording(monkeypatch, arch):
    """Takes the GPU's path through the layers, but only notes the binaries that it would launch."""
    launched = []

    def multiply(x, weight, *, residual, out_dtype, deterministic, **_):
        launched.append(gemm_kernels(weight.form, arch, deterministic))
        tokens = len(getattr(x, "codes", x))
        return torch.empty(tokens, weight.form.out_features, dtype=out_dtype) if residual is None else residual

    def attend(q, heads, context, out, deterministic):
        launched.append([prefill_kernel(heads.description, arch, deterministic)])
        return torch.empty_like(q) if out is None else out

    with interpreted(), monkeypatch.context() as patch:
        patch.setattr(TritonFunction, "_run", lambda function, *_: launched.append([function.kernel(arch)]))
        patch.setattr(gemm, "matmul", multiply)
        patch.setattr(attend_prefill, "reference", attend)  # the interpreter runs that in place of CUDA
        yield launched


def launched_by(decoder, monkeypatch, arch):
    session = Session(decoder)
    with recording(monkeypatch, arch) as launched:
        for chunks in ([(0, 0, [1] * 70)], [(0, 0, [1] * 20)], [(0, 9, [1]), None], [(0, 9, [1])] * 300):
            hidden = decoder.forward(session.batch(*chunks), session.cache)
        decoder.logits(hidden)
        decoder.logits(hidden, torch.zeros(1, dtype=torch.int32))
    return {kernel for kernels in launched for kernel in kernels}
