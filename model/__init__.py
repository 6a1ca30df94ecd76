"""From a checkpoint's files to a running decoder: readers, descriptions, layers and their kernels."""
