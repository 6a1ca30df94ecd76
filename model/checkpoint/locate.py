"""Finds a checkpoint's folder and tensors, on disk or on the Hugging Face hub."""

import logging
import os
import re
from glob import escape
from pathlib import Path

from ..errors import CheckpointError
from .files import INDEX, SCHEME_FILES, SINGLE, TEXT_FILES, choose_shards, read_index
from .shards import Shards
from .source import DTYPES, Header, HeadersOnly, TensorSource

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_log = logging.getLogger("mirgemm")


class Location:
    """Making one fetches the small files alone, so that a model that cannot run is refused before its weights come."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise ValueError(f"model is {model!r}; expected a folder or a Hugging Face id")
        self.folder, self._hub_id = Path(model).expanduser(), None
        if self.folder.is_file():
            raise CheckpointError(f"{model} is a file; expected the folder that holds config.json and the weights")
        if not self.folder.is_dir():
            if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
                raise CheckpointError(f"There is no folder {model}")
            self.folder = _download(model, revision, ["config.json", INDEX, *SCHEME_FILES, *TEXT_FILES], optional=True)
            self._hub_id = model
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(f"{model} has no config.json; expected a checkpoint in transformers' layout")

    def tensors(self, weights: bool) -> TensorSource:
        """Without `weights`, those that are here anyway; else their headers; else nothing."""
        index = read_index(self.folder)
        if self._hub_id and weights:
            commit = self.folder.name
            _download(self._hub_id, commit, [escape(file) for file in choose_shards(index, []) or [SINGLE]])
            if not index and not (self.folder / SINGLE).exists():  # older GPTQ repositories name their one file freely
                _download(self._hub_id, commit, ["*[0-9]bit*.safetensors"])
        files = choose_shards(index, [file.name for file in self.folder.glob("*.safetensors")])
        here = [(self.folder / file).exists() for file in files]
        if not weights and self._hub_id and not (files and all(here)):
            return HeadersOnly(_remote_headers(self._hub_id, self.folder.name))
        if not weights and not any(here):
            return HeadersOnly({})
        if not files:
            raise CheckpointError(
                f"{self._hub_id or self.folder} has neither {SINGLE} nor {INDEX}. Pickled weights (.bin, .pt) are "
                "never loaded; save the model as safetensors."
            )
        return Shards(self.folder, files, index)


def _download(hub_id: str, revision: str | None, patterns: list[str], optional: bool = False) -> Path:
    """With `optional`, and the hub out of reach, those of the files that the cache has will do."""
    # A local model does not wait for this import.
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = "is gated. Accept its terms on its page of the Hugging Face hub, and set HF_TOKEN to your access token"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        cause = "is neither a folder nor a model on the Hugging Face hub. If it is private, set HF_TOKEN"
    except Exception as error:  # the HTTP client's errors, such as a dropped connection, share no narrower class
        cached = try_to_load_from_cache(hub_id, "config.json", revision=revision)
        if optional and isinstance(error, errors.LocalEntryNotFoundError) and isinstance(cached, str):
            _log.warning("%s loads from the files that are cached. %s", hub_id, error)
            return Path(cached).parent
        cause = (
            f"is not a folder, and cannot be fetched from the Hugging Face hub (a gated one needs HF_TOKEN): {error}"
        )
    raise CheckpointError(f"{hub_id} {cause}")


def _remote_headers(hub_id: str, commit: str) -> dict[str, Header]:
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(hub_id, revision=commit).files_metadata.values()
    except Exception as error:  # the configs are enough, whatever the network or the server did
        _log.info("The tensors' headers of %s are out of reach: %s", hub_id, error)
        return {}
    tensors = (item for file in files for item in file.tensors.items())
    return {name: Header(DTYPES.get(info.dtype, info.dtype), tuple(info.shape)) for name, info in tensors}
