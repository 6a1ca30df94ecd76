"""GEMMs as plans: a spec, the kernel that is selected for it, and its launch."""

from .multiply import gemm_kernels, matmul
from .reference import apply_gate
from .selection import Card, candidates
from .self_test import selftest
from .spec import Input, QuantizedInput, Spec
from .stock.block_scaled import fits_fp4_cores
from .stock.kernel import StockKernel
