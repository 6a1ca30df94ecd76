"""The GEMMs of published models from 4B to 32B, to which the cost model is fitted."""

from typing import NamedTuple

from mirgemm.profiling.workloads import Shape


class Dimensions(NamedTuple):
    hidden: int
    attention: tuple[tuple[int, int], ...]  # for each kind of layer, the width of its fused inputs and of its output
    feed_forward: int

    @property
    def shapes(self) -> list[Shape]:
        pairs = [pair for fused, out in self.attention for pair in ((fused, self.hidden), (self.hidden, out))]
        pairs += [(2 * self.feed_forward, self.hidden), (self.hidden, self.feed_forward)]
        return [Shape(n, k) for n, k in dict.fromkeys(pairs)]


DENSE = {
    "gemma-3-4b": Dimensions(2560, ((4096, 2048),), 10240),
    "qwen3-4b": Dimensions(2560, ((6144, 4096),), 9728),
    "qwen2.5-7b": Dimensions(3584, ((4608, 3584),), 18944),
    "llama-3.1-8b": Dimensions(4096, ((6144, 4096),), 14336),
    "qwen3-8b": Dimensions(4096, ((6144, 4096),), 12288),
    "gemma-3-12b": Dimensions(3840, ((8192, 4096),), 15360),
    "qwen3-14b": Dimensions(5120, ((7168, 5120),), 17408),
    "mistral-small-24b": Dimensions(5120, ((6144, 4096),), 32768),
    "qwen3.6-27b": Dimensions(5120, ((14336, 6144), (16384, 6144)), 17408),
    "gemma-4-31b": Dimensions(5376, ((16384, 8192), (18432, 16384)), 21504),
    "qwen3-32b": Dimensions(5120, ((10240, 8192),), 25600),
    "qwen3.6-35b-a3b": Dimensions(2048, ((9216, 4096), (12288, 4096)), 512),  # with its shared expert
}

# The hidden size, an expert's width, the experts, and how many of them a token takes.
EXPERTS = {
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "gemma-4-26b-a4b": (2816, 704, 128, 8),
    "qwen3.6-35b-a3b": (2048, 512, 256, 8),
}
HIDDEN_SIZES = {model.hidden for model in DENSE.values()} | {hidden for hidden, *_ in EXPERTS.values()}

# What stays in BF16 in a quantized model: gpt-oss's attention, routers, DeltaNet's gates, and heads.
UNQUANTIZED = (Shape(5120, 2880), Shape(2880, 4096), Shape(32, 2880), Shape(256, 2048), Shape(96, 5120))
HEADS = (Shape(128256, 4096), Shape(201088, 2880))

# Small M is also timed inside these.
MODELS = ("llama-3.1-8b:nvfp4", "llama-3.1-8b:int4", "qwen3-8b:nvfp4", "qwen3.6-27b:int4", "gpt-oss-20b")


def parse_shapes(text: str) -> list[Shape]:
    """One shape, or the projections of a model."""
    model = DENSE.get(text.strip().lower())
    return model.shapes if model else [Shape.parse(text)]
