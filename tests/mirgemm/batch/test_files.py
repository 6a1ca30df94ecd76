"""`mirgemm generate --input --output`."""

import fcntl
import json
import shutil
import time
from datetime import datetime
from itertools import count, islice

import pytest
from batch_support import Job
from chat_support import TOOLS
from engine_support import edit_json, has_all_pages, read_lines, start_command, write_lines

from mirgemm import LLM, SamplingParams
from mirgemm.batch import json_lines
from mirgemm.batch.answerer import answer_tasks
from mirgemm.batch.output import Output
from mirgemm.batch.records import RecordTask, result_fields
from mirgemm.batch.task import Defaults, Line

HELLO = [{"role": "user", "content": "hé"}]
RECORDS = [
    {"id": "a", "prompt": "é\u2028"},
    {"prompt": [5, 6], "max_tokens": 9, "temperature": 0.9, "seed": 1, "logprobs": 1},
    {"id": None, "messages": HELLO},
]


@pytest.fixture
def job(command, talker, tmp_path):
    return Job(command, talker, write_lines(tmp_path / "in.jsonl", RECORDS), tmp_path / "out.jsonl")


def test_lines_give_what_the_llm_does(job):
    llm, greedy = LLM(job.model, device="cpu", deterministic=True), SamplingParams(max_tokens=4, temperature=0)
    sampled = SamplingParams(max_tokens=9, temperature=0.9, seed=1, logprobs=1)
    first, second, third = [*llm.generate(["é\u2028", [5, 6]], [greedy, sampled]), *llm.chat(HELLO, greedy)]
    expected = [{"id": "a", **result_fields(first)}, result_fields(second), {"id": None, **result_fields(third)}]
    assert job.run() == json.loads(json.dumps(expected))


@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\n\n \n"])
def test_a_file_as_editors_and_tables_save_it(job, line_end):
    expected = job.run()
    job.output.unlink()
    records = [{"ID": "a", "Prompt": "é\u2028", "seed": None}, RECORDS[1] | {"max_tokens": 9.0}, RECORDS[2]]
    job.input.write_bytes(line_end.join(json.dumps(each, ensure_ascii=False) for each in records).encode("utf-8-sig"))
    assert job.run() == expected


@pytest.mark.parametrize("flag", [("--regex", "("), ("--json-schema", '{"type": "text"}')], ids=str)
def test_a_bad_grammar_in_a_flag_is_refused_before_any_line_fails(job, flag):
    job.assert_refused("cannot be used", *flag)


def test_a_job_goes_on_under_another_spelling_of_its_settings(job):
    assert job.run() == job.run("--kv-cache-dtype", "bfloat16", "--logprobs-mode", "raw_logprobs") == job.run()
    job.assert_refused("kv_cache_dtype was None", "--kv-cache-dtype", "fp8")
    job.output.unlink()
    assert job.run("--kv-cache-dtype", "fp8") == job.run("--kv-cache-dtype", "fp8_e4m3")
    job.assert_refused("kv_cache_dtype was 'fp8_e4m3'")


def test_a_bad_line_costs_no_other(job, monkeypatch):
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 5000)
    bad = {
        b"{": "Not valid JSON",
        b"[1]": "JSON object",
        b'{"prompt": "\xff"}': "UTF-8",
        b'{"id": 7}': "either prompt or messages",
        b'{"prompt": "a", "max_token": 3}': "'max_token'",
        b'{"prompt": "a", "top_p": 2}': "top_p",
        b'{"prompt": [999]}': "999",
        b'{"prompt": 5}': "list of token ids",
        b'{"prompt": ""}': "empty",
        b'{"messages": "hi"}': "list of messages",
        b'{"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": 1}': "chat_template_kwargs",
        b'{"id": NaN, "prompt": "a"}': "NaN",
        b'{"metadata": [1e999], "prompt": "a"}': "infinite",
        b'{"prompt": "a", "response_format": {"type": "xml"}}': "response_format.type",
        b'{"metadata": ' + b"[" * 200 + b"]" * 200 + b"}": "nested",
        b"[" * 4000: "nested",
        b" " * 6000 + b"x" * 9000: "longer than",
    }
    job.input.write_bytes(b"".join(b'\n%s\n{"prompt": "good"}\n' % line for line in bad))
    results = job.run()
    assert all(len(result["token_ids"]) == 4 for result in results[1::2]) and results[6]["id"] == 7
    for number, message, result in zip(count(2, 3), bad.values(), results[::2], strict=False):
        assert result["line"] == number and message in result["error"]
    assert len(results) == 2 * len(bad)


def test_a_killed_run_goes_on_where_it_stopped(job):
    write_lines(job.input, [{"id": row, "prompt": f"row {row}", "seed": row, "temperature": 1} for row in range(40)])
    process = start_command(*job.arguments, "--max-num-seqs", 1)
    while process.poll() is None and not (job.output.exists() and job.output.read_bytes().count(b"\n") >= 3):
        time.sleep(0.005)
    process.kill()
    process.wait()
    written = job.output.read_bytes()
    assert 3 <= written.count(b"\n") < 40
    job.output.write_bytes(written + b'{"id": 4, "te')
    resumed = job.run()
    assert job.output.read_bytes().startswith(written) and job.run() == resumed
    job.output.unlink()
    assert job.run() == resumed and [result["id"] for result in resumed] == list(range(40))


