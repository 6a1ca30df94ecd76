"""NVTX ranges for Nsight. They are off unless MIRGEMM_NVTX=1 is set or `enabled` is assigned."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

enabled: bool = os.environ.get("MIRGEMM_NVTX") == "1" and torch.version.cuda is not None  # a CPU build has no NVTX

_OFF = nullcontext()


def span(*label: object) -> AbstractContextManager[object]:
    """A named range around a block. The label comes in parts, `span("layer", 3)`, so that off formats nothing."""
    if not enabled:
        return _OFF
    # torch formats the message, so the label goes in as an argument: it may have braces.
    scope: AbstractContextManager[object] = torch.cuda.nvtx.range("{}", " ".join(map(str, label)))
    return scope
