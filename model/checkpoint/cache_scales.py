"""The scales that a quantizer has calibrated for an FP8 KV cache. A key or value is its code times its scale."""

import torch
from torch import Tensor

from ..settings import Settings
from .tensors import FLOATS, SCALAR, Tensors

# Under a layer's attention, with `k` or `v` for `{x}`. The first that is present counts.
_SPELLINGS = (
    "{x}_scale",  # compressed-tensors, and quant_method fp8
    "{x}_proj.{x}_scale",  # Model Optimizer
    "{x}_proj.output_scale",  # older compressed-tensors
    "kv_scale",  # older quant_method fp8: one for both
)


def declared_cache(config: Settings) -> str | None:
    """The KV cache that a quantization config was calibrated for: "fp8", some other name, or None."""
    scheme = config.get("kv_cache_quant_algo", config.get("kv_cache_scheme"))
    if isinstance(scheme, dict):
        return f"{'int' if scheme.get('type') == 'int' else 'fp'}{scheme.get('num_bits', 8)}"
    return None if scheme is None else "fp8" if scheme == "static" else str(scheme).lower()


def find_cache_scale(tensors: Tensors, attention: str, x: str, kv_heads: int) -> str | None:
    """The name of the scale of the keys ("k") or values ("v") of the module `attention`. Its header is checked."""
    if f"{attention}.{x}_proj.{x}_bias" in tensors:  # the scale is then for what is left without that bias
        return None
    names = (f"{attention}.{spelling.format(x=x)}" for spelling in _SPELLINGS)
    if name := next((name for name in names if name in tensors), None):
        tensors.expect(name, FLOATS, *SCALAR, (kv_heads,), (kv_heads, 1), (kv_heads, 1, 1))
    return name


def read_cache_scale(tensors: Tensors, name: str) -> Tensor:
    """Float32 on the CPU: one value, or one for each KV head."""
    scale = tensors.read(name, torch.device("cpu")).float().flatten()
    if scale.min() < torch.finfo(torch.float32).tiny:
        tensors.refuse(name, f"holds {float(scale.min()):g}; a scale of the KV cache must be positive")
    return scale
