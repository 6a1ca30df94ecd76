"""How a checkpoint is to be run."""

from dataclasses import dataclass

from cutlass_plans.weights import QUANTIZABLE

from .choices import ACTIVATIONS, checked_choice

KV_CACHE_DTYPES = {"auto": "auto", "bfloat16": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}  # with vLLM's spellings


@dataclass(frozen=True)
class Options:
    """The arguments of `LLM` with these names, and two more."""

    quantize: str | None = None
    activations: str = "auto"
    deterministic: bool = False
    kv_cache_dtype: str = "auto"  # becomes "auto", which is BF16, or "fp8"
    ignore: tuple[str, ...] = ()  # of `mirgemm quantize`: patterns of the layers that `quantize` leaves in BF16
    head_only: bool = False  # of a drafter: `quantize` is for its copy of the head, and its layers stay as stored

    def __post_init__(self) -> None:
        if self.quantize is not None:
            object.__setattr__(self, "quantize", checked_choice("quantize", self.quantize, QUANTIZABLE))
        object.__setattr__(self, "activations", checked_choice("activations", self.activations, ACTIVATIONS))
        spelling = checked_choice("kv_cache_dtype", self.kv_cache_dtype, tuple(KV_CACHE_DTYPES))
        object.__setattr__(self, "kv_cache_dtype", KV_CACHE_DTYPES[spelling])
        if self.deterministic not in (True, False):
            raise ValueError(f"deterministic is {self.deterministic!r}; expected True or False")
