"""`OUT.state`, which says what job an output belongs to."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from cutlass_plans.runtime import write_atomically
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.checkpoint.files import SCHEME_FILES, TEXT_FILES
from mirgemm.model.options import KV_CACHE_DTYPES

FORMAT = 1
_SAMPLES, _SAMPLE_BYTES = 1024, 1024
_DEFAULTS = {"kv_cache_dtype": "auto", "logprobs_mode": "raw_logprobs"}  # of flags that were left out


class CannotResume(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class State:
    began: datetime
    input: str  # this and `model` are digests
    model: str
    settings: Mapping[str, Any]

    @classmethod
    def load(cls, path: Path) -> "State":
        try:
            state = json.loads(path.read_bytes())
            if state["format"] != FORMAT:
                raise CannotResume(f"{path.name} has format {state['format']!r}, and this mirgemm reads {FORMAT}")
            return cls(datetime.fromisoformat(state["began"]), state["input"], state["model"], {**state["settings"]})
        except FileNotFoundError:
            raise CannotResume(f"it is not empty, and has no {path.name} beside it") from None
        except (ValueError, KeyError, TypeError):
            raise CannotResume(f"{path.name} is damaged") from None

    def save(self, path: Path) -> None:
        state = {"format": FORMAT, **asdict(self), "began": self.began.isoformat()}
        write_atomically(path, json.dumps(state, indent=1).encode())

    def check_same_job(self, now: "State", mending: bool) -> None:
        """A mend may change the input, which is then checked line by line, and the room for long prompts."""
        if self.input != now.input and not mending:
            raise CannotResume("it was begun with another input (if only failed lines were mended, add --retry-errors)")
        if self.model != now.model:
            raise CannotResume("it was begun with another model")
        for name in {**self.settings, **now.settings}:
            then, given = self.settings.get(name), now.settings.get(name)
            if _meaning(name, then) != _meaning(name, given) and not (mending and name == "max_model_len"):
                raise CannotResume(f"it was begun with other settings: {name} was {then!r}, and is now {given!r}")


def _meaning(name: str, value: Any) -> Any:
    """The same for all spellings of a setting's value."""
    value = _DEFAULTS.get(name) if value is None else value
    return KV_CACHE_DTYPES.get(str(value), value) if name == "kv_cache_dtype" else value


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
