"""Runs each page's Python examples, in order, with a tiny checkpoint for any hub id unless MIRGEMM_REAL_MODEL is set.

The line `<!-- needs a GPU -->` before an example leaves it to the GPU's run, and `<!-- not run: WHY -->` leaves it out.
"""

import os
import re
from importlib.util import find_spec

import pytest
import torch
from engine_support import ROOT, talking

import cutlass_plans
import mirgemm

EXAMPLE = re.compile(r"(?:^<!-- (.*?) -->\n)?^```python\n((?s:.*?))^```", re.MULTILINE)
HUB_ID = re.compile(r'"(HuggingFaceTB|openai|meta-llama|Qwen|nvidia|google)/[\w.-]+"')
PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, device, tmp_path, monkeypatch):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the examples choose the GPU")
    wanted = ("", "needs a GPU") if device == "cuda" else ("",)
    source = "\n".join(code for note, code in EXAMPLE.findall(page.read_text()) if note in wanted)
    imported = set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE))
    if missing := [name for name in imported & {"ray", "lm_eval", "transformers"} if not find_spec(name)]:
        pytest.skip(f"needs {missing}")
    if not os.environ.get("MIRGEMM_REAL_MODEL"):
        source = HUB_ID.sub(repr(str(talking(tmp_path / "model"))), source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    exec(compile(source, page.name, "exec"), {"__name__": "example"})


def test_every_link_leads_to_a_file_and_its_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page.name, anchor)


def test_the_reference_has_every_public_name():
    classes = mirgemm.LLM, mirgemm.AsyncLLM, mirgemm.Session, mirgemm.Answer, mirgemm.Completion, mirgemm.Stats
    members = {name for each in classes for name in [*dir(each), *each.__annotations__] if not name.startswith("_")}
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert {*mirgemm.__all__, *cutlass_plans.__all__, *members} - listed == set()
