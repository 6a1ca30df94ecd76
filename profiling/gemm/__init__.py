"""Benchmarks of single matrix products, and of the layers made of them."""
