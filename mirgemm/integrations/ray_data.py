"""Generation over a Ray `Dataset`, one engine for each GPU. Ray Data does the scheduling and the retries."""

import hashlib
import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from mirgemm.batch.answerer import answer_tasks
from mirgemm.batch.dealer import DEADLY
from mirgemm.batch.records import FIELDS, RecordTask, checked_record
from mirgemm.batch.tables import result_schema, results_batch, without_nulls
from mirgemm.batch.task import Defaults, Json, Line, Result
from mirgemm.extras import require
from mirgemm.integrations.deaths import Deaths
from mirgemm.integrations.ray_cluster import cluster
from mirgemm.integrations.ray_replicas import Placement
from mirgemm.llm import LLM
from mirgemm.sampling_params import SamplingParams

__all__ = ["cluster", "generate"]

_BATCH = 1024  # rows of one task: what a replica's death costs, and enough to keep an engine full
# A row has room for one sample and no calls, so columns of these names are the table's own data.
_COLUMNS = FIELDS - {"n", "choice", "tool_choice"}
_ADDED = (
    "text", "reasoning", "finish_reason", "error", "token_ids", "prompt_token_ids", "logprobs", "prompt_logprobs",
    "top_logprobs", "prompt_top_logprobs",
)  # fmt: skip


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
    defaults = Defaults(vars(params) if params else {}, chat_template_kwargs or {}, datetime.now())
    placement = Placement.of(model, options)
    return dataset.map_batches(
        _Replica,
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=require("ray.data", extra="ray").ActorPoolStrategy(size=replicas),
        fn_constructor_args=(placement, defaults, _deaths()),
        **placement.resources,
    )


def _deaths() -> Any:
    """An actor on this program's own node, since the others may go. That is often a head node with no CPUs to give."""
    ray = require("ray", extra="ray")
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(Deaths).options(num_cpus=0, label_selector=here).remote()


class _Row(RecordTask):
    def __init__(self, place: int, row: Json, defaults: Defaults) -> None:
        super().__init__(Line(place, place + 1, ""), defaults)
        self._row = row

    def read(self) -> None:
        self._record = checked_record(without_nulls(self._row))


class _Replica:
    def __init__(self, placement: Placement, defaults: Defaults, deaths: Any) -> None:
        self._llm, self._defaults = LLM(placement.model, **placement.options), defaults
        self._ray, self._deaths = require("ray", extra="ray"), deaths
        self._name = self._ray.get_runtime_context().get_actor_id()  # a restart keeps it

    def __call__(self, table: Any) -> Any:
        rows = table.select([name for name in table.column_names if name in _COLUMNS]).to_pylist()
        added = results_batch([result.text for result in self._results(rows)], result_schema(_ADDED))
        table = table.drop_columns([name for name in _ADDED if name in table.column_names])
        for name in _ADDED:
            table = table.append_column(name, added[name])
        return table

    def _results(self, rows: list[Json]) -> list[Result]:
        """Ray Data repeats a dead replica's batch. It then runs in halves, until one row has killed twice, alone."""
        tasks = [_Row(place, row, self._defaults) for place, row in enumerate(rows)]
        group = hashlib.sha256(repr(rows).encode()).digest()
        if self._ray.get(self._deaths.begin.remote(self._name, group, 2 if len(rows) == 1 else 1)):
            results = sorted(answer_tasks(self._llm, tasks))
            self._ray.get(self._deaths.end.remote(self._name))
            return results
        if len(rows) == 1:
            return [tasks[0].result(ValueError(DEADLY))]
        return self._results(rows[: len(rows) // 2]) + self._results(rows[len(rows) // 2 :])
