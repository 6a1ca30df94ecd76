"""The argument of our GEMM kernels. csrc/params.cuh explains its fields, and every compilation compares the two."""

from ctypes import Structure, c_float, c_int, c_int64, c_uint64, c_void_p

from ..runtime.structures import fields

TensorMap = c_uint64 * 16


class GateConstants(Structure):
    _fields_ = fields(c_float, "linear cubic limit offset")


class Params(Structure):
    _fields_ = (
        *fields(TensorMap, "x codes scales staged_out"),
        *fields(c_void_p, "out column_scale bias token_scale offsets upcoming workspace"),
        ("out_stride", c_int64),
        *fields(c_int, "upcoming_bytes tokens out_features rows experts k_blocks split_k_blocks split"),
        *fields(c_int, "row_units token_tiles tile_tokens band stream_k_tiles stream_k_stages stream_k_longer"),
        *fields(c_int, "wait_for_offsets box_per_k_block accumulate fp32 gated"),
        ("gate", GateConstants),
    )
