"""Small models that guess a larger one's next tokens from its hidden states."""

from .dflash import DFlash
from .dflash_config import DrafterFiles, open_dflash
from .drafter import Drafter
from .loading import load_drafter, resolve_drafter
from .mtp import open_mtp

__all__ = ["DFlash", "Drafter", "DrafterFiles", "load_drafter", "open_dflash", "open_mtp", "resolve_drafter"]
