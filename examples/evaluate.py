"""Scores a model on a small task of its own, with lm-evaluation-harness.

pip install 'mirgemm[eval]' && python examples/evaluate.py
"""

import argparse

import lm_eval
from datasets import Dataset
from lm_eval.tasks import TaskManager

from mirgemm.integrations.lm_eval import HarnessModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--quantize", help="such as nvfp4 (default: as the model is stored)")
args = parser.parse_args()

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
rows = [{"country": country, "answer": place} for place, country in enumerate(CAPITALS)]
task = {
    "task": "capitals",
    "custom_dataset": lambda **_: {"test": Dataset.from_list(rows)},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_choice": list(CAPITALS.values()),
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}

model = HarnessModel(args.model, quantize=args.quantize, max_model_len=256)
report = lm_eval.simple_evaluate(model, tasks=[task], task_manager=TaskManager(include_defaults=False))
print(f"accuracy in {model.llm.formats}: {report['results']['capitals']['acc,none']:.2f}")
