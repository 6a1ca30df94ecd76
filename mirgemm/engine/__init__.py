"""Requests in, tokens out: the scheduler and its pages, which hold no tensors, then the runner and the sampler."""