def test_a_resumed_run_keeps_its_date(job):
    (job.model / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}")
    job.run()
    edit_json(job.state, began="2001-02-03T04:05:06")
    job.output.write_text(job.output.read_text().splitlines(keepends=True)[0])
    assert bytes(job.run()[2]["prompt_token_ids"]).startswith(b"2001-02-03")


def test_only_the_same_job_is_resumed(job, tmp_path):
    job.run()
    job.model = shutil.copytree(job.model, tmp_path / "moved")
    job.run("--max-num-seqs", 2)
    job.assert_refused("max_tokens was 4, and is now 5", "--max-tokens", 5)
    job.assert_refused("seed was None", "--seed", 5)
    job.assert_refused("quantize", "--quantize", "nvfp4")
    with open(job.model / "model.safetensors", "r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\x01\x02")
    job.assert_refused("another model")
    write_lines(job.input, RECORDS[::-1])
    job.assert_refused("another input")
    edit_json(job.state, format=2)
    job.assert_refused("format 2")
    job.state.write_text("[")
    job.assert_refused("damaged")


def test_no_other_file_is_overwritten(job):
    job.run()
    with open(job.output, "a") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        job.assert_refused("Another process")
        print("a note", file=other)
    job.assert_refused("it has 4 lines")
    job.output.write_text("a note\n")
    job.assert_refused("line 1 is not a result")
    job.state.unlink()
    job.assert_refused("not empty")


@pytest.mark.parametrize("end", [".state", ".progress", ".partial"])
def test_the_input_may_not_be_one_of_the_jobs_own_files(job, end):
    job.input = job.input.rename(f"{job.output}{end}")
    job.assert_refused("would overwrite")
    assert read_lines(job.input) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"PAR1\0", "Parquet"),
        (b"id,prompt\n1,a\n", "CSV"),
        (b'[{"prompt": "a"}]', "one JSON array"),
        (b'{\n"prompt": "a"\n}', "several lines"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-16"),
        (b'{"question": "a"}\n{"question": "b"}', "line 1: Unknown field 'question'"),
    ],
)
def test_a_file_with_no_request_is_refused_as_a_whole(job, content, message):
    job.input.write_bytes(content)
    job.assert_refused(message)


@pytest.mark.parametrize(("records", "message"), [(RECORDS[:2], "ends after 2"), (RECORDS[::-1], "line 1 is another")])
def test_an_input_that_changes_during_the_run(job, monkeypatch, records, message):
    missing = Output.missing
    monkeypatch.setattr(Output, "missing", lambda output: write_lines(job.input, records) and missing(output))
    status, _, errors = job.command(*job.arguments)
    assert status == 1 and message in errors


def test_fields_of_chats_and_metadata(job):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [7]}}}
    call = {"messages": HELLO, "tools": TOOLS, "tool_choice": TOOLS[1], "max_tokens": 99}
    write_lines(job.input, [{"messages": HELLO, "n": 2, "response_format": format, "metadata": {"A": [1]}}, call])
    first, second = job.run("--regex", "x")
    assert first["metadata"] == {"A": [1]} and [each["text"] for each in first["outputs"]] == ["7", "7"]
    assert (second["finish_reason"], second["tool_calls"][0]["name"]) == ("tool_calls", "now")


def test_results_behind_a_long_answer_survive_an_interrupt(job, monkeypatch):
    write_lines(job.input, [{"prompt": [5], "max_tokens": 1 if row else 20, "ignore_eos": True} for row in range(9)])
    assert job.run_until(monkeypatch, 8) == list(range(1, 9))
    job.assert_refused("seed was None", "--seed", 1)
    assert job.run_until(monkeypatch, 9) == [0]
    assert [len(result["token_ids"]) for result in read_lines(job.output)] == [20] + [1] * 8


def test_only_failed_lines_are_done_again(job, monkeypatch):
    mended = [{"id": row, "prompt": "é" * (1 + row)} for row in range(6)]
    write_lines(job.input, mended)
    expected = job.run()
    job.output.unlink()
    write_lines(job.input, [each | {"top_q": 1} if each["id"] % 2 else each for each in mended])
    job.run()
    write_lines(job.input, mended[1:])
    job.assert_refused("had 6 requests and has 5", "--retry-errors")
    write_lines(job.input, [*mended[:4], {"prompt": "b"}, mended[5]])
    job.assert_refused("line 5 of the input has changed", "--retry-errors")
    job.input.write_text("\n\n".join(json.dumps(each, ensure_ascii=False) for each in mended), "utf-8")
    job.assert_refused("add --retry-errors")
    before, first = job.output.read_bytes(), job.run_until(monkeypatch, 1, "--retry-errors")
    assert job.output.read_bytes() == before
    assert sorted(first + job.run_until(monkeypatch, 9, "--retry-errors")) == [1, 3, 5]
    assert read_lines(job.output) == expected == job.run()


def test_an_endless_input_is_read_only_a_little_ahead(talker):
    llm, numbers = LLM(talker, device="cpu", kv_cache_tokens=1024, max_num_seqs=2), count()
    defaults = Defaults({"max_tokens": 2}, {}, datetime.now())
    results = answer_tasks(llm, (RecordTask(Line(row, row, '{"prompt": [5]}'), defaults) for row in numbers))
    assert len(list(islice(results, 9))) == 9 and next(numbers) <= 9 + 2 * 2
    results.close()
    assert has_all_pages(llm)
