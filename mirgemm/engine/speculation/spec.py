"""All that speculation needs for one model, known without weights or a GPU."""

from dataclasses import dataclass
from functools import cached_property

from cutlass_plans.runtime import Kernel
from mirgemm.engine.capacity import Reserve
from mirgemm.engine.kernels.accept import ACCEPT
from mirgemm.engine.kernels.select import SELECT
from mirgemm.engine.speculation.cost import Cost
from mirgemm.model.architectures import DeltaNetDescription
from mirgemm.model.cache import PageGroup
from mirgemm.model.drafters import DFlash, Drafter, DrafterFiles, open_dflash, open_mtp, resolve_drafter
from mirgemm.model.journal import journal_bytes
from mirgemm.model.kernels.delta_net import MOST_VERIFIED_ROWS, verifying_kernels
from mirgemm.model.kernels.prefill import attend_rows_kernels
from mirgemm.model.spec import ModelSpec
from mirgemm.speculative_config import MOST_DRAFTS, SpeculativeConfig

_NGRAM_DRAFTS = 7


@dataclass(frozen=True)
class SpeculationSpec:
    config: SpeculativeConfig
    drafts: int  # the most of one sequence in a round
    target: ModelSpec
    drafter: ModelSpec | None = None
    stand_in: Drafter | None = None  # the drafter without its weights

    @staticmethod
    def resolve(config: SpeculativeConfig, target: ModelSpec, weights: bool = False) -> "SpeculationSpec":
        """Refuses a drafter that does not fit. With `weights`, the drafter's are fetched."""
        wanted = config.num_speculative_tokens
        most = MOST_VERIFIED_ROWS - 1 if target.description.state_bytes else MOST_DRAFTS
        if config.method == "ngram":
            return SpeculationSpec(config, min(wanted or _NGRAM_DRAFTS, most), target)
        own, quantize = target.checkpoint, config.quantization
        if config.model is None:
            checkpoint = open_mtp(target, quantize)
        else:
            model = config.model
            files = model if isinstance(model, DrafterFiles) else DrafterFiles.locate(model, config.revision)
            checkpoint = open_dflash(files, own, quantize, weights)
        drafter, stand_in = resolve_drafter(checkpoint, target)
        usual = checkpoint.architecture.drafts
        if wanted and wanted > usual and not stand_in.is_sequential:
            raise ValueError(
                f"speculative_config: num_speculative_tokens is {wanted}; expected at most {usual}, one less than the "
                f"block_size of {config.model}."
            )
        return SpeculationSpec(config, min(wanted or usual, most), target, drafter, stand_in)

    @property
    def page_groups(self) -> tuple[PageGroup, ...]:
        """They follow the target's."""
        return self.stand_in.page_groups if self.stand_in else ()

    @property
    def weight_bytes(self) -> int:
        return self.drafter.weight_bytes if self.drafter else 0

    @property
    def reserve(self) -> Reserve:
        taps = len(self.stand_in.taps) if self.stand_in else 0
        description = self.target.description
        return Reserve(self.drafts, taps * description.hidden_size, journal_bytes(description))

    @property
    def kernels(self) -> list[Kernel]:
        """The binaries that it may launch, of which the target has some anyway."""
        if not (arch := self.target.arch):
            return []
        kernels = [
            ACCEPT.kernel(arch),
            *_verifying_kernels(self.target, arch),
            *(self.drafter.kernels if self.drafter else []),
        ]
        if self.drafter and isinstance(self.stand_in, DFlash):
            kernels += _verifying_kernels(self.drafter, arch) + [SELECT.kernel(arch)] * bool(self.stand_in.selector)
        return kernels

    @cached_property
    def target_cost(self) -> Cost:
        return Cost.of(self.target.projections.values())

    @cached_property
    def drafter_cost(self) -> Cost | None:
        if not (self.drafter and self.stand_in):
            return None
        heads = (each for (first, *_), each in self.target.projections.items() if first.role in ("head", "embedding"))
        return Cost.of([*self.drafter.projections.values(), *(() if self.stand_in.head else heads)])


def _verifying_kernels(spec: ModelSpec, arch: str) -> list[Kernel]:
    kernels = []
    for attention in dict.fromkeys(layer.attention for layer in spec.description.layers):
        if isinstance(attention, DeltaNetDescription):
            kernels += verifying_kernels(attention, arch, spec.options.deterministic)
        else:
            kernels += attend_rows_kernels(attention, arch, spec.options.deterministic, decode=True)
    return kernels
