"""`mirgemm generate --input --output`."""

import fcntl
import json
import shutil
import time
from itertools import count, islice

import pytest
from engine_support import edit_json, has_all_pages, read_lines, start_command, write_lines

from mirgemm import LLM, SamplingParams
from mirgemm.batch import lines
from mirgemm.batch.records import Defaults, answer_records, result_fields

SMALL = "--device", "cpu", "--kv-cache-tokens", 1024, "--max-tokens", 4, "--deterministic"
HELLO = [{"role": "user", "content": "hé"}]
RECORDS = [
    {"id": "a", "prompt": "é\u2028"},
    {"prompt": [5, 6], "max_tokens": 9, "temperature": 0.9, "seed": 1, "logprobs": 1},
    {"id": None, "messages": HELLO},
]


class Job:
    def __init__(self, command, model, folder):
        self.command, self.model, self.input, self.output = command, model, folder / "in.jsonl", folder / "out.jsonl"
        self.state = folder / "out.jsonl.state"
        write_lines(self.input, RECORDS)

    @property
    def arguments(self):
        return "generate", self.model, "--input", self.input, "--output", self.output, *SMALL

    def run(self, *options):
        status, _, errors = self.command(*self.arguments, *options)
        assert status == 0, errors
        return read_lines(self.output)

    def assert_refused(self, message, *options):
        before = self.output.read_bytes()
        status, _, errors = self.command(*self.arguments, *options)
        assert status == 1 and message in errors and self.output.read_bytes() == before


@pytest.fixture
def job(command, talker, tmp_path):
    return Job(command, talker, tmp_path)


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


def test_a_bad_line_costs_no_other(job, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 5000)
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
    write_lines(job.input, [{"id": row, "prompt": f"row {row}", "seed": row, "temperature": 1} for row in range(100)])
    process = start_command(*job.arguments, "--max-num-seqs", 1)
    while process.poll() is None and not (job.output.exists() and job.output.read_bytes().count(b"\n") >= 3):
        time.sleep(0.005)
    process.kill()
    process.wait()
    written = job.output.read_bytes()
    assert 3 <= written.count(b"\n") < 100
    job.output.write_bytes(written + b'{"id": 4, "te')
    resumed = job.run()
    assert job.output.read_bytes().startswith(written) and job.run() == resumed
    job.output.unlink()
    assert job.run() == resumed and [result["id"] for result in resumed] == list(range(100))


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
    job.assert_refused("line 4 is not a result")
    job.output = job.input
    job.assert_refused("not empty")


def test_an_endless_input_is_read_only_a_little_ahead(talker):
    llm, numbers = LLM(talker, device="cpu", kv_cache_tokens=1024, max_num_seqs=2), count()
    records = ((row, {"prompt": [5], "max_tokens": 1 if row else 150, "ignore_eos": True}) for row in numbers)
    results = answer_records(llm, records, Defaults({}, {}))
    assert [row for row, _ in islice(results, 3)] == [0, 1, 2] and next(numbers) <= 3 + 2 * 32
    results.close()
    assert has_all_pages(llm)
