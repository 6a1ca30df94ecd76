"""From a folder or a hub id to checked weights. A producer's conventions end in its reader."""

from ..errors import CheckpointError
from .checkpoint import Checkpoint
from .reader import PLAIN, Storage, Stored
from .source import Header, TensorSource

__all__ = ["PLAIN", "Checkpoint", "CheckpointError", "Header", "Storage", "Stored", "TensorSource"]
