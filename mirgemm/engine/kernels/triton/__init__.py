"""Triton sources. Only the compiler and the interpreter import these modules."""
