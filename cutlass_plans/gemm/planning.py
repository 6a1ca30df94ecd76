"""From a spec to its plan: selects a kernel, and makes sure that its binary has passed its trial."""

from dataclasses import replace
from functools import lru_cache

import torch

from .plan import Plan, build_plan
from .selection import Card, Choice, candidates
from .spec import Spec
from .stock.epilogue import SeparateEpilogue
from .trial import kernel_of, try_gemms


def make_plan(spec: Spec, device: torch.device | str = "cuda", choice: Choice | None = None) -> Plan:
    """The plan for `spec`, with the best of its `candidates` or with the given one. Compiles its kernel if need be."""
    device = torch.device(device)
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; a plan needs a CUDA device, but `matmul` runs on the CPU too")
    index = torch.cuda.current_device() if device.index is None else device.index
    plan = plan_on(spec, index, choice)
    if not plan.choice.stream_k:
        return plan
    whole = next(each for each in candidates(spec, Card.of(index)) if not each.stream_k)
    return replace(plan, _without_workspace=plan_on(spec, index, whole))


@lru_cache(maxsize=4096)
def plan_on(spec: Spec, index: int, choice: Choice | None = None) -> Plan:
    if not 0 < spec.tokens < 1 << 30 or spec.out_dtype not in (torch.bfloat16, torch.float32):
        found = f"{spec.tokens} tokens of {spec.out_dtype}"
        raise ValueError(f"the spec has {found}; expected 1 to 2^30, of bfloat16 or float32")
    possible = candidates(spec, Card.of(index))
    if not possible:
        raise ValueError(f"no kernel for {Card.of(index).arch} can run {spec}")
    if choice is not None and choice not in possible:
        raise ValueError(f"{choice} cannot run {spec}; expected one of its candidates")
    choice = choice or possible[0]
    epilogues = SeparateEpilogue.kernels(spec.form, Card.of(index).arch) if spec.form.block_scaled else []
    try_gemms([kernel_of(choice, spec, Card.of(index)), *epilogues], index)
    return build_plan(spec, choice, index)
