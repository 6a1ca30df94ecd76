"""Triton functions as kernels: compiled ahead with no GPU, cached and launched like any other, without Triton."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from ctypes import c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata, util
from pathlib import Path
from typing import Any

from ..errors import PlanError
from .kernel import Binary, source_digest

_COMPILER = Path(__file__).with_name("triton_compiler.py")
_OPTIONS = {"enable_fp_fusion": True}  # the default up to Triton 3.9, but not after it
_SCALARS = {"i32": c_int32, "i64": c_int64, "u32": c_uint32, "u64": c_uint64, "fp32": c_float}


@dataclass(frozen=True)
class TritonFunction:
    """A `@triton.jit` function with its compile-time arguments, for any target. Keep it: it remembers its binaries.

    `signature` has a type for each run-time parameter, such as "*bf16:16 i64:8 fp32". The number after a colon is
    a promise, checked at launch, that the address or value is a multiple of it. The function's module must import
    its helpers as `from .name import ...` or `from cutlass_plans.name import ...`, so that the cache key covers them.
    """

    path: str  # "package.module:function"
    signature: str
    constants: tuple[tuple[str, Any], ...] = ()
    warps: int = 4
    stages: int = 1
    _loaded: dict[int, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, path: str, signature: str, *, warps: int = 4, stages: int = 1, **constants: Any) -> "TritonFunction":
        return cls(path, " ".join(signature.split()), tuple(constants.items()), warps, stages)

    def kernel(self, arch: str) -> "TritonKernel":
        return TritonKernel(self, arch)

    def launch(self, grid: tuple[int, ...], *arguments: Any, dependent: bool = True) -> None:
        """Run on the current stream of the first argument's device. Pointers are tensors, or None if never followed."""
        if 0 in grid:
            return
        values = list(arguments)
        for index in self._pointers:
            values[index] = 0 if values[index] is None else values[index].data_ptr()
        for index, multiple in self._multiples:
            if values[index] % multiple:
                raise ValueError(f"Argument {index} of {self.path} must be a multiple of {multiple}: {values[index]}.")
        self._run(grid, arguments, values, dependent)

    def _run(self, grid: tuple[int, ...], arguments: tuple[Any, ...], values: list[Any], dependent: bool) -> None:
        device = arguments[0].get_device()
        function = self._loaded.get(device) or self._load(arguments[0].device)
        function.launch((*grid, 1, 1)[:3], *values, 0, 0, dependent=dependent)

    @cached_property
    def parameters(self) -> list[tuple[str, int]]:
        """Each run-time parameter's type, and what it is a multiple of."""
        parts = (parameter.partition(":") for parameter in self.signature.split())
        return [(kind, int(multiple or 1)) for kind, _, multiple in parts]

    @cached_property
    def _pointers(self) -> list[int]:
        return [index for index, (kind, _) in enumerate(self.parameters) if kind.startswith("*")]

    @cached_property
    def _multiples(self) -> list[tuple[int, int]]:
        return [(index, multiple) for index, (_, multiple) in enumerate(self.parameters) if multiple > 1]

    def _load(self, device: Any) -> Any:
        from .launch import device_arch, load  # it imports torch, which compiling does not need

        signature = [c_void_p if kind.startswith("*") else _SCALARS[kind] for kind, _ in self.parameters]
        signature += [c_void_p, c_void_p]  # Triton adds these, for scratch memory that our kernels do not use
        self._loaded[device.index] = load(self.kernel(device_arch(device)), device.index, tuple(signature))
        return self._loaded[device.index]


@dataclass(frozen=True)
class TritonKernel:
    function: TritonFunction
    arch: str

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self.function).encode()).hexdigest()
        return f"{self.function.path.partition(':')[2]}_{digest[:10]}"

    @property
    def interface(self) -> str:
        spec = util.find_spec(self.function.path.partition(":")[0])
        assert spec is not None and spec.origin is not None
        return source_digest(*sorted(_with_helpers(Path(spec.origin))))

    def ingredients(self) -> dict[str, str]:
        try:
            version = metadata.version("triton")
        except metadata.PackageNotFoundError:
            raise PlanError(
                "Triton was not found. Install it with `pip install triton`, or run from a bundle that "
                "`mirgemm precompile` made on another machine."
            ) from None
        return {
            "function": repr(self.function),
            "source": self.interface,
            "driver": source_digest(_COMPILER),
            "options": repr(_OPTIONS),
            "arch": self.arch,
            "triton": version,
        }

    def build(self) -> Binary:
        # In a process of its own, Triton runs in parallel, and neither reads the user's settings nor fills their cache.
        function = self.function
        request = {
            "path": function.path,
            "parameters": function.parameters,
            "constants": dict(function.constants),
            "capability": int(re.sub(r"\D", "", self.arch)),
            "options": {"num_warps": function.warps, "num_stages": function.stages, **_OPTIONS},
        }
        with tempfile.TemporaryDirectory(prefix="mirgemm-") as folder:
            environment = {key: value for key, value in os.environ.items() if not key.startswith("TRITON_")}
            environment |= {"TRITON_CACHE_DIR": folder, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            command = [sys.executable, "-P", str(_COMPILER), json.dumps(request), folder]
            result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            if result.returncode:
                raise PlanError(f"Triton failed to compile {function.path} for {self.arch}:\n{result.stderr[-8000:]}")
            image, launch = Path(folder, "kernel.cubin").read_bytes(), Path(folder, "launch.json").read_bytes()
        return Binary(image, **json.loads(launch))


def _with_helpers(file: Path) -> set[Path]:
    helpers = re.findall(r"^from (cutlass_plans)?\.(\w+) import", file.read_text(encoding="utf-8"), re.MULTILINE)
    files = ((_COMPILER.parents[1] if shared else file.parent) / f"{name}.py" for shared, name in helpers)
    return {file}.union(*map(_with_helpers, files))
