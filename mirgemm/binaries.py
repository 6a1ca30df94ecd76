"""Every binary that an `LLM` can reach: what start-up loads, what `precompile` builds, and what `check` looks for."""

from cutlass_plans.runtime import Kernel
from mirgemm.engine.kernels.blocks import BLOCK, MOST_BLOCKS, SUMMARIZE
from mirgemm.engine.kernels.draw import PICK
from mirgemm.engine.kernels.edits import BIAS, MASK, PENALIZE
from mirgemm.engine.kernels.filters import FIND_CUTOFF
from mirgemm.engine.kernels.score import RANK
from mirgemm.engine.kernels.unpack import UNPACK
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.model.loading import Options, resolve
from mirgemm.model.spec import ModelSpec


def engine_kernels(arch: str) -> list[Kernel]:
    return [function.kernel(arch) for function in (UNPACK, BIAS, MASK, PENALIZE, FIND_CUTOFF, SUMMARIZE, PICK, RANK)]


def all_kernels(checkpoint: Checkpoint, options: Options, arch: str) -> list[Kernel]:
    return kernels_of(resolve(checkpoint, options, arch), arch)


def kernels_of(spec: ModelSpec, arch: str) -> list[Kernel]:
    if (vocab_size := spec.checkpoint.description.vocab_size) > BLOCK * MOST_BLOCKS:
        raise CheckpointError(f"config.json: vocab_size is {vocab_size}; expected at most {BLOCK * MOST_BLOCKS}")
    return list(dict.fromkeys([*spec.kernels, *engine_kernels(arch)]))


def precompile_flags(options: Options, revision: str | None = None) -> list[str]:
    """What `mirgemm precompile` must be told to build these binaries, for messages that suggest it."""
    return [
        *(["--revision", revision] if revision else []),
        *(["--quantize", options.quantize] if options.quantize else []),
        *(["--activations", options.activations] if options.activations != "auto" else []),
        *(["--deterministic"] if options.deterministic else []),
    ]
