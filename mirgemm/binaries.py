"""Every binary that an `LLM` can reach: what start-up loads, what `precompile` builds, and what `check` looks for."""

import json
from collections.abc import Mapping
from typing import Any

from cutlass_plans import Card
from cutlass_plans.runtime import CudaKernel, Kernel, TritonKernel
from mirgemm.engine.kernels import trial as engine_trial
from mirgemm.engine.kernels.blocks import BLOCK, MOST_BLOCKS, SUMMARIZE
from mirgemm.engine.kernels.draw import PICK
from mirgemm.engine.kernels.edits import BIAS, MASK, PENALIZE
from mirgemm.engine.kernels.filters import cutoff_kernel
from mirgemm.engine.kernels.score import RANK
from mirgemm.engine.kernels.unpack import UNPACK
from mirgemm.engine.speculation import trial as speculation_trial
from mirgemm.engine.speculation.spec import SpeculationSpec
from mirgemm.model import trial as model_trial
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.model.decoder import Decoder
from mirgemm.model.drafters import Drafter
from mirgemm.model.kernels.comparison import try_kernels
from mirgemm.model.loading import Options, resolve
from mirgemm.model.spec import ModelSpec
from mirgemm.speculative_config import SpeculativeConfig


def engine_kernels(arch: str) -> list[Kernel]:
    functions = UNPACK, BIAS, MASK, PENALIZE, SUMMARIZE, PICK, RANK
    return [*(function.kernel(arch) for function in functions), cutoff_kernel(arch)]


def all_kernels(
    checkpoint: Checkpoint, options: Options, arch: str, speculative: SpeculativeConfig | None = None
) -> list[Kernel]:
    spec = resolve(checkpoint, options, arch)
    return kernels_of(spec, arch, SpeculationSpec.resolve(speculative, spec) if speculative else None)


def kernels_of(spec: ModelSpec, arch: str, speculation: SpeculationSpec | None = None) -> list[Kernel]:
    if (vocab_size := spec.checkpoint.description.vocab_size) > BLOCK * MOST_BLOCKS:
        raise CheckpointError(f"config.json: vocab_size is {vocab_size}; expected at most {BLOCK * MOST_BLOCKS}")
    return list(dict.fromkeys([*spec.kernels, *engine_kernels(arch), *(speculation.kernels if speculation else ())]))


def try_operations(
    kernels: list[Kernel], decoder: Decoder, speculates: bool = False, drafter: Drafter | None = None
) -> None:
    """Raises a PlanError if a kernel of the model or the engine is wrong on this GPU. GEMMs have their own trial."""

    def exercise() -> None:
        model_trial.exercise(decoder, Card.of(decoder.device).multiprocessors)
        engine_trial.exercise(decoder.device)
        if speculates:
            speculation_trial.exercise(decoder, drafter)

    try_kernels([each for each in kernels if isinstance(each, TritonKernel | CudaKernel)], decoder.device, exercise)


def precompile_flags(
    options: Options, revision: str | None = None, speculative_config: Mapping[str, Any] | None = None
) -> list[str]:
    """What `mirgemm precompile` must be told to build these binaries, for messages that suggest it."""
    return [
        *(["--revision", revision] if revision else []),
        *(["--quantize", options.quantize] if options.quantize else []),
        *(["--activations", options.activations] if options.activations != "auto" else []),
        *(["--kv-cache-dtype", options.kv_cache_dtype] if options.kv_cache_dtype != "auto" else []),
        *(["--deterministic"] if options.deterministic else []),
        *(["--speculative-config", json.dumps(dict(speculative_config), default=str)] if speculative_config else []),
    ]
