"""GEMMs as plans: a spec, the kernel that is selected for it, and its launch."""

from .cost import COSTS, Costs, TileCost, follows_a_full_card, tile_key
from .fp8_input import best_input_format, quantize_fp8
from .multiply import gemm_kernels, matmul
from .params import TensorMap
from .plan import build_plan
from .quantizer import aligned_rows, empty_fp8, fp8_blocks, quantize_input, quantizer_kernel, stride_multiple
from .reference import apply_gate, reference_matmul
from .selection import Card, candidates
from .self_test import selftest
from .spec import Input, QuantizedInput, Spec
from .stock.block_scaled import fits_fp4_cores
from .stock.kernel import StockKernel
from .tensor_map import encode_tensor_map
from .tiles import Tile
from .trial import try_gemms
