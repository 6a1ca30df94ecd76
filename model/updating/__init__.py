"""Changing the weights of a loaded decoder, at the addresses that its graphs have recorded."""

from .live import LiveWeights
from .traversal import tensors_in

__all__ = ["LiveWeights", "tensors_in"]
