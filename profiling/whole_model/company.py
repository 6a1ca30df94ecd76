"""`mirgemm-profile company`: how many different results one seeded request gives among random others.

In every other run it finds a part of its prompt in the prefix cache.
"""

import random
from argparse import Namespace
from collections.abc import Iterator

from tqdm import tqdm

from mirgemm import LLM, Completion, SamplingParams
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.profiling.errors import WrongResult
from mirgemm.profiling.machine import select_device
from mirgemm.profiling.whole_model.subject import subject_of

NEW_TOKENS = 8
OTHERS_PROMPT = 40  # tokens at most
STEP_TOKENS = 2048  # fewer than the prompt's, so that the company decides where its chunks end


def run(args: Namespace) -> None:
    subject = subject_of(args, args.model)
    length = max(args.prompt, OTHERS_PROMPT) + NEW_TOKENS
    with subject.load(
        select_device(args.device),
        max_model_len=length,
        max_num_seqs=args.batch,
        max_num_batched_tokens=max(STEP_TOKENS, args.batch),
        kv_cache_tokens=length + args.batch * (OTHERS_PROMPT + NEW_TOKENS + PAGE_TOKENS),
    ) as llm:
        runs = _results(llm, range(subject.checkpoint.description.vocab_size), args.prompt, args.batch, args.runs)
        completions = list(tqdm(runs, "Runs", args.runs, leave=False, disable=None))
    results = {(tuple(each.token_ids), tuple(each.logprobs or ())) for each in completions}
    hits = sum(bool(each.num_cached_tokens) for each in completions)
    texts = {tokens for tokens, _ in results}
    print(
        f"{subject.checkpoint.name} in {llm.formats}, {args.runs} runs at batches of 1 to {args.batch}, "
        f"{hits} with a cache hit. Different results: {len(results)} in logprobs, {len(texts)} in tokens"
    )
    if args.deterministic and len(results) > 1:
        raise WrongResult("the kernels are deterministic; expected one result")


def _results(llm: LLM, vocabulary: range, prompt_tokens: int, most: int, runs: int) -> Iterator[Completion]:
    rng = random.Random(0)
    prompt = rng.choices(vocabulary, k=prompt_tokens)
    for run in range(runs):
        llm.reset_prefix_cache()
        if run % 2:
            llm.generate([prompt[: rng.randint(prompt_tokens // 2 + 1, prompt_tokens)]], SamplingParams(max_tokens=1))
        others = round(most ** (run / max(runs - 1, 1))) - 1
        prompts = [rng.choices(vocabulary, k=rng.randint(1, OTHERS_PROMPT)) for _ in range(others)]
        params = [SamplingParams(max_tokens=rng.randint(1, NEW_TOKENS), seed=seed) for seed in range(others)]
        place = rng.randint(0, others)
        prompts.insert(place, prompt)
        params.insert(place, SamplingParams(max_tokens=NEW_TOKENS, seed=0, logprobs=0, ignore_eos=True))
        yield llm.generate(prompts, params)[place]
