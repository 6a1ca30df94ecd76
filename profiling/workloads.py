"""What can be measured, as it is spelled on the command line."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

GEMM_FORMATS = ("nvfp4", "mxfp4", "int4", "int4-sym", "fp8", "bf16")
MODEL_FORMATS = ("nvfp4", "mxfp4", "int4", "fp8", "bf16")
PEERS = ("cublas", "humming")
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("configs").glob("*.json"))}

# The workloads of whole_model/traffic.py. The last two fill the card, with more sequences in a step.
TRAFFIC = (
    "b1", "b8", "b64", "b256", "b64_sampled", "b8_16k", "prefill_32k", "first_ms", "first_ms_cached_16k", "chat",
    "documents", "threads", "tasks", "1k_1k", "2k_128",
)  # fmt: skip
ENGINE_LIMITS = ("kv_cache_tokens", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")  # for those

DECODE_PROMPT, PREFILL_BATCH, PREFILL_PROMPT = 512, 8, 2048

_COUNT = r"\s*([1-9][0-9]{0,8})\s*"


@dataclass(frozen=True)
class Shape:
    """A weight of N outputs by K inputs."""

    n: int
    k: int
    name: str = ""

    @staticmethod
    def parse(text: str) -> "Shape":
        match = re.fullmatch(rf"(?:([^=]+)=)?{_COUNT}[xX*]{_COUNT}", text)
        if not match:
            raise ValueError(f"the shape is {text!r}; expected NxK or NAME=NxK, such as 6144x4096")
        return Shape(int(match[2]), int(match[3]), (match[1] or "").strip())

    def __str__(self) -> str:
        return f"{self.name} {self.n}x{self.k}".strip()


LLAMA_SHAPES = (
    Shape(6144, 4096, "qkv"),
    Shape(4096, 4096, "o"),
    Shape(28672, 4096, "gate_up"),
    Shape(4096, 14336, "down"),
)


def split_format(text: str, formats: tuple[str, ...]) -> tuple[str, str | None]:
    """NAME[:FORMAT]. A path may have a colon of its own."""
    name, colon, format = text.rpartition(":")
    if not colon or Path(text).exists():
        return text, None
    if format.strip().lower() not in formats:
        raise ValueError(f"the format in {text!r} is {format!r}; expected one of {', '.join(formats)}")
    return name, format.strip().lower()


@dataclass(frozen=True)
class Workload:
    """A batch of prompts of one length, to be prefilled or to be decoded from."""

    phase: Literal["decode", "prefill"]
    batch: int
    prompt: int

    @staticmethod
    def parse(text: str) -> "Workload":
        match = re.fullmatch(rf"(decode|prefill)(?::{_COUNT}(?:[x*]{_COUNT})?)?", text.strip().lower())
        if not match:
            raise ValueError(
                f"the workload is {text!r}; expected decode or prefill, then :BATCH or :BATCHxPROMPT, "
                "such as decode:8 or prefill:8x2048"
            )
        if match[1] == "decode":
            return Workload("decode", int(match[2] or 1), int(match[3] or DECODE_PROMPT))
        return Workload("prefill", int(match[2] or PREFILL_BATCH), int(match[3] or PREFILL_PROMPT))

    def __str__(self) -> str:
        return f"{self.phase}:{self.batch}x{self.prompt}"


def parse_workload(text: str) -> Workload | str:
    """A batch, or one of the names in TRAFFIC."""
    try:
        return text.strip().lower() if text.strip().lower() in TRAFFIC else Workload.parse(text)
    except ValueError as error:
        raise ValueError(f"{error}; or one of {', '.join(TRAFFIC)}") from None
