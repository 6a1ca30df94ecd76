"""The error for everything that is wrong with a checkpoint."""


class CheckpointError(Exception):
    """A checkpoint cannot be found, read or run correctly. The message names the file, tensor or key."""
