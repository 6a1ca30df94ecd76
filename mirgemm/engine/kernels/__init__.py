"""The engine's kernels, each beside its PyTorch reference. One set of binaries serves every model."""
