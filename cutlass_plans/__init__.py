"""GEMMs as plans: CUTLASS kernels that are emitted, compiled, cached and chosen for a shape."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import PlanError

if TYPE_CHECKING:
    from .gemm.multiply import matmul
    from .gemm.plan import Plan
    from .gemm.planning import make_plan
    from .gemm.quantizer import quantize_input
    from .gemm.selection import Card, Choice, candidates
    from .gemm.shapes import Shape, precompile
    from .gemm.spec import Spec
    from .runtime.store import using_bundle
    from .weights.encoding import Gate
    from .weights.packing import PackedWeight, pack, pack_gated, stack_experts
    from .weights.quantization import quantize
    from .weights.weight import Weight

# A name is imported on first use: a compiler's process, or `mirgemm plans list`, should not wait for torch.
_HOMES = {
    "gemm.shapes": ("Shape", "precompile"),
    "runtime.store": ("using_bundle",),
    "weights.encoding": ("Gate",),
    "weights.packing": ("PackedWeight", "pack", "pack_gated", "stack_experts"),
    "gemm.plan": ("Plan",),
    "gemm.planning": ("make_plan",),
    "gemm.quantizer": ("quantize_input",),
    "gemm.multiply": ("matmul",),
    "weights.quantization": ("quantize",),
    "gemm.selection": ("Card", "Choice", "candidates"),
    "gemm.spec": ("Spec",),
    "weights.weight": ("Weight",),
}

__all__ = [
    "Card", "Choice", "Gate", "PackedWeight", "Plan", "PlanError", "Shape", "Spec", "Weight", "candidates", "make_plan",
    "matmul", "pack", "pack_gated", "precompile", "quantize", "quantize_input", "stack_experts", "using_bundle",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f".{home}", __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
