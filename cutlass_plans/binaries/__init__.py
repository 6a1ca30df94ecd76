"""From a kernel to its machine code: compile it once into the cache, or read it from a bundle."""
