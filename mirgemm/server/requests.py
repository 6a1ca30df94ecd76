"""From the body of a request in OpenAI's format to the arguments of `LLM` or `AsyncLLM`."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mirgemm.sampling_params import SamplingParams, is_integer
from mirgemm.server import limits
from mirgemm.server.errors import ApiError
from mirgemm.server.fields import Fields

_ROLES = "system", "developer", "user", "assistant", "tool"
_DRAWING = "temperature", "top_k", "top_p", "min_p"
# SamplingParams checks these itself.
_OUR_FIELDS = (
    "seed", "top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "json_schema", "regex", "choice",
    "thinking_token_budget", "skip_special_tokens", "include_stop_str_in_output",
)  # fmt: skip
_NO_EFFECT = "user", "metadata", "safety_identifier", "prompt_cache_key"  # on the answer, at OpenAI too
_COMPLETION_TOKENS = 16  # OpenAI's default for a completion; a chat may fill the context
_MOST_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Model:
    """What a request is read against."""

    name: str | None  # None takes any
    default_params: SamplingParams
    chat_template: str | None


@dataclass(frozen=True, kw_only=True)
class Job:
    """For `llm.generate(prompts, params)`, or with `chat` for `llm.chat(prompts, params, **chat)`."""

    prompts: Sequence[Any]
    params: SamplingParams
    chat: Mapping[str, Any] | None = None
    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    parallel_tool_calls: bool = True
    given: Sequence[str] = field(default=(), repr=False)  # the names of the body's fields

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def echoes(self) -> Sequence[Any]:
        return self.prompts if self.echo else ()


def chat_job(body: Mapping[str, Any], model: Model) -> Job:
    fields = Fields(body)
    check_model(fields, model)
    messages, arguments = conversation(fields, model)
    top = fields.number("top_logprobs", 0, limits.MAX_TOP_LOGPROBS, whole=True)
    if not (scored := fields.take("logprobs", bool)) and top:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    newer, older = (fields.number(name, 1, _MOST_TOKENS, True) for name in ("max_completion_tokens", "max_tokens"))
    for name, allowed in {"store": False, "modalities": ["text"], "verbosity": "medium"}.items():
        fields.only(name, allowed)
    fields.only("service_tier", "auto", "default")
    parallel = fields.take("parallel_tool_calls", bool, True)
    policy = {"max_tokens": newer or older, "logprobs": (top or 0) if scored else None}
    return _job(fields, body, model, policy, prompts=[messages], chat=arguments, parallel_tool_calls=parallel)


def completion_job(body: Mapping[str, Any], model: Model) -> Job:
    fields = Fields(body)
    check_model(fields, model)
    prompt = fields.require("prompt")
    prompts = prompt if isinstance(prompt, list) and prompt and not is_integer(prompt[0]) else [prompt]
    if not all(isinstance(each, str) or (isinstance(each, list) and all(map(is_integer, each))) for each in prompts):
        fields.refuse("prompt", "text, an array of token ids, or an array of either")
    fields.only("best_of", body.get("n") or 1)
    fields.only("suffix", "")
    echo, top = fields.take("echo", bool, False), fields.number("logprobs", 0, limits.MAX_TOP_LOGPROBS, whole=True)
    new = fields.number("max_tokens", 0, _MOST_TOKENS, whole=True)
    policy = {"max_tokens": _COMPLETION_TOKENS if new is None else new, "logprobs": top}
    return _job(fields, body, model, policy | {"prompt_logprobs": top if echo else None}, prompts=prompts, echo=echo)


def bounded(job: Job, context: int, echoed: int) -> Job:
    """Refuses a job whose response could be too large. `echoed` counts the tokens of `job.echoes`.

    A job with no `max_tokens` gets as many as the limit allows.
    """
    params = job.params
    if params.logprobs is None and not job.echo:
        return job
    width = params.n * ((params.logprobs or 0) + 1)
    if params.max_tokens is None:
        return replace(job, params=replace(params, max_tokens=limits.MAX_ENTRIES // width))  # a chat echoes nothing
    entries = width * (echoed + len(job.prompts) * min(params.max_tokens, context))
    if entries > limits.MAX_ENTRIES:
        message = f"Choices x (echoed + new tokens) x (logprobs + 1) is {entries}; the limit is {limits.MAX_ENTRIES}."
        raise ApiError(f"{message} Ask for fewer in one request.", "echo" if params.logprobs is None else "logprobs")
    return job


def check_model(fields: Fields, model: Model) -> None:
    name = fields.take("model", str, model.name)
    if model.name not in (None, name):
        message = f"The model {reprlib.repr(name)} does not exist. This server has {model.name!r}."
        raise ApiError(message, "model", 404, "model_not_found")


def conversation(fields: Fields, model: Model) -> tuple[list[Any], dict[str, Any]]:
    """The messages, and the other arguments of `chat`."""
    messages = fields.require("messages", list)
    if not messages or not all(isinstance(message, dict) for message in messages):
        fields.refuse("messages", "an array of one message or more")
    for index, message in enumerate(messages):
        if str(message.get("role")).strip().lower() not in _ROLES:
            Fields(message, f"messages[{index}].").refuse("role", f"one of {', '.join(_ROLES)}")
    tools = fields.items("tools", limits.MAX_TOOLS) or None
    if not all(isinstance(tool, dict) and tool.get("type", "function") == "function" for tool in tools or ()):
        fields.refuse("tools", "an array of tools whose type is 'function'")
    variables = fields.take("chat_template_kwargs", dict, {})
    for name in variables.keys() & {"chat_template", "tools"}:
        raise ApiError(f"chat_template_kwargs cannot hold {name}.", "chat_template_kwargs")
    variables = _effort(fields, model.chat_template or "") | variables
    if (opens_reply := fields.take("add_generation_prompt", bool)) is not None:
        variables["add_generation_prompt"] = opens_reply
    return messages, {
        "tools": tools,
        "tool_choice": fields.take("tool_choice", default="auto" if tools else None),
        "chat_template_kwargs": variables,
        "continue_final_message": fields.take("continue_final_message", bool, False),
    }


def refusal(error: ValueError, given: Sequence[str]) -> ApiError:
    """What `SamplingParams` or the LLM refused, with the first of the `given` fields that its message names."""
    message = str(error)
    if "response_format" in given and "json_schema" not in given:
        message = message.replace("json_schema", "response_format")
    prompt = next((name for name in ("messages", "prompt", "tokens") if name in given), None)
    if "max_model_len" in message:
        return ApiError(message, prompt, code="context_length_exceeded")
    named = (word for word in re.findall(r"\w+", message) if word in given and word != "model")
    return ApiError(message, next(named, prompt))


def _job(fields: Fields, body: Mapping[str, Any], model: Model, policy: dict[str, Any], **job: Any) -> Job:
    stream, options = fields.take("stream", bool, False), fields.section("stream_options")
    include_usage = options.take("include_usage", bool, False)
    options.only("include_obfuscation", False)
    options.finish()
    policy |= _sampling(fields)
    for name in _NO_EFFECT:
        fields.take(name)
    fields.finish()
    given = [name for name, value in body.items() if value is not None]
    # The checkpoint's way of sampling stands unless the request has its own. Without either, the temperature is 1.
    is_plain = any(name in policy for name in _DRAWING) or not model.default_params.temperature
    try:
        params = SamplingParams(**policy) if is_plain else replace(model.default_params, **policy)
    except ValueError as error:
        raise refusal(error, given) from None
    result = Job(params=params, stream=stream, include_usage=include_usage, given=given, **job)
    if result.choices > limits.MAX_CHOICES:
        raise ApiError(f"prompt and n ask for {result.choices} choices; the limit is {limits.MAX_CHOICES}.", "prompt")
    return result


def _sampling(fields: Fields) -> dict[str, Any]:
    policy = {name: fields.take(name) for name in _OUR_FIELDS} | {
        "n": fields.number("n", 1, limits.MAX_SAMPLES, whole=True),
        "temperature": fields.number("temperature", 0, 2),
        "top_p": fields.number("top_p", 0, 1),
        "presence_penalty": fields.number("presence_penalty", -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", -2, 2),
        "stop": _stop(fields),
        "stop_token_ids": fields.items("stop_token_ids", limits.MAX_TOKEN_IDS),
        "logit_bias": _logit_bias(fields),
    }
    if policy["top_p"] == 0:  # the likeliest token alone
        policy |= {"top_p": 1, "top_k": 1}
    if (schema := response_schema(fields)) is not None:
        policy["json_schema"] = schema
    return {name: value for name, value in policy.items() if value is not None}


def _stop(fields: Fields) -> list[str]:
    stop = fields.take("stop", default=[])
    strings = stop if isinstance(stop, list) else [stop]
    most, longest = limits.MAX_STOPS, limits.MAX_STOP_CHARACTERS
    if len(strings) > most or not all(isinstance(each, str) and len(each) <= longest for each in strings):
        fields.refuse("stop", f"at most {most} strings, each of at most {longest} characters")
    return list(filter(None, strings))


def _logit_bias(fields: Fields) -> dict[int, float] | None:
    bias = fields.take("logit_bias", dict, {})
    if len(bias) > limits.MAX_TOKEN_IDS or not all(
        re.fullmatch("[0-9]{1,9}", token) and type(value) in (int, float) and -100 <= value <= 100
        for token, value in bias.items()
    ):
        fields.refuse("logit_bias", f"a map from at most {limits.MAX_TOKEN_IDS} token ids to numbers from -100 to 100")
    return {int(token): value for token, value in bias.items()} or None


def response_schema(fields: Fields) -> dict[str, Any] | None:
    format, schema = fields.section("response_format"), None
    kind = format.take("type", str, "text")
    if kind == "json_schema":
        wrapper = Fields(format.require("json_schema", dict), "response_format.json_schema.")
        schema = wrapper.require("schema", dict)
        for name in "name", "description", "strict":  # a schema is always enforced
            wrapper.take(name)
        wrapper.finish()
    elif kind == "json_object":
        schema = {"type": "object"}
    elif kind != "text":
        format.refuse("type", "text, json_object or json_schema")
    format.finish()
    if schema is not None and "json_schema" in fields:
        raise ApiError("Give response_format or json_schema, not both.", "response_format")
    return schema


def _effort(fields: Fields, template: str) -> dict[str, Any]:
    """`reasoning_effort` as the template's own variables. Some templates can only turn reasoning on or off."""
    effort = fields.take("reasoning_effort", str)
    if effort is None:
        return {}
    if effort not in (efforts := ("none", "minimal", "low", "medium", "high", "xhigh", "max")):
        fields.refuse("reasoning_effort", f"one of {', '.join(efforts)}")
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    known = {name: value for name, value in variables.items() if name in template}
    if not known:
        message = "reasoning_effort is not supported: this model's chat template has no setting for it."
        raise ApiError(message, "reasoning_effort", code="unsupported_parameter")
    return {"enable_thinking": False} if known.get("enable_thinking") is False else known
