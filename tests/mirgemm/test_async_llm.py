"""`AsyncLLM` as its users call it."""

import asyncio
import time
from dataclasses import replace

import pytest
from engine_support import THINK, eventually, has_all_pages, saying, talking

from mirgemm import AsyncLLM, SamplingParams

HELLO = [{"role": "user", "content": "hi"}]
ENDLESS = SamplingParams(max_tokens=200, logits_processors=[lambda _, x: time.sleep(0.01) or x], ignore_eos=True)


@pytest.fixture
def llm(tmp_path, device):
    llm = AsyncLLM(talking(tmp_path / "talker", markers=THINK), device=device, kv_cache_tokens=512)
    yield llm
    llm.close()


def test_deltas_join_to_the_completion(llm):
    params = saying("<think>hm</think>añ🙂!more", THINK, stop="!", logprobs=1, prompt_logprobs=0)

    async def main():
        assert await llm.detokenize(await llm.tokenize("añ")) == "<s>añ"
        return (await llm.chat(HELLO, params))[0], [delta async for delta in llm.stream(HELLO, params)]

    whole, deltas = asyncio.run(main())
    assert (whole.reasoning, whole.text, whole.stop_reason, whole.token_ids[-1]) == ("hm", "añ🙂", "!", ord("!"))
    for name in "text", "reasoning", "token_ids", "logprobs", "top_logprobs":
        assert [item for delta in deltas for item in getattr(delta, name)] == list(getattr(whole, name))
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert deltas[0].prompt_logprobs == whole.prompt_logprobs and deltas[0].prompt_token_ids == whole.prompt_token_ids
    assert all(delta.prompt_token_ids is None for delta in deltas[1:])


def test_a_stream_that_is_not_read_joins_its_tokens_and_still_stops(llm):
    async def main():
        stream = llm.stream("a", replace(ENDLESS, logit_bias={98: 100}, stop="bbbbbb", include_stop_str_in_output=True))
        first = await anext(stream)
        assert await asyncio.to_thread(has_all_pages, llm) and llm.stats.generated_tokens < 100
        return [first, *[delta async for delta in stream]]

    first, rest = asyncio.run(main())
    assert (first.text + rest.text, rest.finish_reason) == ("bbbbbb", "stop")


def test_a_cancelled_task_and_a_closed_stream_free_their_pages(llm):
    async def main():
        task, stream = asyncio.create_task(llm.generate(["a", "b"], ENDLESS)), llm.stream("c", ENDLESS)
        await anext(stream)
        assert await asyncio.to_thread(eventually, lambda: llm.stats.running == 3)
        task.cancel()
        assert await asyncio.to_thread(eventually, lambda: llm.stats.running == 1)
        await stream.aclose()

    asyncio.run(main())
    assert has_all_pages(llm) and llm.stats.generated_tokens < 200


def test_errors_reach_their_caller_and_leaving_the_block_ends_the_rest(llm):
    async def main():
        async with llm:
            with pytest.raises(ValueError, match="empty"):
                await anext(llm.stream([]))
            assert await llm.generate([]) == []
            task = asyncio.create_task(llm.generate("a", ENDLESS))
            await asyncio.to_thread(eventually, lambda: llm.stats.running)
        for call in task, llm.generate("a"):
            with pytest.raises(ValueError, match="closed"):
                await call

    asyncio.run(main())
    assert "closed" in str(llm.error)
