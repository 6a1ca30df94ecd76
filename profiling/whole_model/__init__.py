"""Benchmarks of a whole model in the engine, on a checkpoint or on random weights."""
