"""Benchmarks of single GEMMs, and of the layers made of them."""
