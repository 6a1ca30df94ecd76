"""The decoder's layers, and the public modules that are built on the same projections."""

from .modules import Linear, ProjectionPack, SwiGLU
from .swap import swap_linears

__all__ = ["Linear", "ProjectionPack", "SwiGLU", "swap_linears"]
