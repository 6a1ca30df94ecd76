"""Arguments that the decoder's options and the public layers have in common."""

from collections.abc import Sequence

from cutlass_plans.binaries.targets import TARGETS

ACTIVATIONS = ("auto", "bf16", "fp4")


def checked_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return choice


def has_fp4_cores(arch: str | None) -> bool:
    return arch is not None and TARGETS[arch].capability >= (10, 0)
