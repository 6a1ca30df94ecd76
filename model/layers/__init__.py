"""The decoder's layers, and the projections that they and the public modules are built on."""
