"""An output file that a later run can go on with.

Its whole lines are the progress, so a kill at any moment loses nothing that was written. `OUT.state`, written once
before the first line, says which job they belong to.
"""

import fcntl
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

from cutlass_plans.runtime import write_atomically
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.checkpoint.files import SCHEME_FILES, TEXT_FILES

FORMAT = 1
_SAMPLES, _SAMPLE_BYTES = 1024, 1024


@dataclass(frozen=True)
class Job:
    input: str  # this and `model` are digests
    model: str
    settings: Mapping[str, Any]


class OutputFile:
    """`began` is when the job's first run did: the date for chat templates that print one."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path, self._job, self._state = path, job, path.with_name(f"{path.name}.state")
        self.began, self.lines, self.errors = datetime.now().isoformat(timespec="seconds"), 0, 0

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"The output {self.path} is not a file.")
        self._file = open(self.path, "a+b")
        try:
            self._lock()
            if self._file.tell():
                self._check_state()
                self._count_lines()
            else:
                state = {"format": FORMAT, "began": self.began, **asdict(self._job)}
                write_atomically(self._state, json.dumps(state, indent=1).encode())
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, result: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._count(result)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another process is writing {self.path}.") from None

    def _check_state(self) -> None:
        try:
            state = json.loads(self._state.read_bytes())
            if state["format"] != FORMAT:
                self._refuse(f"{self._state.name} has format {state['format']!r}, and this mirgemm reads {FORMAT}")
            self.began, theirs = state["began"], Job(state["input"], state["model"], {**state["settings"]})
        except FileNotFoundError:
            self._refuse(f"it is not empty, and has no {self._state.name} beside it")
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            self._refuse(f"{self._state.name} is damaged")
        for name in ("input", "model"):
            if getattr(theirs, name) != getattr(self._job, name):
                self._refuse(f"it was begun with another {name}")
        for name in {**theirs.settings, **self._job.settings}:
            if (then := theirs.settings.get(name)) != (now := self._job.settings.get(name)):
                self._refuse(f"it was begun with other settings: {name} was {then!r}, and is now {now!r}")

    def _count_lines(self) -> None:
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):  # a kill cut it short
                self._file.truncate(self._file.tell() - len(line))
                break
            try:
                self._count({**json.loads(line)})
            except (ValueError, TypeError):
                self._refuse(f"its line {self.lines + 1} is not a result")

    def _count(self, result: Mapping[str, Any]) -> None:
        self.lines, self.errors = self.lines + 1, self.errors + ("error" in result)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"Cannot resume {self.path}: {reason}. Choose another --output, or remove it to start again.")


def model_digest(model: str, revision: str | None) -> str:
    """A hub model's commit, or a digest of a folder's configs and of samples of its weights, wherever it lies."""
    folder = Checkpoint.open(model, revision, weights=False).folder
    assert folder is not None
    if not Path(model).expanduser().is_dir():
        return folder.name
    digest = hashlib.sha256()
    for path in sorted(
        path for pattern in ("config.json", *SCHEME_FILES, *TEXT_FILES) for path in folder.glob(pattern)
    ):
        digest.update(path.read_bytes())
    for path in sorted(folder.glob("*.safetensors")):
        with open(path, "rb", buffering=0) as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
