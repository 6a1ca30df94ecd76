"""Fixtures for the engine's tests."""

import pytest
from engine_support import talking

from mirgemm import LLM
from mirgemm.cli import main


@pytest.fixture
def talker(tmp_path):
    return talking(tmp_path / "talker")


@pytest.fixture
def llm(talker, device):
    with LLM(talker, device=device, max_model_len=256, kv_cache_tokens=2048) as llm:
        yield llm


@pytest.fixture
def command(capsys):
    """Runs `mirgemm` in this process, and gives its exit status, output and errors."""
    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())
