import pytest
from cutlass_library import DataType

from cutlass_plans.gemm.emitter import MixedInputGemmOperation, emit
from cutlass_plans.gemm.tiles import Tile
from cutlass_plans.weights import Encoding


@pytest.mark.parametrize(
    "owner, field, value, source",
    [
        ("A", "element", DataType.e4m3, "ElementWeight = cutlass::float_e4m3_t"),
        ("B", "element", DataType.f16, "is_same_v<cutlass::half_t,"),
        ("instruction", "element_a", DataType.f16, "ElementA = cutlass::half_t"),
        ("instruction", "element_accumulator", DataType.f16, "ElementC = cutlass::half_t"),
        ("instruction", "instruction_shape", [16, 8, 16], "mainloop_mma.cuh"),
        ("instruction", "instruction_shape", [64, 32, 16], "MMA_64x32x16_F32BF16BF16_RS"),
        ("description", "stages", 2, "STAGES = 2"),
        ("operation", "arch", 100, "__CUDA_ARCH__ == 1000"),
    ],
)
def test_the_source_follows_the_cutlass_operation(owner, field, value, source):
    operation = MixedInputGemmOperation("gemm", Encoding("nvfp4"), Tile(128, 64, 2, wgmma=True), "sm_90a")
    description = operation.tile_description
    owners = vars(operation) | {"operation": operation, "description": description}
    assert source not in emit(operation)
    setattr(owners.get(owner, description.math_instruction), field, value)
    assert source in emit(operation)
