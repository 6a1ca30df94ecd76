"""What the benchmarks measure, and its JSON file."""

import json
import math
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.timeline import Charge

VERSION = 1  # a field that is added later needs a default, so that older files still open

OURS, OURS_APART, CUBLAS, HUMMING = "mirgemm", "mirgemm, no overlap", "cuBLAS BF16", "Humming"
CUBLAS_FP8 = "cuBLAS FP8"
BY_FP8 = " x fp8"  # ends the format of a GEMM with FP8 inputs


@dataclass(frozen=True)
class Machine:
    device: str
    torch: str
    cuda: str | None
    bytes_per_second: float
    flops_per_second: float

    def least_seconds(self, nbytes: float, flops: float) -> float:
        """The roofline: no kernel that moves these bytes and does these operations is much faster."""
        return max(nbytes / self.bytes_per_second, flops / self.flops_per_second)


@dataclass(frozen=True)
class Tile:
    name: str
    predicted_us: float
    us: float


@dataclass(frozen=True)
class Product:
    """One shape, format and token count."""

    shape: str
    format: str
    tokens: int
    nbytes: int  # of the weight, the input and the output
    flops: int
    us: dict[str, float]  # by contestant; one whose result was wrong is left out
    tile: str | None = None
    tiles: list[Tile] = field(default_factory=list)

    def on(self, machine: Machine) -> Machine:
        """The machine's rates for this GEMM. FP8 tensor cores are twice as fast."""
        return replace(machine, flops_per_second=machine.flops_per_second * (2 if self.format.endswith(BY_FP8) else 1))


@dataclass(frozen=True)
class Fusion:
    layer: str
    format: str
    tokens: int
    fused_us: float
    separate_us: float


@dataclass(frozen=True)
class HostCost:
    """Of one eager call."""

    layer: str
    format: str
    us: float
    peer_us: float  # of `F.linear`


@dataclass(frozen=True)
class Rate:
    workload: str
    tokens_per_second: float
    limit: float  # the roofline's rate


@dataclass(frozen=True)
class Figure:
    """Of a named workload. More is better, except in "ms"."""

    workload: str
    value: float
    unit: str

    def __str__(self) -> str:
        return f"{self.value:,.{0 if self.value >= 100 else 2}f} {self.unit}"


@dataclass(frozen=True)
class Timeline:
    """One decode step, or one whole prefill."""

    workload: str
    charges: list[Charge]
    wall_us: float  # of the same work with no tracing
    host_us: float  # the part of that in which the host worked, rather than waited for the GPU
    kv_bytes: int  # that a decode step must read

    @property
    def elapsed_us(self) -> float:
        return sum(charge.gap_us + charge.own_us for charge in self.charges)


@dataclass(frozen=True)
class Memory:
    checkpoint_bytes: int
    weight_bytes: int
    peak_bytes: int | None  # while loading; known on a GPU only


@dataclass(frozen=True)
class ModelRun:
    model: str
    format: str
    rates: list[Rate] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    memory: Memory | None = None
    figures: list[Figure] = field(default_factory=list)


@dataclass(frozen=True)
class Results:
    command: str
    machine: Machine
    deterministic: bool = False
    products: list[Product] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)
    host_costs: list[HostCost] = field(default_factory=list)
    models: list[ModelRun] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1) + "\n"

    @staticmethod
    def read(path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())
            if not isinstance(document, dict) or "version" not in document:
                raise ValueError("it has no version")
            if document["version"] != VERSION:
                raise ValueError(f"its version is {document['version']!r}, and this mirgemm reads {VERSION}")
            results: Results = _build(Results, document, "results")
        except (ValueError, TypeError, RecursionError) as error:
            raise ProfilingError(f"{path} is not a file of `mirgemm-profile --json`: {error}") from None
        return results


def _build(kind: Any, value: Any, where: str) -> Any:
    """The value of an annotated type that some JSON stands for."""
    container, parts = get_origin(kind) or kind, get_args(kind)
    if container is UnionType:
        return None if value is None and NoneType in parts else _build(parts[0], value, where)
    expected: Any = dict if is_dataclass(container) else int | float if kind is float else container
    if not isinstance(value, expected) or (kind in (int, float) and not 0 <= value < math.inf):
        raise ValueError(f"{where} is {value!r:.40}; expected {container.__name__}")
    if container is list:
        return [_build(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if container is dict:
        return {key: _build(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if expected is dict:
        hints = get_type_hints(kind)
        return kind(**{name: _build(hints[name], value[name], f"{where}.{name}") for name in hints if name in value})
    return value
