"""Model-side GPU kernels. Each module here has an operation, its PyTorch definition, and the list of its binaries."""
