"""The errors for everything that is wrong with a checkpoint."""


class CheckpointError(Exception):
    """A checkpoint cannot be found, read or run correctly. The message names the file, tensor or key."""


class ActivationsError(CheckpointError, ValueError):
    """FP4 or FP8 activations were asked of weights or a GPU that cannot take them. Another argument mends it."""
