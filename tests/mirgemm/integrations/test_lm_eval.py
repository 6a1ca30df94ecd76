"""The harness's scores through us and through its own transformers backend. MIRGEMM_REAL_MODEL=1 adds SmolLM2."""

import math
import os

import family_support
import pytest
from engine_support import SMOLLM2, THINK, edit_json, saying, talking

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


@pytest.mark.parametrize("family", [None, "qwen3_5_moe"])
def test_the_choices_of_a_question_share_its_prefix(talker, family):
    if family:
        family_support.reference_model(family).save_pretrained(talker)
    question = STORY + "Where does it drop them?"
    asked = instances("loglikelihood", [(question, f" {choice}") for choice in ("sea", "sky", "hill", "town")])
    computed, scores = [], []
    for requests, caching in (asked[-1:], False), (asked, True):
        model = HarnessModel(talker, device="cpu", max_length=256, deterministic=True, enable_prefix_caching=caching)
        scores.append(model.loglikelihood(requests)[-1])
        computed.append(model.llm.stats.computed_tokens)
    assert computed[1] <= 1.3 * computed[0] and scores[0] == scores[1]


def test_the_arguments_of_the_harnesss_vllm_model(talker):
    def made(arguments):
        flags = {"device": "cuda:0", "batch_size": 1, "max_batch_size": None}  # the harness's defaults
        return HarnessModel.create_from_arg_string(f"pretrained={talker},kv_cache_tokens=256,{arguments}", flags)

    model = made(
        "dtype=auto,trust_remote_code=True,add_bos_token=False,batch_size=auto,max_length=40,prefix_token_id=9"
    )
    assert (model.tok_encode("a"), model.max_length, model.prefix_token_id) == ([97], 39, 9)
    assert len(model.generate_until(instances("generate_until", [(STORY, {"num_beams": 1, "max_gen_toks": 2})]))) == 1
    with pytest.raises(ValueError, match="'num_beams': 4"):
        model.generate_until(instances("generate_until", [("a", {"num_beams": 4})]))
    (talker / "chat_template.jinja").write_text("{{ messages[0].content }} {{ enable_thinking }}")
    model = made("device=cpu,enable_thinking=True")
    assert model.apply_chat_template([{"role": "user", "content": "a"}]) == "a True"
    with pytest.raises(ValueError, match="enable_thinking"):
        model.loglikelihood(instances("loglikelihood", [("a", "b")]))
    for refused in "dtype=float16", "lora_local_path=x", "truncation_side=top":
        with pytest.raises(ValueError, match=refused.partition("=")[0]):
            made(refused)


@pytest.mark.parametrize("think_end_token", [None, "</think>"])
@pytest.mark.parametrize("stop", ["\n\n", "<s>"])
def test_a_reasoning_model_is_scored_by_its_answer(tmp_path, think_end_token, stop):
    folder = talking(tmp_path / "model", markers=THINK)
    model = HarnessModel(folder, device="cpu", max_model_len=64, think_end_token=think_end_token)
    policy = saying(f"<think>2{stop}2</think>\n\n4{stop}5", THINK)
    settings = {"until": [stop], "max_gen_toks": policy.max_tokens, "logits_processors": policy.logits_processors}
    contexts = [model.apply_chat_template([{"role": "user", "content": text}]) for text in ("Two and two?", STORY)]
    assert model.generate_until(instances("generate_until", [(each, settings) for each in contexts])) == ["4", "4"]
