"""A model for lm-evaluation-harness. Run as a module, this is the harness's command, with `--model mirgemm`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tqdm import tqdm

from mirgemm import LLM, Answer, Completion, SamplingParams, Session
from mirgemm.extras import require

if not TYPE_CHECKING:
    require("lm_eval", extra="eval")

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import maybe_truncate, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

__all__ = ["HarnessModel"]

Item = TypeVar("Item")
_Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # a key for the harness's cache, context, continuation

_VERBATIM = "{{ messages[0].content }}"  # a chat template for a prompt that has been through one
_WITHOUT_EFFECT = {"num_beams": 1, "spaces_between_special_tokens": False}  # of a task's generation_kwargs


@register_model("mirgemm")
class HarnessModel(TemplateLM):
    """`pretrained` is an `LLM`, or a model to load with `options`. The keywords are those of the harness's vLLM model.

    The engine batches, so batch sizes are not used.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM,
        max_gen_toks: int = 256,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        *,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        max_length: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        truncation_side: str = "left",
        lora_local_path: str | None = None,
        max_lora_rank: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if lora_local_path:
            raise ValueError("lora_local_path is given, but mirgemm has no LoRA. Merge the adapter into its model.")
        if truncation_side not in ("left", "middle", "right"):
            raise ValueError(f"truncation_side must be left, middle or right, not {truncation_side!r}.")
        if max_length and options.setdefault("max_model_len", max_length) != max_length:
            raise ValueError("Give max_length or max_model_len, not both.")
        options.setdefault("seed", 1234)
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        if not self.llm.has_tokenizer:
            raise ValueError(f"The harness needs a tokenizer, and {self.llm.name} has no tokenizer.json.")
        self._variables = {**(chat_template_kwargs or {}), **(chat_template_args or {})}
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        self._truncation_side, self.max_gen_toks = truncation_side, max_gen_toks
        is_id = isinstance(think_end_token, int)  # as the harness's transformers model takes it
        self._think_end = self.llm.detokenize([int(think_end_token or 0)]) if is_id else think_end_token
        self._context = min(options.get("max_model_len") or self.llm.max_model_len, self.llm.max_model_len)
        self.max_length = self._context - 1  # the harness does not count the last token, which is only scored

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """The harness adds its own flags. Its `--device` is cuda:0 by default, even where there is no GPU."""
        flags = {name: value for name, value in (additional_config or {}).items() if value not in (None, "cuda:0")}
        return cls(**flags | arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int:
        if self.llm.eos_token_id is None:
            raise ValueError(f"The harness needs an end-of-text token, and {self.llm.name} names none.")
        return self.llm.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        chosen = self.llm.bos_token_id if self._prefix_token_id is None else self._prefix_token_id
        return self.eot_token_id if chosen is None else chosen

    @property
    def tokenizer_name(self) -> str:
        return self.llm.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        wanted = self._add_bos_token if add_special_tokens is None else add_special_tokens
        tokens, bos = self.llm.tokenize(string, add_special_tokens=wanted is not False), self.llm.bos_token_id
        return [bos, *tokens] if wanted and self._add_bos_token and bos is not None and tokens[:1] != [bos] else tokens

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.llm.render_chat(
            chat_history, chat_template_kwargs=self._variables, continue_final_message=not add_generation_prompt
        )

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._variables.get("enable_thinking"):
            raise ValueError("enable_thinking is for tasks that generate; a log-likelihood leaves no room to reason.")
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm)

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
        arguments, texts = [request.args for request in requests], [""] * len(requests)
        for index, result in self._run(arguments, self._generate, disable_tqdm):
            until = normalize_gen_kwargs(arguments[index][1])["until"] if self._think_end else None
            texts[index] = postprocess_generated_text(result.text, until, self._think_end)
            self.cache_hook.add_partial("generate_until", arguments[index], texts[index])
        return texts

    def _loglikelihood_tokens(self, requests: Sequence[_Pair], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if (longest := max((len(continuation) for _, _, continuation in requests), default=0)) > self.max_length:
            raise ValueError(f"A continuation has {longest} tokens, and max_model_len is {self._context}.")
        scores = [(0.0, False)] * len(requests)
        for index, result in self._run(requests, self._score, disable_tqdm):
            key, _, continuation = requests[index]
            start = len(result.prompt_token_ids) - len(continuation)
            chosen: list[Any] = (result.prompt_logprobs or [])[start:]
            best: list[Any] = (result.prompt_top_logprobs or [])[start:]
            scores[index] = sum(chosen), all(token in top for token, top in zip(continuation, best, strict=True))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, scores[index])
        return scores

    def _score(self, session: Session, pair: _Pair) -> Answer:
        """Only the continuation is scored, so the choices of one question share its pages."""
        _, context, continuation = pair
        prompt = (context + continuation)[-self._context :]
        start = len(prompt) - len(continuation)
        return session.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=1, prompt_logprobs_start=start))

    def _generate(self, session: Session, arguments: tuple[str, dict[str, Any]]) -> Answer:
        context, params = arguments[0], self._params(arguments[1])
        whole = self.tok_encode(context) or [self.prefix_token_id]
        prompt, _ = maybe_truncate(whole, params.max_tokens, self._context, side=self._truncation_side)
        if self._think_end or not self._turn_opening.strip() or not context.endswith(self._turn_opening):
            return session.generate(prompt, params)
        # The reply to a chat has its reasoning set apart, and stop strings count only in the answer.
        text = context if len(prompt) == len(whole) else self.llm.detokenize(prompt)
        return session.chat([{"role": "user", "content": text}], params, chat_template=_VERBATIM)

    def _params(self, settings: dict[str, Any]) -> SamplingParams:
        given = normalize_gen_kwargs(settings, self.max_gen_toks).items()
        policy: dict[str, Any] = dict(pair for pair in given if pair not in _WITHOUT_EFFECT.items())
        defaults: dict[str, Any] = {"temperature": float(policy.pop("do_sample")), "skip_special_tokens": False}
        tokens, stop = policy.pop("max_gen_toks"), [text for text in policy.pop("until") if text]
        if unknown := {name: policy[name] for name in policy.keys() - {field.name for field in fields(SamplingParams)}}:
            raise ValueError(f"The task's generation_kwargs have {unknown}, which mirgemm cannot honour.")
        if tokens >= self._context:
            raise ValueError(f"max_gen_toks is {tokens}; expected less than max_model_len, {self._context}.")
        policy |= {"max_tokens": tokens, "stop": () if self._think_end else stop}
        return SamplingParams(**defaults | policy)

    @cached_property
    def _turn_opening(self) -> str:
        """What the chat template puts after a user's last words."""
        if not self.llm.has_chat_template:
            return ""
        return self.apply_chat_template([{"role": "user", "content": "last words"}]).rpartition("last words")[2]

    def _run(
        self, items: Sequence[Item], submit: Callable[[Session, Item], Answer], disable_tqdm: bool
    ) -> Iterator[tuple[int, Completion]]:
        """Each item's index and result, as it ends. One batch runs, and one waits to take its places."""
        upcoming, indices = enumerate(items), dict[Answer, int]()
        with self.llm.session() as session, tqdm(None, "Running requests", len(items), disable=disable_tqdm) as bar:
            while True:
                for index, item in islice(upcoming, 2 * self.llm.max_num_seqs - len(indices)):
                    indices[submit(session, item)] = index
                if not indices:
                    return
                for answer in (answer for answer in session.wait() if answer.done):
                    yield indices.pop(answer), answer.result()
                    bar.update()


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
