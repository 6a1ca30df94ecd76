"""Replicas on a Ray cluster that these tests start on the loopback address."""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from datetime import datetime
from importlib.util import find_spec
from unittest.mock import Mock

import pytest
from engine_support import ROOT, read_lines, write_lines

from mirgemm import LLM, SamplingParams
from mirgemm.batch.dealer import DEADLY
from mirgemm.batch.output import Output
from mirgemm.batch.task import Defaults, Result
from mirgemm.integrations import ray_data
from mirgemm.integrations.deaths import Deaths
from mirgemm.integrations.ray_replicas import Placement

OPTIONS = "--device", "cpu", "--deterministic", "--kv-cache-tokens", 1024, "--max-tokens", 8, "--temperature", 1


@pytest.fixture(scope="module")
def ray():
    if not find_spec("ray"):
        pytest.skip("needs mirgemm[ray]")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        import ray  # first, as a user's program does

        with ray_data.cluster(2):
            yield ray


def test_without_the_extra_the_message_says_what_to_install(command, talker, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}])
    status, _, errors = command("generate", talker, "--input", source, "--output", tmp_path / "out", "--replicas", 2)
    assert status == 1 and "pip install 'mirgemm[ray]'" in errors


def test_our_own_cluster_is_private(ray):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    assert "dashboard" not in ray._private.worker._global_node.all_processes


def test_replicas_give_what_one_engine_does_though_one_is_killed(ray, command, talker, tmp_path, monkeypatch):
    records = [{"id": row, "prompt": f"row {row}", "seed": row, "logprobs": 1} for row in range(120)]
    records[100]["top_p"] = 7
    arguments = "generate", talker, "--input", write_lines(tmp_path / "in.jsonl", records), *OPTIONS
    alone, shared = tmp_path / "alone.jsonl", tmp_path / "shared.jsonl"
    assert command(*arguments, "--output", alone)[0] == 0
    # They go on from an earlier run's first lines.
    shared.write_text("".join(alone.read_text().splitlines(keepends=True)[:3]))
    (tmp_path / "shared.jsonl.state").write_bytes((tmp_path / "alone.jsonl.state").read_bytes())

    add, killed = Output.add, []

    def add_and_kill(output, result):
        add(output, result)
        if not killed:
            replicas = [each for each in ray._private.state.actors().values() if "Replica" in each["ActorClassName"]]
            assert len(replicas) == 2
            killed.append(next(each["Pid"] for each in replicas if each["State"] == "ALIVE"))
            os.kill(killed[0], signal.SIGKILL)

    monkeypatch.setattr(Output, "add", add_and_kill)
    status, _, errors = command(*arguments, "--output", shared, "--replicas", 2, "--max-num-seqs", 8)
    assert status == 0, errors
    assert killed and shared.read_text() == alone.read_text()
    assert [result["id"] for result in read_lines(shared)] == list(range(120))


def test_a_dataset_gains_the_completions_columns(ray, talker):
    import ray.data

    hello = [{"role": "user", "content": "hi"}]
    empty = {"prompt": None, "messages": None, "max_tokens": None}
    rows = [{"key": 0, "prompt": "a"}, {"key": 1, "messages": hello}, {"key": 2, "prompt": "b", "max_tokens": 2}]
    dataset = ray.data.from_items([empty | row for row in [*rows, {"key": 3, "prompt": ""}]])
    params, options = SamplingParams(max_tokens=5, seed=1, logprobs=2), {"deterministic": True, "device": "cpu"}
    answers = ray_data.generate(dataset, talker, **options)
    answers = ray_data.generate(dataset, talker, params, batch_size=1, **options)  # needs nothing of the first
    gc.collect()
    results = sorted(answers.take_all(), key=lambda row: row["key"])

    llm = LLM(talker, **options)
    first, second = llm.generate("a", params) + llm.chat(hello, params)
    for row, expected in (results[0], first), (results[1], second):
        assert (row["text"], row["token_ids"], row["error"]) == (expected.text, expected.token_ids, None)
        assert [list(dict(best)) for best in row["top_logprobs"]] == [list(best) for best in expected.top_logprobs]
    assert len(results[2]["token_ids"]) == 2 and results[3]["error"] == "The prompt is empty."


@pytest.mark.parametrize("deadly", [set(), {0}, {3, 4, 19}, set(range(20))], ids=len)
def test_only_the_rows_that_kill_a_replica_get_an_error(deadly, monkeypatch):
    """With no Ray: a call that raises SystemExit stands for a death, and is repeated. The first is by chance."""
    deaths, accidents = Deaths(), [SystemExit]

    def answer_tasks(_, tasks):
        if accidents or deadly & {task._row["seed"] for task in tasks}:
            accidents.clear()
            raise SystemExit
        return [Result(task.line.place, json.dumps({"text": task._row["prompt"]}), False, 1) for task in tasks]

    def repeated(table):
        for _ in range(50):
            with suppress(SystemExit):
                actor = Mock(**{"begin.remote": deaths.begin, "end.remote": deaths.end})
                return ray_data._Replica(Placement("model", {}, {}), defaults, actor)(table).to_pylist()

    ray, defaults = Mock(get=lambda result: result), Defaults({}, {}, datetime.now())
    for name, value in {"answer_tasks": answer_tasks, "LLM": Mock(), "require": lambda *_, **__: ray}.items():
        monkeypatch.setattr(ray_data, name, value)
    table = pytest.importorskip("pyarrow").table({"prompt": list(map(str, range(20))), "seed": range(20)})
    if len(deadly) == 20:
        with pytest.raises(ChildProcessError, match="died 32 times in a row"):
            repeated(table)
    else:
        expected = [(None, DEADLY) if seed in deadly else (str(seed), None) for seed in range(20)]
        assert [(row["text"], row["error"]) for row in repeated(table)] == expected
