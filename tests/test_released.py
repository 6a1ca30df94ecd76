"""The two promises, tried on what each release left in tests/data/released/COMMIT.

Its `expected.json` has the release's public surface, and the results that it gave for the calls below.
"""

import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cutlass_plans
import mirgemm
from mirgemm.cli import main
from mirgemm.profiling.cli import main as profile_main

RELEASES = sorted((Path(__file__).parent / "data" / "released").iterdir())
PACKAGES = {"mirgemm": mirgemm, "cutlass_plans": cutlass_plans}
COMMANDS = {"mirgemm": main, "mirgemm-profile": profile_main}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_bytes())


def test_every_name_takes_its_old_arguments_in_their_old_places(expected):
    """A star marks an argument that could be given only by name."""
    for name, then in expected["surface"].items():
        if " " not in name:
            package, *path = name.split(".")
            assert path[0] in PACKAGES[package].__all__
            now = inspect.signature(reduce(getattr, path, PACKAGES[package])).parameters
            placed = [each.name for each in now.values() if each.kind != each.KEYWORD_ONLY]
            assert all(each[1:] in now if each[0] == "*" else placed[at] == each for at, each in enumerate(then)), name


def test_every_command_takes_its_old_flags(expected, capsys):
    for name, flags in expected["surface"].items():
        if " " in name:
            program, command = name.split()
            with pytest.raises(SystemExit):
                COMMANDS[program]([command, "--help"])
            words = capsys.readouterr().out.translate(str.maketrans("[],", "   ")).split()
            assert {flag[1:] for flag in flags} <= set(words), name


def test_a_quantized_checkpoint_gives_the_old_seeded_tokens(release, expected):
    params = mirgemm.SamplingParams(max_tokens=6, temperature=0.8, top_k=20, seed=3, logprobs=1, ignore_eos=True)
    with mirgemm.LLM(release / "quantized", device="cpu", deterministic=True) as llm:
        assert [each.token_ids for each in llm.generate([[5, 6, 7], [9]], params)] == expected["program"]["tokens"]
        logits = llm.logits([5, 6, 7])[-1, :16]
    torch.testing.assert_close(logits, torch.tensor(expected["program"]["logits"]), atol=0.05, rtol=0.02)


def test_a_modules_state_dict_loads(release, expected):
    for format, output in expected["layers"].items():
        layer = mirgemm.Linear(mirgemm.quantize(torch.randn(32, 128), format), bias=torch.zeros(32))
        layer.load_state_dict(load_file(release / f"{format}.safetensors"))
        torch.testing.assert_close(layer(torch.linspace(-1, 1, 128)), torch.tensor(output), atol=0.05, rtol=0.02)


def test_a_batch_that_was_killed_within_a_line_resumes(release, expected):
    files = "--input", str(release / "in.jsonl"), "--output", str(release / "out.jsonl")
    options = "--device", "cpu", "--max-tokens", "4", "--temperature", "0", "--deterministic"
    assert not main(["generate", str(release / "quantized"), *files, *options])
    rows = map(json.loads, (release / "out.jsonl").read_text().splitlines())
    assert all(then.items() <= now.items() for then, now in zip(expected["rows"], rows, strict=True))


def test_a_bundle_lists_and_verifies_and_its_error_gives_the_rebuild(release, capsys):
    bundle = str(release / "bundle")
    assert not main(["plans", "list", bundle]) and not main(["plans", "verify", bundle])
    assert "embed" in capsys.readouterr().out
    assert main(["check", str(release / "quantized"), "--plans", bundle])
    assert "mirgemm precompile" in capsys.readouterr().err
