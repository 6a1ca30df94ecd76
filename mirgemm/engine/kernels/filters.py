"""Top-k, top-p and min-p. Each keeps the logits from some value up, so all three come to one cutoff a row."""

import math
from ctypes import Structure, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cutlass_plans.runtime import CudaKernel, fields
from cutlass_plans.runtime.launch import Function, device_arch, load
from mirgemm.engine.kernels.blocks import tamed
from mirgemm.engine.kernels.policy import read_policies
from mirgemm.model.kernels.dispatch import with_reference

_THREADS = 1024


class _Params(Structure):
    """The twin of `Params` in csrc/find_cutoff.cuh."""

    _fields_ = (*fields(c_void_p, "cutoffs logits policies"), ("stride", c_int64), ("vocab_size", c_int))


def _reference(logits: Tensor, policies: Tensor) -> Tensor:
    out = logits.new_full((len(logits),), -math.inf)
    for row, policy in enumerate(read_policies(policies)):
        kept = tamed(logits[row])
        kept = kept[kept > -math.inf]
        if not policy["filters"] or not len(kept):
            continue
        if policy["top_k"]:
            kept = kept[kept >= kept.topk(min(int(policy["top_k"]), len(kept))).values[-1]]
        if policy["top_p"] < 1:
            kept = kept.sort(descending=True).values
            masses = ((kept.double() - kept[0]) * float(policy["scale"])).exp().cumsum(0)
            kept = kept[: 1 + int((masses < float(policy["top_p"]) * masses[-1]).sum())]
        out[row] = torch.maximum(kept.min(), kept.max() - float(policy["min_p_gap"]))
    return out


@with_reference(_reference, is_triton=False)
def cutoffs(logits: Tensor, policies: Tensor) -> Tensor:
    """For each row, the least logit that may be drawn. Tokens that tie at a boundary are thus all kept."""
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows)
    params = _Params(out.data_ptr(), logits.data_ptr(), policies.data_ptr(), logits.stride(0), vocab_size)
    _loaded(logits.get_device()).launch((rows, 1, 1), params)
    return out


def cutoff_kernel(arch: str) -> CudaKernel:
    folder = Path(__file__).with_name("csrc")
    return CudaKernel(folder, "find_cutoff", _Params, (("THREADS", _THREADS),), _THREADS, 1, 0, arch)


@cache
def _loaded(device: int) -> Function:
    return load(cutoff_kernel(device_arch(device)), device, (_Params,))
