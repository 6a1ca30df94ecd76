"""The twins of the structs in gemm.cuh. Every stock kernel's source asserts that they agree."""

from ctypes import Structure, c_int, c_int64, c_void_p

from ...runtime.structures import fields


class Problem(Structure):
    _fields_ = (
        *fields(c_void_p, "x x_scales weight weight_scales column_scale bias residual out"),
        *fields(c_int64, "x_stride weight_stride residual_stride out_stride"),
        *fields(c_int, "tokens out_features in_features swizzle device sm_count dependent"),
    )


class Resources(Structure):
    _fields_ = fields(c_int, "threads shared_bytes stages")
