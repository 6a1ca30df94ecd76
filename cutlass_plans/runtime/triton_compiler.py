"""The program that `TritonKernel.build` runs: `triton_compiler.py REQUEST FOLDER`."""

import contextlib
import io
import json
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def compile_function(request: dict[str, Any]) -> Any:
    function, constants = pkgutil.resolve_name(request["path"]), request["constants"]
    signature = dict.fromkeys(function.arg_names, "constexpr")
    names = [name for name in function.arg_names if name not in constants]
    promises = {}
    for name, (kind, multiple) in zip(names, request["parameters"], strict=True):
        signature[name] = kind
        if multiple > 1:
            promises[(function.arg_names.index(name),)] = [["tt.divisibility", multiple]]
    source = ASTSource(function, signature, constants, promises)
    return triton.compile(source, target=GPUTarget("cuda", request["capability"], 32), options=request["options"])


def main(request: str, folder: str) -> None:
    triton.knobs.nvidia.dump_ptxas_log = True
    with contextlib.redirect_stdout(io.StringIO()) as output:
        kernel = compile_function(json.loads(request))
    if kernel.metadata.global_scratch_size:
        sys.exit("The kernel needs scratch memory, which our launches do not provide.")
    log = output.getvalue()
    launch = {
        "entry": kernel.metadata.name,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "registers": max(map(int, re.findall(r"Used (\d+) registers", log))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        "toolchain": f"Triton {triton.__version__}",
        "log": log,
    }
    Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
    Path(folder, "launch.json").write_text(json.dumps(launch), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
