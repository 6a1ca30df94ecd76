"""Compiles, caches and bundles any kernel.

The modules that need torch and a GPU are imported by name: `launch`, `graph`, `trial` and `tracing`.
"""

from .bundle import Bundle
from .cache import cache_folder
from .cuda_kernel import CudaKernel
from .files import write_atomically
from .inventory import clear, items
from .kernel import Kernel
from .store import active_bundle, check_bundle, using_bundle, write_bundle
from .structures import fields
from .targets import ARCHS, TARGETS, parse_arch, warn_if_never_run
from .triton_kernel import TritonFunction, TritonKernel
