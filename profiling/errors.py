"""The errors that this package raises."""


class ProfilingError(RuntimeError):
    """A measurement could not be made, or a file of results could not be read."""


class WrongResult(ProfilingError):
    """A kernel's result was wrong, so its time would mean nothing."""
