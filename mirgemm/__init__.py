"""4-bit, FP8 and BF16 language models on NVIDIA GPUs, on CUTLASS plans."""

from importlib import import_module
from typing import TYPE_CHECKING

# A name is imported on first use, so that `mirgemm --help` does not wait for torch.
_HOMES = {
    "LLM": "mirgemm.llm",
    "AsyncLLM": "mirgemm.async_llm",
    "Session": "mirgemm.session",
    "Answer": "mirgemm.answer",
    "Delta": "mirgemm.completion",
    "Stats": "mirgemm.stats",
    "SamplingParams": "mirgemm.sampling_params",
    "Completion": "mirgemm.completion",
    "Linear": "mirgemm.model.modules",
    "ProjectionPack": "mirgemm.model.modules",
    "SwiGLU": "mirgemm.model.modules",
    "swap_linears": "mirgemm.model.modules",
    "CheckpointError": "mirgemm.model.checkpoint",
    "load_weight": "mirgemm.model.loading",
    "Weight": "cutlass_plans.weights.weight",
    "quantize": "cutlass_plans.weights.quantization",
}

__all__ = [
    "LLM",
    "Answer",
    "AsyncLLM",
    "CheckpointError",
    "Completion",
    "Delta",
    "Linear",
    "ProjectionPack",
    "SamplingParams",
    "Session",
    "Stats",
    "SwiGLU",
    "Weight",
    "load_weight",
    "quantize",
    "swap_linears",
]

if TYPE_CHECKING:
    from cutlass_plans.weights import Weight, quantize
    from mirgemm.answer import Answer
    from mirgemm.async_llm import AsyncLLM
    from mirgemm.completion import Completion, Delta
    from mirgemm.llm import LLM
    from mirgemm.model.checkpoint import CheckpointError
    from mirgemm.model.loading import load_weight
    from mirgemm.model.modules import Linear, ProjectionPack, SwiGLU, swap_linears
    from mirgemm.sampling_params import SamplingParams
    from mirgemm.session import Session
    from mirgemm.stats import Stats
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'mirgemm' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
