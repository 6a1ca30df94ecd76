"""Tiny checkpoints that can take text, and ways to put words in their mouths."""

import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from mirgemm import SamplingParams

ROOT = Path(__file__).parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINK = ("<think>", "</think>")
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", "<|constrain|>")
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def byte_tokenizer(markers=()):
    """A token's id is its byte. 1 is BOS and 2 is EOS; `markers` take the bytes from 245 on, which UTF-8 never uses."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    names = {byte: chr(byte) for byte in printable} | {byte: chr(256 + index) for index, byte in enumerate(others)}
    special = {1: "<s>", 2: "</s>"} | dict(enumerate(markers, 245))
    tokenizer = Tokenizer(models.BPE({name: byte for byte, name in (names | special).items()}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens([AddedToken(name, special=name not in THINK, normalized=False) for name in special.values()])
    return tokenizer


def talking(folder, name="mistral-bf16", markers=(), template=TEMPLATE):
    """A copy of a tiny checkpoint, with a tokenizer and a chat template."""
    shutil.copytree(ROOT / "tests/data/checkpoints" / name, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    byte_tokenizer(markers).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": {"content": "</s>"}}))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def saying(text, markers=(), **policy):
    """A policy under which any model says `text`."""
    ids = byte_tokenizer(markers).encode(text, add_special_tokens=False).ids

    def dictate(generated, logits):
        forced = torch.full_like(logits, -math.inf)
        forced[ids[len(generated)]] = 0
        return forced

    return SamplingParams(max_tokens=len(ids), logits_processors=[dictate], **policy)


def eventually(condition):
    """For what another thread is about to do."""
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def has_all_pages(llm):
    """The engine hears of a cancellation before its next step."""
    return eventually(lambda: (llm.stats.running, llm.stats.waiting, llm.stats.kv_cache_usage) == (0, 0, 0))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def start_command(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "mirgemm", *map(str, arguments)], cwd=ROOT, text=True, **options)
