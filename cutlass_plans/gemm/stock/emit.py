"""The source of a stock kernel, written by CUTLASS's Python interface."""

import cutlass_library as cutlass
from cutlass_library import DataType, EpilogueScheduleType, KernelScheduleType, LayoutType, OpcodeClass
from cutlass_library.gemm_operation import EmitGemmUniversal3xInstance, GemmOperation

from ...runtime.structures import layout_asserts
from ...runtime.targets import TARGETS
from .arguments import Problem, Resources

_SCALE_TYPES = {"nvfp4": DataType.ue4m3, "mxfp4": DataType.ue8m0}


class _ScaleBiasResidual:
    """Each projection of a pack has its own scale, which none of the emitter's built-in epilogues can apply."""

    def emit_declaration(self) -> str:
        return "mirgemm::ScaleBiasResidual"


def emit(format: str, arch: str, tile: tuple[int, int, int], cluster: int) -> str:
    emitter = EmitGemmUniversal3xInstance()
    operation = _hopper_bf16(tile, cluster) if format == "bf16" else _block_scaled(format, arch, tile, cluster)
    emitter.epilogue_functor = operation.epilogue_functor  # the emitter looks for a custom one on itself
    return (
        '#include "gemm.cuh"\n'
        f"{emitter.emit(operation)}"
        f"using Gemm = mirgemm::StockGemm<{operation.procedural_name()}, {str(format != 'bf16').lower()}>;\n"
        "MIRGEMM_ENTRY_POINTS(Gemm)\n"
        f"{layout_asserts(Problem, 'mirgemm::Problem')}\n"
        f"{layout_asserts(Resources, 'mirgemm::Resources')}\n"
    )


def _hopper_bf16(tile: tuple[int, int, int], cluster: int) -> GemmOperation:
    instruction = cutlass.MathInstruction(
        [64, tile[1], 16], DataType.bf16, DataType.bf16, DataType.f32, OpcodeClass.TensorOp
    )
    return GemmOperation(
        cutlass.GemmKind.Universal3x,
        90,
        cutlass.TileDescription(list(tile), 0, [4, 1, 1], instruction, 90, 90, [cluster, 1, 1]),
        *_operands(DataType.bf16),
        DataType.f32,
        epilogue_functor=_ScaleBiasResidual(),
        kernel_schedule=KernelScheduleType.TmaWarpSpecializedCooperative,
        epilogue_schedule=EpilogueScheduleType.TmaWarpSpecializedCooperative,
    )


def _block_scaled(format: str, arch: str, tile: tuple[int, int, int], cluster: int) -> GemmOperation:
    scale_type = _SCALE_TYPES[format]
    # CUTLASS names a family of targets by its first: sm_103a runs the kernels of 100, and sm_121a those of 120.
    family = "Nvf4" if format == "nvfp4" else "Mxf4"
    if TARGETS[arch].fp4_instruction == "tcgen05":
        # One instruction covers the whole tile, or both tiles of a cluster of two.
        capability, tile = 100, (tile[0] * cluster, tile[1], tile[2])
        instruction_shape = [tile[0], tile[1], 64]
        kernel_schedule = KernelScheduleType[f"{family}TmaWarpSpecialized{cluster}SmSm100"]
        epilogue_schedule = EpilogueScheduleType[f"TmaWarpSpecialized{cluster}Sm"]
    else:
        capability, instruction_shape = 120, [16, 8, 64]
        kernel_schedule = KernelScheduleType[f"{family}TmaWarpSpecializedCooperativeSm120"]
        epilogue_schedule = EpilogueScheduleType.ScheduleAuto
    instruction = cutlass.MathInstruction(
        instruction_shape,
        DataType.e2m1,
        DataType.e2m1,
        DataType.f32,
        OpcodeClass.BlockScaledTensorOp,
        element_scale_factor=scale_type,
    )
    no_output_scales = {"tensor": cutlass.TensorDescription(DataType.void, LayoutType.RowMajor), "vector_size": None}
    return GemmOperation(
        cutlass.GemmKind.BlockScaledUniversal3x,
        capability,
        cutlass.TileDescription(list(tile), 0, [4, 1, 1], instruction, capability, capability, [cluster, 1, 1]),
        *_operands(DataType.e2m1),
        DataType.f32,
        epilogue_functor=_ScaleBiasResidual(),
        kernel_schedule=kernel_schedule,
        epilogue_schedule=epilogue_schedule,
        ScaleFactorA=scale_type,
        ScaleFactorB=scale_type,
        ScaleFactorD=no_output_scales,
    )


def _operands(element: DataType) -> list[cutlass.TensorDescription]:
    """x [tokens, K], the weight [N, K] and the output, each in rows of whole 16 bytes, as TMA needs."""
    alignment = 128 // cutlass.DataTypeSize[element]
    return [
        cutlass.TensorDescription(element, LayoutType.RowMajor, alignment),
        cutlass.TensorDescription(element, LayoutType.ColumnMajor, alignment),
        cutlass.TensorDescription(DataType.bf16, LayoutType.RowMajor, 8),
    ]
