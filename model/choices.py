"""Arguments that the decoder's options and the public layers have in common."""

from collections.abc import Sequence

import torch

from cutlass_plans.runtime import TARGETS
from cutlass_plans.runtime.launch import device_arch

from .errors import ActivationsError

ACTIVATIONS = ("auto", "bf16", "fp8", "fp4")


def checked_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return choice


def target_of(device: torch.device) -> str | None:
    return device_arch(device) if device.type == "cuda" else None


def check_fp8_target(arch: str | None) -> None:
    if arch is not None and not TARGETS[arch].has_wgmma:
        raise ActivationsError(f'activations is "fp8", which needs Hopper, but the target is {arch}. Use "auto".')


def has_fp4_cores(arch: str | None) -> bool:
    return arch is not None and TARGETS[arch].fp4_instruction is not None
