"""Model-side GPU kernels. Each module here has an operation, its PyTorch reference, and the list of its binaries."""
