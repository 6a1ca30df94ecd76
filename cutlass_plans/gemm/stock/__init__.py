"""CUTLASS's own kernels, where they are best: aligned BF16 on Hopper, and FP4 x FP4 on Blackwell."""
