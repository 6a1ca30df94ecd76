"""From a folder or a hub id to checked weights. A quantizer's conventions end in its reader."""

from ..errors import CheckpointError
from .checkpoint import Checkpoint
from .reader import PLAIN, Linear, Scheme
from .source import Header, TensorSource

__all__ = ["PLAIN", "Checkpoint", "CheckpointError", "Header", "Linear", "Scheme", "TensorSource"]
