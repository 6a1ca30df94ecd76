"""How much context and how many sequences a cache has room for."""

import json
from dataclasses import replace

import pytest
import torch

from mirgemm.engine.capacity import Limits, default_capacity, size_capacity
from mirgemm.engine.pages import Arena
from mirgemm.engine.scheduler import Scheduler
from mirgemm.engine.sequence import TokenSequence
from mirgemm.model.architectures import describe
from mirgemm.model.decoder import page_groups

H100_BYTES = 81_079 << 20
GEMMA_4_31B = {
    "num_hidden_layers": 60,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "vocab_size": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}


@pytest.fixture
def gemma(checkpoints):
    return describe(json.loads((checkpoints / "gemma4-bf16/config.json").read_text()) | GEMMA_4_31B)


def test_gemma_4_31b_in_4_bits_has_its_whole_context_and_256_short_sequences_on_an_h100(gemma):
    capacity = default_capacity(gemma, page_groups(gemma)[0], 20 * 10**9, H100_BYTES)
    assert capacity.context == 262144
    scheduler = Scheduler(Arena(capacity.layout, capacity.slabs), capacity.sequences, capacity.rows, True)
    scheduler.add([longest := TokenSequence(range(262144), 0)])
    while scheduler.schedule():
        pass
    for first in range(256):
        scheduler.add([TokenSequence([first] * 128, 8)])
    for _ in range(6):
        for chunk in scheduler.schedule():
            chunk.sequence.tokens.extend([0] * len(chunk.draws))
    assert longest.reusable == 262144 and len(scheduler.running) == 256 and not scheduler.preemptions


def test_twice_the_tokens_fit_in_fp8(gemma):
    models = [replace(gemma, layers=gemma.layers[5:6] * 60).with_cache(fp8) for fp8 in (False, True)]
    bf16, fp8 = (default_capacity(each, page_groups(each)[0], 58 * 10**9, H100_BYTES).context for each in models)
    assert fp8 == pytest.approx(2 * bf16, abs=32) and models[0].kv_bytes_per_token == 2 * models[1].kv_bytes_per_token


def test_the_context_shrinks_to_what_fits_unless_it_was_asked_for(gemma):
    groups = page_groups(gemma)[0]
    assert 30_000 < default_capacity(gemma, groups, 58 * 10**9, H100_BYTES).context < 100_000
    with pytest.raises(ValueError, match="not enough memory.*max_model_len"):
        size_capacity(Limits(max_model_len=262144), gemma, groups, 0, torch.device("cpu"))
