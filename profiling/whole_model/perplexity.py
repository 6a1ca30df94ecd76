"""`mirgemm-profile perplexity`: what a format, FP8 inputs and an FP8 cache cost a model in quality."""

import math
import platform
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from cutlass_plans.weights import QUANTIZABLE
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.export import export
from mirgemm.model.loading import Options, resolve
from mirgemm.profiling.whole_model.subject import Subject, subject_of

Windows = list[list[int]]


class Scores(NamedTuple):
    """For each token that is predicted. Logarithms are natural."""

    losses: Tensor
    divergences: Tensor  # KL(reference || model)
    agreements: Tensor  # whether both find the same token likeliest


def run(args: Namespace) -> None:
    subject = subject_of(args, args.model)
    checkpoint = subject.checkpoint
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    windows = _windows(checkpoint, text, args.windows, args.window_tokens)
    reference = Checkpoint.open(args.reference) if args.reference else checkpoint
    same_size = reference.description.vocab_size == checkpoint.description.vocab_size
    if args.reference and not (same_size and _windows(reference, text, args.windows, args.window_tokens) == windows):
        raise ValueError(f"{reference.name} and {checkpoint.name} have different vocabularies; expected the same")
    resolve(checkpoint, subject.options, None)  # refuses now what would otherwise fail after minutes

    source = args.text or f"the language reference of Python {platform.python_version()}"
    print(f"{args.model}, {args.windows} x {args.window_tokens} tokens of {source}")
    if args.reference or subject.options != Options():
        _compare(subject, Subject(reference, Options()), windows, args.device)
    else:
        _each_format(checkpoint, windows, args.device)


def score(logprobs: Tensor, reference: Tensor, window: list[int]) -> Scores:
    """Both have a row for each token of the window but the last."""
    divergences = torch.nn.functional.kl_div(logprobs, reference, reduction="none", log_target=True).sum(1)
    return Scores(_losses(logprobs, window), divergences, logprobs.argmax(1) == reference.argmax(1))


def _compare(subject: Subject, reference: Subject, windows: Windows, device: str) -> None:
    """A row for the reference, one for the model without the options, and one for each choice of them."""
    with tempfile.TemporaryDirectory() as folder:  # the reference's logprobs take gigabytes
        files, losses = [Path(folder, str(index)) for index in range(len(windows))], []
        for file, window, logprobs in zip(files, windows, _logprobs(reference, windows, device), strict=True):
            torch.save(logprobs, file)
            losses.append(_losses(logprobs, window))
        print(f"{'':30} perplexity  from the options  KL divergence  top-1 agreement")
        print(f"{f'reference, {_formats(reference)}':30} {_perplexity(losses):10.2f}", flush=True)
        plain = None
        for label, variant in _variants(subject):
            rows = map(score, _logprobs(variant, windows, device), map(torch.load, files), windows)
            scores = Scores(*map(torch.cat, zip(*rows, strict=True)))
            change, plain = ("", scores.losses) if plain is None else (_change(scores.losses - plain), plain)
            print(
                f"{label:30} {_perplexity([scores.losses]):10.2f} {change:>17} {scores.divergences.mean():14.4f} "
                f"{scores.agreements.float().mean():16.1%}",
                flush=True,
            )


def _variants(subject: Subject) -> Iterator[tuple[str, Subject]]:
    options = subject.options
    for cache in dict.fromkeys(["auto", options.kv_cache_dtype]):
        for inputs in dict.fromkeys(["auto", options.activations]):
            variant = replace(subject, options=replace(options, activations=inputs, kv_cache_dtype=cache))
            notes = [f", {value} {name}" for value, name in ((inputs, "inputs"), (cache, "cache")) if value != "auto"]
            yield _formats(subject) + "".join(notes), variant


def _change(differences: Tensor) -> str:
    """Of the perplexity, with its standard error."""
    return f"{differences.mean().expm1():+.1%} +- {differences.std(correction=0) / len(differences) ** 0.5:.1%}"


def _each_format(checkpoint: Checkpoint, windows: Windows, device: str) -> None:
    def perplexity(model: Checkpoint) -> float:
        return _perplexity(list(map(_losses, _logprobs(Subject(model, Options()), windows, device), windows)))

    def quantized(format: str, search: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            export(checkpoint, format, folder, search=search)
            return perplexity(Checkpoint.open(folder))

    stored = _formats(Subject(checkpoint, Options()))
    print(f"format  by maximum  by least error\n{stored:7} {perplexity(checkpoint):10.2f}", flush=True)
    for format in QUANTIZABLE if stored == "bf16" else ():
        print(f"{format:7} {quantized(format, False):10.2f} {quantized(format, True):15.2f}", flush=True)


def _windows(checkpoint: Checkpoint, text: str, count: int, length: int) -> Windows:
    if checkpoint.folder is None or not (checkpoint.folder / "tokenizer.json").is_file():
        raise ValueError(f"{checkpoint.name} has no tokenizer.json")
    ids = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids
    if length < 2 or len(ids) < count * length:
        raise ValueError(f"the text has {len(ids)} tokens; expected {count} windows of {length}, at least 2 each")
    return [ids[index * (len(ids) // count) :][:length] for index in range(count)]


def _logprobs(subject: Subject, windows: Windows, device: str) -> Iterator[Tensor]:
    length = len(windows[0])
    with subject.load(device, max_model_len=length + 1, kv_cache_tokens=2 * length + 16) as llm:
        for window in windows:
            yield llm.logits(window)[:-1].log_softmax(1).cpu()


def _losses(logprobs: Tensor, window: list[int]) -> Tensor:
    return -logprobs.gather(1, torch.tensor(window[1:])[:, None]).flatten()


def _perplexity(losses: list[Tensor]) -> float:
    return math.exp(torch.cat(losses).double().mean())


def _formats(subject: Subject) -> str:
    return resolve(subject.checkpoint, subject.options, None).formats
