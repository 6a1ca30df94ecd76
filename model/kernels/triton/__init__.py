"""Triton source, imported only to be compiled or interpreted."""
