"""The public `torch.nn.Module`s, on the same projections as the decoder's layers."""

from .linear import Linear, ProjectionPack, SwiGLU
from .swap import swap_linears

__all__ = ["Linear", "ProjectionPack", "SwiGLU", "swap_linears"]
