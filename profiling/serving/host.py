"""The process that has the model: it times the workloads offline, and then serves them on the loopback address."""

import json
import random
import sys
from argparse import Namespace
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from mirgemm import LLM, AsyncLLM, SamplingParams
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.serving.client import Body, Workload
from mirgemm.profiling.serving.words import write_tokenizer
from mirgemm.profiling.whole_model.subject import subject_of
from mirgemm.server.process import bound_socket, serve

_POLICY: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True}
_LONGEST_PROMPT, _LONGEST_ANSWER, _TEMPLATE_TOKENS = 2048, 768, 1280  # with room for text that encodes to more tokens
_SINGLE = [(512, 512)] * 2
_WARM_UP = [(40, 1 + index // 4) for index in range(300)]  # meets each batch size once


def host(args: Namespace, pipe: Connection) -> None:
    """Sends the URL of its chats and the workloads, the first of which warms the server up."""
    device, subject = select_device(args.device), subject_of(args, args.model)
    checkpoint = subject.checkpoint
    context = min(checkpoint.description.max_positions, _LONGEST_PROMPT + _LONGEST_ANSWER + _TEMPLATE_TOKENS)
    options = {"max_model_len": context, "max_num_seqs": args.streams, "plans": args.plans}
    draw = random.Random(1).lognormvariate
    prompts = [min(4 + int(draw(5.0, 1.0)), _LONGEST_PROMPT) for _ in range(args.requests)]
    chat = [(prompt, min(4 + int(draw(5.0, 0.8)), _LONGEST_ANSWER)) for prompt in prompts]
    plan = [
        ("warm-up", args.streams, _WARM_UP[: args.requests]),
        ("one stream", 1, _SINGLE),
        ("chat", args.streams, chat),
    ]
    with TemporaryDirectory() as folder:
        if checkpoint.folder is None:
            Path(folder, "config.json").write_text(json.dumps(checkpoint.json("config.json")), "utf-8")
            write_tokenizer(Path(folder), checkpoint.description.vocab_size)
            checkpoint.folder = Path(folder)
        with subject.load(device, LLM, **options) as llm:
            writer = _Writer(llm, checkpoint.description.vocab_size, args.shrink)
            workloads = [_offline(llm, name, streams, writer.bodies(lengths)) for name, streams, lengths in plan]
        del llm, writer
        shared = subject.load(device, AsyncLLM, **options)
    for token in range(checkpoint.description.vocab_size):  # each is decoded once; offline, the writer did that
        shared.token_bytes(token)
    with bound_socket("127.0.0.1", 0) as listener:
        listener.listen()
        pipe.send((f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions", workloads))
        serve(shared, listener, checkpoint.name)


class _Writer:
    """Prompts of random words, each of which is one token."""

    def __init__(self, llm: LLM, vocab_size: int, shrink: int) -> None:
        texts = [llm.token_bytes(token, skip_special_tokens=True) for token in range(vocab_size)]
        words = [text for text in texts if text.startswith(b" ") and text[1:].isalpha()]
        self._words = words or [text for text in texts if text.isalpha()]
        self._shrink, self._random = shrink, random.Random(0)

    def bodies(self, lengths: Sequence[tuple[int, int]]) -> list[Body]:
        bodies = []
        for prompt, answer in lengths:
            text = b"".join(self._random.choices(self._words, k=-(-prompt // self._shrink))).decode()
            messages = [{"role": "user", "content": text}]
            bodies.append({"messages": messages, "max_tokens": -(-answer // self._shrink), **_POLICY})
        return bodies


def _offline(llm: LLM, name: str, streams: int, bodies: list[Body]) -> Workload:
    """The prompts are tokenized beforehand, so the server alone pays for that."""
    prompts = [llm.tokenize(body["messages"]) for body in bodies]
    policies = [SamplingParams(max_tokens=body["max_tokens"], **_POLICY) for body in bodies]
    together, began = len(bodies) if streams > 1 else 1, perf_counter()
    results = [
        result
        for start in range(0, len(bodies), together)
        for result in llm.generate(prompts[start:][:together], policies[start:][:together], use_tqdm=False)
    ]
    rate = sum(len(each.token_ids) for each in results) / (perf_counter() - began)
    print(f"{name}, offline: {rate:,.0f} tokens/s", file=sys.stderr)
    return Workload(name, streams, bodies, rate)
