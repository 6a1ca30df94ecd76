"""`mirgemm-profile serve`, on a model so small that only the plumbing is tried."""

import json

import pytest

pytest.importorskip("aiohttp")
pytest.importorskip("fastapi")


def test_it_reports_both_rates_and_latencies_and_repeats_a_seeded_request(profile, checkpoints, tmp_path):
    config = json.loads((checkpoints / "mistral-bf16/config.json").read_text()) | {"vocab_size": 512}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    sizes = "--layers", 1, "--requests", 6, "--streams", 3, "--shrink", 128
    status, out, errors = profile("serve", path, "--device", "cpu", "--deterministic", *sizes)
    assert status == 0, errors
    streams, rate, offline, ratio, *latencies, _ = out.partition("\nchat ")[2].splitlines()[0].replace(",", "").split()
    assert streams == "3" and float(ratio) == pytest.approx(float(rate) / float(offline), rel=0.2)
    first, first_99, between, between_99 = map(float, latencies)
    assert 0 < first <= first_99 and between <= between_99 and "A seeded request under load: 0 of" in out
