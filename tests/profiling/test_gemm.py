import json

import pytest

from mirgemm.profiling.gemm import products
from mirgemm.profiling.results import CUBLAS, CUBLAS_FP8, OURS, Results


def test_every_format_is_timed_beside_the_peer(profile, device, tmp_path):
    formats, file = ["nvfp4", "mxfp4", "int4", "fp8", "bf16"], tmp_path / "a.json"
    options = "--tokens", 1, 17, "--peers", "cublas", "--repeats", 1, "--tiles", "--host"
    status, output, _ = profile(
        "gemm", "Q=72 X 128", "--formats", *formats, *options, "--device", device, "--json", file
    )
    results = Results.read(file)
    assert status == 0 and "the peer's time over ours" in output
    assert [(p.shape, p.format, p.tokens) for p in results.products] == [
        ("Q 72x128", format, tokens) for format in formats for tokens in (1, 17)
    ]
    assert all(p.us[OURS] > 0 and p.us[CUBLAS] > 0 and bool(p.tiles) == (device == "cuda") for p in results.products)
    assert len(results.host_costs) == 3 * len(formats)
    assert json.loads(results.to_json()) == json.loads(file.read_text())


def test_fp8_inputs_are_timed_beside_the_peers_own(profile, device, tmp_path):
    options = "--tokens", 1, 32, "--peers", "cublas", "--repeats", 1, "--device", device, "--json", tmp_path / "a.json"
    assert profile("gemm", "64x128", "--activations", "FP8", *options)[0] == 0
    timed = Results.read(tmp_path / "a.json").products
    assert [product.format for product in timed] == ["nvfp4 x fp8"] * 2 + ["fp8 x fp8"] * 2
    assert all(product.us[OURS] > 0 and product.us[CUBLAS_FP8] > 0 for product in timed)


def test_a_wrong_result_gets_no_time(profile, monkeypatch, tmp_path):
    monkeypatch.setattr(products, "matmul", lambda x, weight, out, deterministic: out.zero_())
    status, _, errors = profile("gemm", "16x64", "--tokens", 2, "--device", "cpu", "--json", tmp_path / "a.json")
    assert status == 1 and "relative error is 1" in errors
    assert all(OURS not in product.us for product in Results.read(tmp_path / "a.json").products)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["0x64"], "expected NxK"),
        (["16x64", "--activations", "fp8", "--formats", "bf16"], "for quantized formats"),
        (["16x40"], "16x40"),
        (["16x64", "--tokens", "0"], "--tokens"),
        (["16x64", "--json", "/no/such/folder/a.json"], "a folder that exists"),
        (["16x64", "--device", "cuda:99"], "cannot use cuda:99"),
    ],
)
def test_bad_input_is_named(profile, arguments, cause):
    status, _, errors = profile("gemm", "--device", "cpu", *arguments)
    assert status and cause in errors
