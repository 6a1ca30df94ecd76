"""The engine's kernels, each beside its PyTorch definition. One set of binaries serves every model."""
