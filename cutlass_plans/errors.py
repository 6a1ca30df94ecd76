"""The error that this package raises."""


class PlanError(RuntimeError):
    """A plan could not be compiled, stored, loaded or launched."""
