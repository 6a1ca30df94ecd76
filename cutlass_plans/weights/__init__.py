"""Weight formats: what their codes mean, quantizing to them, and packing them for the kernels."""

from .block_scaled import swizzle, swizzled_bytes
from .encoding import ENCODINGS_BY_NAME, Encoding, Gate, ZeroPoints, ceil_div, round_up
from .formats import FORMATS, FP4_GROUP, INT4_GROUPS
from .overwriting import overwrite, packed_rows
from .packing import LAYOUT_VERSION, Form, PackedWeight, pack, pack_as, pack_gated, stack_experts
from .quantization import (
    E4M3_STEPS,
    QUANTIZABLE,
    encode_e2m1,
    largest_group,
    nvfp4_tensor_scale,
    parse_format,
    quantize,
    round_to_e2m1,
)
from .repacking import repack
from .samples import random_packed
from .weight import Weight, concatenate, decode_e8m0, join_nibbles, split_nibbles
