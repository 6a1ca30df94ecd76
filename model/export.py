"""Writes a BF16 checkpoint as a quantized one, in compressed-tensors' spelling, whole or not at all."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from .architectures.parts import Matrix
from .checkpoint import Checkpoint
from .checkpoint.compressed_tensors import quantization_config, spelled
from .checkpoint.files import INDEX, SINGLE, TEXT_FILES
from .checkpoint.patterns import matches, matches_layer
from .options import Options
from .schemes import Schemes

SHARD_BYTES = 2 << 30  # the most that is held in memory, but for one large tensor
_COPIED = (*TEXT_FILES, "preprocessor_config.json", "processor_config.json", "LICENSE*", "NOTICE*")
_WRITTEN = (*_COPIED, "config.json", INDEX, "model*.safetensors")
_log = logging.getLogger("mirgemm")


def export(
    checkpoint: Checkpoint,
    format: str,
    out: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    search: bool = True,
    overwrite: bool = False,
    ignore: Sequence[str] = (),
) -> int:
    """Returns the bytes of the tensors. `device` does the quantizing; `search` is that of `quantize`.

    The layers that `ignore` matches stay in BF16.
    """
    schemes = Schemes(checkpoint, Options(quantize=format, ignore=tuple(ignore)), None)
    out = Path(out).expanduser().resolve()
    assert checkpoint.folder is not None and schemes.options.quantize is not None
    _check_ignore(schemes)
    check_destination(out, overwrite, checkpoint.folder)
    out.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_beside(out) as scratch:
        new, plain = Path(scratch, "new"), list[str]()
        new.mkdir()
        size = _write_shards(_tensors(schemes, torch.device(device), search, plain), new)
        for file in _matching(checkpoint.folder, _COPIED):
            target = new / file.relative_to(checkpoint.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
        quantization = quantization_config(schemes.options.quantize, schemes.group_size, sorted({*plain, "lm_head"}))
        config = checkpoint.json("config.json") | {"quantization_config": quantization}
        (new / "config.json").write_text(json.dumps(config, indent=2) + "\n")  # last: what a kill leaves cannot load

        check_destination(out, overwrite, checkpoint.folder)
        old = out.rename(Path(scratch, "old")) if out.exists() else None
        try:
            new.rename(out)
        finally:
            if old and not out.exists():
                old.rename(out)
    return size


def check_destination(out: Path, overwrite: bool, source: Path | None = None) -> None:
    if not out.exists():
        return
    if not out.is_dir() or out == Path.cwd() or (source and out.samefile(source)):
        raise ValueError(f"{out} is a file, the current folder or the model itself; expected a new folder")
    files = {file for file in out.rglob("*") if not file.is_dir()}
    if files and not overwrite:
        raise ValueError(f"{out} is not empty. Choose another folder, or pass --overwrite to replace it.")
    if foreign := files - _matching(out, _WRITTEN):
        raise ValueError(
            f"{out} holds {min(foreign).relative_to(out)}, which is no part of a checkpoint and would be lost"
        )


@contextmanager
def _scratch_beside(out: Path) -> Iterator[str]:
    """A folder that is locked while it is in use. Those that nobody has locked were left by runs that were killed."""
    prefix = f".{out.name}.partial-"
    for left in [folder for folder in out.parent.iterdir() if folder.name.startswith(prefix) and folder.is_dir()]:
        with suppress(OSError), FileLock(left / "lock", timeout=0):
            if (left / "old").exists() and not out.exists():  # killed between the two renames
                (left / "old").rename(out)
            shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=out.parent) as scratch, FileLock(Path(scratch, "lock")):
        yield scratch


def _check_ignore(schemes: Schemes) -> None:
    checkpoint, matrices = schemes.checkpoint, [matrix for group in schemes.checkpoint.fused_groups for matrix in group]
    if not any(map(schemes.quantizes, matrices)):
        raise ValueError(f"ignore is {list(schemes.options.ignore)}, which leaves no layer to quantize")
    layers = ["lm_head", *(matrix.name.replace("*", "0") for matrix in matrices)]
    modules = {name.rpartition(".")[0] for name in checkpoint.tensors.source.headers}
    for pattern in schemes.options.ignore:
        if not any(matches_layer([pattern], n) for n in layers) and not any(matches([pattern], n) for n in modules):
            _log.warning("ignore has %r, which matches no layer of %s.", pattern, checkpoint.name)


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _tensors(schemes: Schemes, device: torch.device, search: bool, plain: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Under the names that they had. Adds to `plain` the layers that keep their weights."""
    checkpoint = schemes.checkpoint
    tensors = checkpoint.tensors
    prefix = tensors.stored_names["model.norm.weight"].removesuffix("norm.weight")
    # Quantized experts are written one by one, and so are all that share a module with them.
    modules = {_module(matrix) for group in checkpoint.fused_groups for matrix in group if schemes.quantizes(matrix)}
    groups = [group for group in checkpoint.fused_groups if any(_module(matrix) in modules for matrix in group)]
    for group in tqdm(groups, "Quantizing", unit="projection", leave=False):
        for expert, layers in enumerate(checkpoint.read(group, device)):
            for matrix, (weight, bias) in zip(group, schemes.quantized(group, layers, search), strict=True):
                if _module(matrix) not in modules:
                    continue
                name = prefix + matrix.name.replace("*", str(expert)).removeprefix("model.")
                plain += [name] * (weight.format == "bf16")
                for key, tensor in (spelled(weight) | ({} if bias is None else {"bias": bias})).items():
                    yield f"{name}.{key}", tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    replaced = {f"{module}.{key}" for module in modules for key in tensors.under(module)}
    for name, stored in tensors.stored_names.items():
        if name not in replaced:
            header, module = tensors.header(name), stored.rpartition(".")[0]
            if not isinstance(header.dtype, torch.dtype):
                tensors.refuse(name, f"has the unknown type {header.dtype}")
            if len(header.shape) == 2 and name.endswith(".weight"):
                plain.append(module)
            elif module.endswith(".experts"):  # stacked, though other libraries look for each expert's layers
                plain.append(rf"re:{re.escape(module)}\..*")
            yield stored, tensors.read_unchecked(name, torch.device("cpu"))


def _module(matrix: Matrix) -> str:
    """Its own, or that of all the experts."""
    return matrix.name.partition(".*.")[0]


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> int:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = held_bytes = 0

    def flush() -> None:
        try:
            save_file(held, folder / str(len(shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"The weights cannot be written to {folder}: {error}") from None
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            held_bytes = 0
        held[name], held_bytes, total = tensor, held_bytes + tensor.nbytes, total + tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = SINGLE if len(shards) == 1 else f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores umask
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))
    return total
