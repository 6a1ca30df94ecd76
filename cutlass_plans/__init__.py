"""Matrix products as plans: CUTLASS kernels that are emitted, compiled, cached and chosen for a shape."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import PlanError

if TYPE_CHECKING:
    from .binaries.precompile import Shape, precompile
    from .binaries.store import using_bundle
    from .encoding import Gate
    from .packing import PackedWeight, pack, pack_gated, stack_experts
    from .plan import Plan, make_plan
    from .product import matmul
    from .quantization import quantize
    from .selection import Card, Choice, candidates
    from .spec import Spec
    from .weight import Weight

# A name is imported on first use: a compiler's process, or `mirgemm plans list`, should not wait for torch.
_HOMES = {
    "binaries.precompile": ("Shape", "precompile"),
    "binaries.store": ("using_bundle",),
    "encoding": ("Gate",),
    "packing": ("PackedWeight", "pack", "pack_gated", "stack_experts"),
    "plan": ("Plan", "make_plan"),
    "product": ("matmul",),
    "quantization": ("quantize",),
    "selection": ("Card", "Choice", "candidates"),
    "spec": ("Spec",),
    "weight": ("Weight",),
}

__all__ = [
    "Card", "Choice", "Gate", "PackedWeight", "Plan", "PlanError", "Shape", "Spec", "Weight", "candidates", "make_plan",
    "matmul", "pack", "pack_gated", "precompile", "quantize", "stack_experts", "using_bundle",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f".{home}", __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
