"""`mirgemm-profile perplexity`: what each 4-bit format costs a BF16 model, with and without the search for scales."""

import argparse
import math
import platform
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from cutlass_plans.weights import QUANTIZABLE
from mirgemm.llm import LLM
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.export import export
from mirgemm.model.loading import Options, resolve


def run(args: argparse.Namespace) -> None:
    checkpoint, length = Checkpoint.open(args.model), args.window_tokens
    if checkpoint.folder is None or not (checkpoint.folder / "tokenizer.json").is_file():
        raise ValueError(f"{args.model} has no tokenizer.json")
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    ids = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids
    if length < 2 or len(ids) < args.windows * length:
        raise ValueError(
            f"the text has {len(ids)} tokens; expected {args.windows} windows of {length}, at least 2 each"
        )
    windows = [ids[index * (len(ids) // args.windows) :][:length] for index in range(args.windows)]

    def perplexity(model: Path | str) -> float:
        llm = LLM(model, device=args.device, max_model_len=length + 1, kv_cache_tokens=2 * length + 16)
        losses = (torch.nn.functional.cross_entropy(llm.logits(w)[:-1].cpu(), torch.tensor(w[1:])) for w in windows)
        return math.exp(sum(map(float, losses)) / len(windows))

    def quantized(format: str, search: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            export(checkpoint, format, folder, search=search)
            return perplexity(folder)

    source = args.text or f"the language reference of Python {platform.python_version()}"
    print(f"{args.model}, {args.windows} x {length} tokens of {source}\nformat  by maximum  by least error")
    stored = resolve(checkpoint, Options(), None).formats
    print(f"{stored:7} {perplexity(args.model):10.2f}", flush=True)
    for format in QUANTIZABLE if stored == "bf16" else ():
        print(f"{format:7} {quantized(format, False):10.2f} {quantized(format, True):15.2f}", flush=True)
