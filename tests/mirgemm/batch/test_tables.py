"""Parquet and CSV files."""

import csv
import json
from datetime import date
from decimal import Decimal

import pytest
from batch_support import Job

from mirgemm import LLM, SamplingParams
from mirgemm.batch import tables
from mirgemm.batch.output import Output
from mirgemm.batch.source import Source

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

CSV = 'id,text,seed\n007,"one, ""two""\nthree",x\n008,,y\n009,NA,z\n'
TEXTS = 'one, "two"\nthree', "", "NA"


@pytest.fixture
def job(command, talker, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_ROWS", 2)
    return lambda input, output: Job(command, talker, tmp_path / input, tmp_path / output)


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_csv_keeps_its_cells_and_gains_the_answers(job, monkeypatch):
    job, flags = job("in.csv", "out.csv"), ("--prompt-column", "text")
    job.input.write_text(CSV)
    first = job.run_until(monkeypatch, 2, *flags)
    assert sorted(first + job.run_until(monkeypatch, 9, *flags)) == [0, 1, 2]
    llm, greedy = LLM(job.model, device="cpu", deterministic=True), SamplingParams(max_tokens=4, temperature=0)
    wanted = [llm.chat([{"role": "user", "content": text}], greedy)[0].text if text else "" for text in TEXTS]
    rows = rows_of(job.output)
    assert [{name: row[name] for name in ("id", "text", "seed")} for row in rows] == rows_of(job.input)
    assert [row["output_text"] for row in rows] == wanted
    assert [row["output_error"] for row in rows] == ["", "The prompt is empty.", ""]

    job.input.write_text(CSV.replace("008,", "008,NA"))
    assert job.run_until(monkeypatch, 9, *flags, "--retry-errors") == [1]
    assert [row["output_text"] for row in rows_of(job.output)] == [wanted[0], wanted[2], wanted[2]]
    before = job.output.read_bytes()
    job.input.write_text(job.input.read_text().replace("009", "010"))
    assert job.run_until(monkeypatch, 9, *flags) == []
    assert [row["id"] for row in rows_of(job.output)] == ["007", "008", "010"]
    after = job.output.read_bytes()
    for left in before, b"":  # by a kill before the replacement, or by the user
        job.output.write_bytes(left)
        assert job.run_until(monkeypatch, 9, *flags) == [] and job.output.read_bytes() == after
    job.output.write_text("labels that the user has corrected")
    job.assert_refused("was changed after", *flags)
    job.assert_refused("was changed after", *flags, "--retry-errors")
    job.progress.unlink()
    job.assert_refused("is gone", *flags)


def test_parquet_keeps_its_types_or_spells_them(job):
    chats = [[{"role": "user", "content": text}] for text in "abc"]
    columns = {"day": [date(2025, 1, 2)] * 3, "score": [float("nan"), 1, None], "raw": [b"\xff"] * 3}
    table = arrow.table({"messages": chats, "price": [Decimal("1.50")] * 3, **columns})
    same, lines = job("in.parquet", "out.parquet"), job("in.parquet", "out.jsonl")
    parquet.write_table(table, same.input)
    same.run("--logprobs", 1, "--choice", "yes", "--choice", "no")
    written = parquet.read_table(same.output)
    assert written.select(table.column_names).drop_columns("score").equals(table.drop_columns("score"))
    assert set(written["output_text"].to_pylist()) <= {"yes", "no"}
    assert all(len(best) == 1 for row in written["output_top_logprobs"].to_pylist() for best in row)
    spelled = {"messages": chats[0], "price": "1.50", "day": "2025-01-02", "score": None, "raw": "/w=="}
    assert spelled.items() <= lines.run()[0].items()
    job("out.parquet", "again.csv").assert_refused("already has a column 'output_text'")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "\n,,\n" + CSV.replace("\n008", "\n\n , ,\n \n008") + ",,\n",
        CSV.replace("text", " Text "),
        'id;text;seed\n007;"one, ""two""\nthree";x\n008;;y\n009;NA;z',
    ],
    ids=["windows", "blank rows", "header", "semicolons"],
)
def test_a_csv_as_spreadsheets_save_it(tmp_path, saved):
    (path := tmp_path / "IN.CSV").write_bytes(saved.encode())
    assert tuple(json.loads(line.text) for line in Source(path, "text").lines()) == TEXTS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"Report\nid,text\n1,a\n", "no column 'text'.*first row"),
        (b'id,text\n1,"a\n2,b\n', "line 2.*must end with"),
        (b"id,text\n1,a\n2,b, c\n", "line 3.*3 cells"),
        (b"id,text\n1,caf\xe9\n", "line 2.*UTF-8"),
        (b'id, text\n1, "a"\n', "a space after each ','"),
        (b"text,text\na,b\n", "two columns"),
        (b"id,text\n", "no request"),
    ],
)
def test_a_csv_that_could_be_misread_is_refused(tmp_path, saved, message):
    (path := tmp_path / "in.csv").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        Source(path, "text")


def test_messages_as_json_text_are_a_chat(job):
    job = job("in.csv", "out.jsonl")
    cells = (
        "Messages",
        "[a]",
        '[{"role": "user", "content": "[a]"}]',
        "[{'role': 'user'}]",
        '[{"a":' * 99 + "1" + "}]" * 99,
    )
    with open(job.input, "w", newline="") as file:
        csv.writer(file).writerows([cell] for cell in cells)
    text, chat, spoilt, deep = job.run("--logprobs", 0)
    assert chat["output_logprobs"] and chat["output_logprobs"] == text["output_logprobs"]
    assert "not valid JSON" in spoilt["output_error"] and "nested" in deep["output_error"]


def test_a_column_of_structs_is_refused(tmp_path):
    parquet.write_table(arrow.table({"prompt": [{"text": "a"}]}), path := tmp_path / "in.parquet")
    with pytest.raises(ValueError, match="holds struct"):
        Source(path)


@pytest.mark.parametrize(
    ("name", "head", "line"), [("in.csv", "prompt\n", "a\n"), ("in.jsonl", "", '{"prompt": "a"}\n')]
)
def test_a_request_that_is_appended_during_the_run_is_an_error(job, monkeypatch, name, head, line):
    job, add = job(name, "out.jsonl"), Output.add
    job.input.write_text(head + line)
    monkeypatch.setattr(Output, "add", lambda *given: (add(*given), job.input.write_text(head + 2 * line)))
    status, _, errors = job.command(*job.arguments)
    assert status == 1 and "changed during the run" in errors


def test_a_nested_time_that_python_cannot_hold_gets_a_message(job, command):
    job, times = job("in.parquet", "out.csv"), arrow.array([[2**50]], arrow.list_(arrow.timestamp("ms")))
    parquet.write_table(arrow.table({"prompt": ["a"], "times": times}), job.input)
    status, _, errors = command(*job.arguments)
    assert status == 1 and "timestamp" in errors and "Write Parquet" in errors
