"""The cost model's fit, on times that are made up from a known model."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cutlass_plans import Card, Spec, candidates
from cutlass_plans.gemm import COSTS, Costs
from cutlass_plans.weights import Encoding, Form
from mirgemm.profiling.gemm import sweep
from mirgemm.profiling.gemm.fit import read_cases


def test_the_fit_finds_a_card_on_which_other_tiles_win(profile, tmp_path):
    factors = iter(np.random.default_rng(0).uniform(0.75, 1.3, len(COSTS.tiles)))
    tiles = {key: cost._replace(k_block=cost.k_block * next(factors)) for key, cost in COSTS.tiles.items()}
    card, lines = replace(COSTS, tiles=tiles), []
    for n, k, tokens in [(n, k, tokens) for n, k in ((4096, 4096), (28672, 5120)) for tokens in (1, 16, 64, 300, 2048)]:
        spec = Spec(tokens, Form(Encoding("nvfp4"), k, n))
        us = {
            str(each): card.microseconds(spec, 132, each.tile, each.segment_steps, each.split, each.stream_k)
            for each in candidates(spec, Card())[:12]
        }
        form = ["nvfp4", k, n, False, 0]
        line = {"form": form, "tokens": tokens, "fp32": False, "after_gemm": False, "multiprocessors": 132}
        lines.append(json.dumps(line | {"us": us}))
    (timings := tmp_path / "timings.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")

    status, output, _ = profile("fit", timings, "--out", tmp_path / "costs.json")
    cases, fitted = list(read_cases([timings])), Costs.read(tmp_path / "costs.json")
    assert status == 0 and "in 10 cases" in output
    assert max(case.regret(fitted) for case in cases) < 1.02 < max(case.regret(COSTS) for case in cases)


@pytest.mark.parametrize("text, cause", [("", "no times"), ('{"form": 3}', "line 1 is not from")])
def test_another_file_is_refused(profile, tmp_path, text, cause):
    (tmp_path / "timings.jsonl").write_text(text)
    status, _, errors = profile("fit", tmp_path / "timings.jsonl")
    assert status == 1 and cause in errors


@pytest.mark.gpu
def test_a_sweep_writes_what_the_fit_reads(profile, tmp_path, monkeypatch):
    specs = [[Spec(tokens, Form(Encoding("nvfp4"), 1024, 512, experts=e)) for tokens in (1, 100)] for e in (0, 4)]
    monkeypatch.setattr(sweep, "published_specs", lambda _: iter(specs))
    assert profile("sweep", tmp_path / "timings.jsonl", "--activations", "bf16", "--models", "qwen3-8b:nvfp4")[0] == 0
    cases = list(read_cases([tmp_path / "timings.jsonl"]))
    assert [case.spec for case in cases[:4]] == [*specs[0], *specs[1]]
    assert len(cases) == 4 + 3 * 4 and all(case.weight > 1 and case.us.min() > 0 for case in cases[4:])
