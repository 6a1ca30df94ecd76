"""The decoder's layers, and the public modules that are built on the same projections."""
