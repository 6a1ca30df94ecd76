"""The error that this package raises."""


class ProfilingError(RuntimeError):
    """A measurement could not be made, or a file of results could not be read."""
