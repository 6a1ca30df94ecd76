"""Architectures as descriptions, and how a config.json becomes one."""

from .config import describe
from .description import (
    AttentionDescription,
    DeltaNetDescription,
    Description,
    FeedForwardDescription,
    LayerDescription,
    Rope,
    Routing,
)

__all__ = [
    "AttentionDescription",
    "DeltaNetDescription",
    "Description",
    "FeedForwardDescription",
    "LayerDescription",
    "Rope",
    "Routing",
    "describe",
]
