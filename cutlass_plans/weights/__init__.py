"""Weight formats: what their codes mean, quantizing to them, and packing them for the kernels."""

from .encoding import INT4_GROUPS, Encoding, Gate, ZeroPoints, ceil_div, round_up
from .packing import LAYOUT_VERSION, Form, PackedWeight, pack, pack_gated, stack_experts
from .quantization import FORMATS, encode_e2m1, largest_group, parse_format, quantize, round_to_e2m1
from .weight import FP4_GROUP, Weight, join_nibbles, split_nibbles
