"""Replicas that die, by chance or of a line, with no Ray and no model."""

import json
from datetime import datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mirgemm.batch.dealer import Dealer
from mirgemm.batch.records import RecordTask
from mirgemm.batch.task import Defaults, Line, Result
from mirgemm.integrations.ray_replicas import Placement, _Pool, _Replica


@given(st.integers(1, 40), st.sets(st.integers(0, 39), max_size=3), st.integers(1, 3), st.randoms())
def test_each_line_gets_one_result_and_only_deadly_ones_an_error(count, deadly, replicas, chance):
    lines = (Line(place, place + 1, json.dumps({"id": place, "prompt": "a"})) for place in range(count))
    dealer = Dealer(RecordTask(line, Defaults({}, {}, datetime.now())) for line in lines)
    held, results, accident = [[] for _ in range(replicas)], [], chance.randrange(9)
    for turn in range(300 * replicas):
        replica = turn % replicas
        held[replica] += [task.line.place for task in dealer.deal(replica, 8)]
        assert len(held[replica]) <= 8
        if deadly & set(held[replica]) or (turn == accident and not deadly):
            held[replica], results = [], results + dealer.died(replica)
        elif held[replica]:
            results.append(Result(held[replica].pop(chance.randrange(len(held[replica]))), "{}", False, 1))
            dealer.finished(replica, results[-1:])
    assert sorted(result.place for result in results) == list(range(count))
    assert {json.loads(result.text)["id"] for result in results if result.failed} == deadly & set(range(count))


def test_engines_that_always_fail_end_the_run_soon_and_say_why(capsys):
    replica, failure = _Replica(), RuntimeError("the card is gone")
    replica._answerer = Mock(llm=Mock(error=failure), exchange=Mock(side_effect=failure))
    actor = Mock(**{"load.remote": lambda _: lambda: 512, "exchange.remote": lambda x: lambda: replica.exchange(x)})
    ray = Mock(wait=lambda calls: (calls[:1], []), get=lambda call: call(), exceptions=SimpleNamespace())
    ray.remote()(_Replica).remote.return_value = actor
    lines = (Line(place, place + 1, '{"prompt": "a"}') for place in range(1000))
    dealer = Dealer(RecordTask(line, Defaults({}, {}, datetime.now())) for line in lines)
    pool, results = _Pool(ray, Placement("model", {}, {}), dealer, share=1000), []
    pool.start()
    with pytest.raises(ChildProcessError, match="--retry-errors"):
        for _ in range(40):
            results += pool.wait()
    assert len(results) == 3 and "RuntimeError: the card is gone" in capsys.readouterr().err
