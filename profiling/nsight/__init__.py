"""Runs a GEMM or a step of a model under NVIDIA's Nsight tools, and reads their reports."""
