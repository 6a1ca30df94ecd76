"""Runs the programs of examples/ on a tiny checkpoint, or with MIRGEMM_REAL_MODEL=1 on SmolLM2."""

import csv
import os
import runpy
import subprocess
import sys

import pytest
import torch
from engine_support import ROOT, SMOLLM2, edit_json, talking

from mirgemm.cli import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if os.environ.get("MIRGEMM_REAL_MODEL"):
        return SMOLLM2
    folder = talking(tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", eos_token="</s>", tokenizer_class="PreTrainedTokenizerFast")
    return str(folder)


def run(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_label(model, tmp_path):
    pytest.importorskip("pyarrow")
    pytest.importorskip("llguidance")
    script = """mirgemm() { printf '%s\\n' "$@"; exit; }; . "$0" """
    arguments = subprocess.check_output(["sh", "-c", script, ROOT / "examples/label.sh", model], text=True)
    assert main(arguments.splitlines()) == 0  # here, where torch is already loaded
    rows = list(csv.DictReader((tmp_path / "labelled.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == ["1", "2", "3"]
    assert {row["output_text"] for row in rows} <= {"positive", "negative"}


def test_evaluate(model, monkeypatch, capsys):
    pytest.importorskip("lm_eval")
    report = run(monkeypatch, "evaluate.py", model, "--quantize", "nvfp4")["report"]
    assert len(report["samples"]["capitals"]) == 4 and "accuracy in nvfp4" in capsys.readouterr().out


def test_grpo_rolls_out_the_weights_that_it_has_trained(model, monkeypatch):
    pytest.importorskip("trl")
    names = run(monkeypatch, "grpo.py", model, "--steps", "2", "--max-tokens", "6")
    trainer, question = names["trainer"], names["questions"][0]
    with torch.no_grad():
        trainer.model.model.norm.weight.neg_()  # far more than two steps of training change
        ((prompt, answer, logprobs),) = zip(*names["rollouts"]([question], trainer).values(), strict=True)
        logits = trainer.model(torch.tensor([prompt + answer], device=trainer.model.device)).logits[0].float().cpu()
    expected = logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(answer)), answer]
    assert trainer.state.global_step == 2 and logprobs == pytest.approx(expected.tolist(), abs=0.3)
