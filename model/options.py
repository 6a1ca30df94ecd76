"""How a checkpoint is to be run."""

from dataclasses import dataclass

from cutlass_plans.weights import QUANTIZABLE

from .choices import ACTIVATIONS, checked_choice


@dataclass(frozen=True)
class Options:
    """The arguments of `LLM` with these names, and one more."""

    quantize: str | None = None
    activations: str = "auto"
    deterministic: bool = False
    ignore: tuple[str, ...] = ()  # of `mirgemm quantize`: patterns of the layers that `quantize` leaves in BF16

    def __post_init__(self) -> None:
        if self.quantize is not None:
            object.__setattr__(self, "quantize", checked_choice("quantize", self.quantize, QUANTIZABLE))
        object.__setattr__(self, "activations", checked_choice("activations", self.activations, ACTIVATIONS))
        if self.deterministic not in (True, False):
            raise ValueError(f"deterministic is {self.deterministic!r}; expected True or False")
