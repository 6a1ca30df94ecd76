"""The harness's scores through us and through its own transformers backend. MIRGEMM_REAL_MODEL=1 adds SmolLM2."""

import math
import os

import pytest
from engine_support import SMOLLM2, edit_json

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from mirgemm.integrations.lm_eval import HarnessModel  # noqa: E402

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small town in Spain"], "answer": 0},
    {"question": "Two and two make", "choices": ["seventeen", "four"], "answer": 1},
    {"question": "Water freezes at zero degrees", "choices": ["Celsius", "of latitude"], "answer": 0},
]
STORY = "A river carries sand and mud from the mountains to the sea, and drops them where it slows down. " * 2


def instances(kind, arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(params=["tiny", "real"])
def backends(request, talker):
    if request.param == "real" and not os.environ.get("MIRGEMM_REAL_MODEL"):
        pytest.skip("MIRGEMM_REAL_MODEL is not set")
    edit_json(talker / "tokenizer_config.json", eos_token="</s>", tokenizer_class="PreTrainedTokenizerFast")
    model = str(talker) if request.param == "tiny" else SMOLLM2
    arguments = {"pretrained": model, "max_model_len": 33, "kv_cache_tokens": 1024}
    ours = lm_eval.api.registry.get_model("mirgemm").create_from_arg_obj(arguments, {"device": "cpu", "batch_size": 1})
    assert isinstance(ours, HarnessModel)
    return ours, *(HFLM(model, device="cpu", dtype=dtype, max_length=32) for dtype in ("float32", "bfloat16"))


def assert_within_bf16_accuracy(ours, exact, rounded):
    """As for the checkpoints' logits, that is twice the error that transformers has in BF16."""
    assert math.dist(ours, exact) < 2 * math.dist(rounded, exact)


def test_a_local_task_scores_the_same(backends):
    task = {
        "task": "local",
        "custom_dataset": lambda **_: {"test": pytest.importorskip("datasets").Dataset.from_list(QUESTIONS)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    manager = TaskManager(include_defaults=False)
    reports = [lm_eval.simple_evaluate(each, tasks=[dict(task)], task_manager=manager) for each in backends]
    scores = [[score for each in r["samples"]["local"] for score, _ in each["filtered_resps"]] for r in reports]
    assert len(scores[0]) == 6
    assert_within_bf16_accuracy(*scores)


def test_long_texts_and_empty_contexts(backends):
    rolling = instances("loglikelihood_rolling", [("Short.",), *((STORY[start:],) for start in range(0, 160, 16))])
    pairs = instances("loglikelihood", [("", "Hello"), (STORY, "The end"), ("", "Two and two")])
    scores = [[*each.loglikelihood_rolling(rolling), *(s for s, _ in each.loglikelihood(pairs))] for each in backends]
    assert_within_bf16_accuracy(*scores)


def test_generation_and_what_counts_as_greedy(backends):
    ours, theirs, _ = backends
    context = "One, two, three,"
    asked = instances("generate_until", [(context, {"until": ["."], "max_gen_toks": 1})])
    (text,) = ours.generate_until(asked)
    assert [text] == theirs.generate_until(asked)
    ids = ours.tok_encode(context)
    best = int(ours.llm.logits(ids)[-1].argmax())
    pairs = [(None, ids, [best]), (None, ids, [best + 1])]
    assert [greedy for _, greedy in ours._loglikelihood_tokens(pairs)] == [True, False]
    assert ours.generate_until(instances("generate_until", [(context, {"until": text, "max_gen_toks": 5})])) == [""]


def test_the_chat_template(backends):
    history = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "It is"}]
    for arguments in (history[:1], True), (history, False):
        assert len({backend.apply_chat_template(*arguments) for backend in backends}) == 1
