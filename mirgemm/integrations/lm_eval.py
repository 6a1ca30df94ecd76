"""A model for lm-evaluation-harness. Run as a module, this is the harness's command, with `--model mirgemm`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from mirgemm.batch.records import SAMPLING_FIELDS, Defaults, Record, answer_records
from mirgemm.completion import Completion
from mirgemm.extras import require
from mirgemm.llm import LLM

if not TYPE_CHECKING:
    require("lm_eval", extra="eval")

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

__all__ = ["HarnessModel"]

_Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # a key for the harness's cache, context, continuation


@register_model("mirgemm")
class HarnessModel(TemplateLM):
    """`pretrained` is an `LLM`, or a model to load with `options`. The engine batches, so batch sizes are not used."""

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM,
        max_gen_toks: int = 256,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if not self.llm.has_tokenizer:
            raise ValueError(f"The harness needs a tokenizer, and {self.llm.name} has no tokenizer.json.")
        self._variables = chat_template_kwargs or {}
        self.max_gen_toks = max_gen_toks
        self.max_length = self.llm.max_model_len - 1  # the harness does not count the last token, which is only scored

    @property
    def eot_token_id(self) -> int:
        if self.llm.eos_token_id is None:
            raise ValueError(f"The harness needs an end-of-text token, and {self.llm.name} names none.")
        return self.llm.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.llm.bos_token_id is None else self.llm.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.llm.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        return self.llm.tokenize(string, add_special_tokens=add_special_tokens is not False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        text = self.llm.render_chat(chat_history, chat_template_kwargs=variables)
        if add_generation_prompt:
            return text
        # The last message is the start of the answer, which the model is to go on with.
        start = chat_history[-1]["content"].strip()
        return text[: text.rindex(start) + len(start)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        texts: list[str] = [request.args[0] for request in requests]
        windows = [
            (index, make_disjoint_window(window))
            for index, text in enumerate(texts)
            for window in get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        ]
        scores = self._loglikelihood_tokens([(None, context, rest) for _, (context, rest) in windows], disable_tqdm)
        totals = [0.0] * len(texts)
        for (index, _), (score, _) in zip(windows, scores, strict=True):
            totals[index] += score
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts = []
        records = [self._generation(*request.args) for request in requests]
        for result, request in zip(self._answer(records, disable_tqdm), requests, strict=True):
            texts.append(result.text)
            self.cache_hook.add_partial("generate_until", request.args, result.text)
        return texts

    def _loglikelihood_tokens(self, requests: Sequence[_Pair], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if (longest := max((len(continuation) for _, _, continuation in requests), default=0)) > self.max_length:
            raise ValueError(f"A continuation has {longest} tokens, and max_model_len is {self.llm.max_model_len}.")
        prompts = ((context + continuation)[-self.llm.max_model_len :] for _, context, continuation in requests)
        records = [{"prompt": prompt, "max_tokens": 0, "prompt_logprobs": 1} for prompt in prompts]
        scores = []
        for result, (key, _, continuation) in zip(self._answer(records, disable_tqdm), requests, strict=True):
            start = len(result.prompt_token_ids) - len(continuation)
            chosen: list[Any] = (result.prompt_logprobs or [])[start:]
            best: list[Any] = (result.prompt_top_logprobs or [])[start:]
            scores.append((sum(chosen), all(token in top for token, top in zip(continuation, best, strict=True))))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, scores[-1])
        return scores

    def _generation(self, context: str, settings: dict[str, Any]) -> Record:
        fields = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        del fields["do_sample"]
        tokens, stop = fields.pop("max_gen_toks"), [text for text in fields.pop("until") if text]
        if unknown := sorted(fields.keys() - SAMPLING_FIELDS):
            raise ValueError(f"The task's generation_kwargs have {unknown}, which SamplingParams does not.")
        if tokens >= self.llm.max_model_len:
            raise ValueError(f"max_gen_toks is {tokens}; expected less than max_model_len, {self.llm.max_model_len}.")
        prompt = self.tok_encode(context)[tokens - self.llm.max_model_len :] or [self.prefix_token_id]
        return {"temperature": 0, **fields, "prompt": prompt, "max_tokens": tokens, "stop": stop}

    def _answer(self, records: Sequence[Record], disable_tqdm: bool) -> Iterator[Completion]:
        results = answer_records(self.llm, enumerate(records), Defaults({}, {}))
        for _, result in tqdm(results, "Running requests", len(records), disable=disable_tqdm):
            if isinstance(result, Exception):
                raise result
            yield result


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
