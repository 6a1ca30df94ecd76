"""OpenAI's batch format. A line's body is read and answered by the server's own code."""

import reprlib
from collections.abc import Sequence
from hashlib import blake2b

from mirgemm import LLM, Answer, Completion, Session
from mirgemm.batch.json_lines import json_object
from mirgemm.batch.task import Json, Task, check_fields, whole_numbers
from mirgemm.server import requests
from mirgemm.server.errors import ApiError
from mirgemm.server.responses import Responder

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_LABELS = "custom_id", "metadata"


class OpenAITask(Task):
    """Nothing in a result depends on the clock or on chance, so a resumed job writes what one run would."""

    def read(self) -> None:
        record = json_object(self.line.text)
        self._take_labels(record, *_LABELS)
        check_fields(record, ("method", "url", "body"), _LABELS)
        method, url, body = record.get("method") or "POST", record.get("url"), record.get("body")
        if str(method).strip().upper() != "POST":
            raise ApiError(f"method must be POST, not {reprlib.repr(method)}.", "method")
        self._url = "/" + str(url).strip().strip("/").lower()
        if self._url not in (_CHAT, _COMPLETIONS):
            raise ApiError(f"url must be {_CHAT} or {_COMPLETIONS}, not {reprlib.repr(url)}.", "url")
        if not isinstance(body, dict):
            raise ApiError(f"body must be an object, not {reprlib.repr(body)}.", "body")
        self._body = whole_numbers(body)

    def start(self, llm: LLM, session: Session) -> list[Answer]:
        model = requests.Model(None, llm.get_default_sampling_params(), llm.get_chat_template())
        flags = self.defaults.sampling_beside(self._body)
        if self._url == _CHAT:
            if (top := flags.pop("logprobs", None)) is not None and "logprobs" not in self._body:
                flags |= {"logprobs": True, "top_logprobs": top}
            job = requests.chat_job(flags | self._body, model)
        else:
            job = requests.completion_job(flags | self._body, model)
        if job.stream:
            raise ApiError("stream must be false in a batch.", "stream", code="unsupported_value")
        echoed = sum(len(llm.tokenize(each) if isinstance(each, str) else each) for each in job.echoes)
        job = requests.bounded(job, llm.max_model_len, echoed)
        self._responder = Responder(job, self.defaults.model_name, llm, self._id, int(self.defaults.began.timestamp()))
        if job.chat is None:
            return [session.generate(prompt, job.params) for prompt in job.prompts]
        variables = self.defaults.variables_under(job.chat["chat_template_kwargs"])
        return [session.chat(job.prompts[0], job.params, **{**job.chat, "chat_template_kwargs": variables})]

    def fields_of(self, completions: Sequence[Completion]) -> Json:
        body = self._responder.whole(completions)
        del body["usage"]["prompt_tokens_details"]  # what the cache had depends on the run
        return self._fields(200, body, None)

    def fields_of_error(self, error: ValueError) -> Json:
        refusal = error if isinstance(error, ApiError) else requests.refusal(error, list(getattr(self, "_body", ())))
        summary = {"code": refusal.code or "invalid_request", "message": str(refusal), "line": self.line.number}
        return self._fields(refusal.status, refusal.body, summary)

    @property
    def _id(self) -> str:
        return blake2b(ascii((self.line.place, self.labels.get("custom_id"))).encode(), digest_size=16).hexdigest()

    def _fields(self, status: int, body: Json, error: Json | None) -> Json:
        response = {"status_code": status, "request_id": f"req_{self._id}", "body": body}
        return {"id": f"batch_req_{self._id}", "custom_id": None, **self.labels, "response": response, "error": error}
