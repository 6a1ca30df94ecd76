"""A model with recurrent states, through everything that the engine does to them."""

import pytest
from engine_support import edit_json, has_all_pages
from family_support import save

from mirgemm import LLM, SamplingParams
from mirgemm.engine.shapes import Shapes

SYSTEM = [3 + 7 * index % 90 for index in range(200)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    save("qwen3_5_moe", folder := tmp_path_factory.mktemp("hybrid"))
    edit_json(folder / "config.json", max_position_embeddings=16384)
    return folder


def test_snapshots_forks_padding_and_preemption_change_no_bit(hybrid, device):
    prompts = [[*SYSTEM, 5], [*SYSTEM, 6, 7], [8], [9] * 15, [10] * 30]
    params = [SamplingParams(max_tokens=12, seed=n, n=1 + n % 2, ignore_eos=True, logprobs=1) for n in range(5)]
    options = {"device": device, "deterministic": True, "max_model_len": 224}
    calm = LLM(hybrid, kv_cache_tokens=1024, enable_prefix_caching=False, enforce_eager=True, **options)
    pressed = LLM(hybrid, kv_cache_tokens=256, max_num_seqs=6, max_num_batched_tokens=45, **options)
    pressed._engine._core.worker.shapes = Shapes(6, 45, graphs=True)  # pads on the CPU too
    assert pressed.generate(prompts, params) == calm.generate(prompts, params)
    assert pressed.stats.cached_tokens >= 64 and pressed.stats.preemptions and has_all_pages(pressed)


@pytest.mark.gpu
def test_a_second_turn_after_8000_tokens_computes_few_of_them_again(hybrid):
    llm = LLM(hybrid, device="cuda", deterministic=True, kv_cache_tokens=32768)
    params = SamplingParams(max_tokens=300, seed=1, ignore_eos=True, logprobs=1)
    (first,) = llm.generate(SYSTEM * 40, params)
    turns = [[*first.prompt_token_ids, *first.token_ids, 5, 6], [*first.prompt_token_ids[:-4], 5, 6]]
    results = llm.generate(turns, params)
    assert all(len(each.prompt_token_ids) - each.num_cached_tokens < 300 for each in results)
    assert results == LLM(hybrid, deterministic=True, kv_cache_tokens=32768).generate(turns, params)
