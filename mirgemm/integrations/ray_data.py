"""Batch generation on Ray Data, one engine for each GPU. Ray does the scheduling and the retries."""

import json
import os
from collections.abc import Generator, Mapping
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mirgemm.batch.lines import InputFile, Line, answer_lines, read_lines
from mirgemm.batch.records import FIELDS, Defaults, answer_records, result_fields
from mirgemm.completion import Completion
from mirgemm.extras import require
from mirgemm.integrations.ray_cluster import cluster
from mirgemm.llm import LLM
from mirgemm.sampling_params import SamplingParams

__all__ = ["generate"]

_BATCH = 1024  # rows of one task: what a replica's death costs, and enough to keep an engine full
_COLUMNS = FIELDS - {"n", "choice"}  # a table has one sample a row, and columns of these names are its own data
_TASKS_PER_REPLICA = 4  # at least, so that a short file is shared too


def generate(
    dataset: Any,
    model: str | os.PathLike[str],
    params: SamplingParams | None = None,
    *,
    replicas: int = 1,
    batch_size: int = _BATCH,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A `Dataset` with the fields of `Completion` and `error` added to each row. `options` are those of `LLM`.

    A row has `prompt` or `messages`, and may have its own sampling fields.
    """
    if params and params.n > 1:
        raise ValueError(f"n is {params.n}, but a row has room for one sample. Repeat the rows.")
    variables = {"now": datetime.now(), **(chat_template_kwargs or {})}
    defaults = Defaults(vars(params) if params else {}, variables)
    placement = _placement(replicas, model, options, defaults)
    return dataset.map_batches(_TableReplica, batch_size=batch_size, batch_format="pyarrow", **placement)


def answer_file(
    source: InputFile, skip: int, defaults: Defaults, replicas: int, model: str, options: Mapping[str, Any]
) -> Generator[dict[str, Any], None, None]:
    """What `answer_lines` gives for the file. Only this machine needs to see it."""
    size = max(1, min(_BATCH, (source.count - skip) // (replicas * _TASKS_PER_REPLICA)))
    # Each task reads the lines that follow one of these.
    marks = [(line.number, line.end) for line in islice(chain([Line()], source.read(0)), skip, source.count, size)]

    def read(task: dict[str, int]) -> dict[str, str]:
        return {"lines": json.dumps(list(islice(read_lines(source.path, *marks[task["id"]]), size)))}

    with cluster(replicas) as is_fixed:
        ray, data = require("ray", extra="ray"), require("ray.data", extra="ray")
        placement, gpus = _placement(replicas, model, options, defaults), int(ray.cluster_resources().get("GPU", 0))
        if is_fixed and placement["num_gpus"] and gpus < replicas:
            raise ValueError(f"--replicas is {replicas}, and each needs a GPU, but this machine has {gpus}.")
        tasks = data.range(len(marks), override_num_blocks=len(marks))
        tasks.context.execution_options.preserve_order, tasks.context.enable_progress_bars = True, False
        lines = tasks.map(read, resources={f"node:{ray.util.get_node_ip_address()}": 0.01})
        try:
            for row in lines.map(_FileReplica, **placement).iter_rows():
                yield from json.loads(row["results"])
        except ray.exceptions.RayError as error:
            raise ChildProcessError(f"A replica failed: {str(error).strip().splitlines()[-1]}") from error


def _placement(
    replicas: int, model: str | os.PathLike[str], options: Mapping[str, Any], defaults: Defaults
) -> dict[str, Any]:
    ray, data = require("ray", extra="ray"), require("ray.data", extra="ray")
    device = options.get("device", "auto")
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', as Ray chooses each replica's GPU, not {device!r}.")
    on_gpus = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
    # A replica has a working folder and an environment of its own.
    if (folder := Path(model).expanduser()).is_dir():
        model = folder.absolute()
    if plans := options.get("plans") or os.environ.get("MIRGEMM_PLANS"):
        options = {**options, "plans": Path(plans).expanduser().absolute()}
    return {
        "compute": data.ActorPoolStrategy(size=replicas),
        "fn_constructor_args": (model, options, defaults),
        "num_gpus": int(on_gpus),
        "num_cpus": int(not on_gpus),
    }


class _Replica:
    def __init__(self, model: str | os.PathLike[str], options: Mapping[str, Any], defaults: Defaults) -> None:
        self.llm, self.defaults = LLM(model, **options), defaults


class _FileReplica(_Replica):
    def __call__(self, task: dict[str, str]) -> dict[str, str]:
        lines = (Line(*line) for line in json.loads(task["lines"]))
        return {"results": json.dumps(list(answer_lines(self.llm, lines, self.defaults)))}


class _TableReplica(_Replica):
    def __call__(self, table: Any) -> Any:
        rows = table.select([name for name in table.column_names if name in _COLUMNS]).to_pylist()
        results = answer_records(self.llm, ((None, _without_nulls(row)) for row in rows), self.defaults)
        added = _result_table([result for _, result in results])
        table = table.drop_columns([name for name in added.column_names if name in table.column_names])
        for name in added.column_names:
            table = table.append_column(name, added[name])
        return table


def _without_nulls(value: Any) -> Any:
    """Arrow gives every dict of a column the keys of all of them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _result_table(results: list[Completion | Exception]) -> Any:
    """With its types stated, so that a block of errors has the same schema as the others."""
    arrow = require("pyarrow", extra="ray")
    text, ids, logprobs = arrow.string(), arrow.list_(arrow.int32()), arrow.list_(arrow.float32())
    best = arrow.list_(arrow.map_(arrow.int32(), arrow.float32()))
    schema = arrow.schema(
        dict.fromkeys(("text", "reasoning", "finish_reason", "error"), text)
        | dict.fromkeys(("token_ids", "prompt_token_ids"), ids)
        | dict.fromkeys(("logprobs", "prompt_logprobs"), logprobs)
        | dict.fromkeys(("top_logprobs", "prompt_top_logprobs"), best)
    )
    rows = [result_fields(result) if isinstance(result, Completion) else {"error": str(result)} for result in results]
    return arrow.Table.from_pylist(rows, schema)
