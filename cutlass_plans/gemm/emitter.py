"""Our kernels as an operation of CUTLASS's Python interface, and its emitter."""

import cutlass_library as cutlass
from cutlass_library import DataType, LayoutType
from cutlass_library.gemm_operation import GemmOperation

from ..weights.encoding import STEP, Encoding
from .kernel import GemmKernel

_ELEMENTS = {"bf16": "bf16", "fp8": "e4m3", "nvfp4": "e2m1", "mxfp4": "e2m1", "int4": "u4"}

_MORE_SHAPES = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n"  # slow to compile, so only where it is needed
_TEMPLATE = """\
${shapes}#include "mainloop_${mainloop}.cuh"
#include "gemm.cuh"
using namespace mirgemm;

struct Config {
  using Format = ${format};
  static constexpr int ${constants};
};
static_assert(Tile<Config>::SHARED_BYTES == ${shared_bytes});

extern "C" __global__ __maxnreg__(${registers})
void ${name}(const __grid_constant__ Params params) { gemm<Tile<Config>>(params); }
"""


class WideningGemmOperation(GemmOperation):
    """A is the weight, widened to BF16 on its way to the tensor cores, and B is the activations."""

    def __init__(self, kernel: GemmKernel) -> None:
        self.kernel, tile = kernel, kernel.tile
        capability = int(kernel.arch.strip("sm_a"))
        shape = [64, tile.tokens, 16] if tile.wgmma else [16, 8, 16]
        tensor_cores = cutlass.OpcodeClass.TensorOp
        instruction = cutlass.MathInstruction(shape, DataType.bf16, DataType.bf16, DataType.f32, tensor_cores)
        block, warps = [tile.rows, tile.tokens, tile.steps * STEP], [tile.row_warps, 1, tile.k_groups]
        super().__init__(
            cutlass.GemmKind.Universal,
            capability,
            cutlass.TileDescription(
                block, kernel.stages, warps, instruction, capability, capability, [tile.pair, 1, 1]
            ),
            cutlass.TensorDescription(DataType[_ELEMENTS[kernel.encoding.format]], LayoutType.RowMajor),
            cutlass.TensorDescription(DataType.bf16, LayoutType.ColumnMajor),
            cutlass.TensorDescription(DataType.bf16, LayoutType.ColumnMajor),
            DataType.f32,
        )

    def procedural_name(self) -> str:
        return self.kernel.name


class EmitWideningGemmInstance:
    def emit(self, operation: WideningGemmOperation) -> str:
        kernel, description = operation.kernel, operation.tile_description
        tile = kernel.tile
        constants = {
            "ROW_WARPS": description.warp_count[0],
            "WARP_TILES": tile.warp_tiles,
            "K_GROUPS": description.warp_count[2],
            "TOKENS": description.threadblock_shape[1],
            "STEPS": description.threadblock_shape[2] // STEP,
            "STAGES": description.stages,
            "PAIR": description.cluster_shape[0],
            "PERSISTENT": int(tile.persistent),
            "BUFFERS": tile.buffers,
            "PACED": int(tile.paced),
            "FOLDS": int(tile.folds),
            "PRODUCER_REGISTERS": tile.traded_registers[0],
            "CONSUMER_REGISTERS": tile.traded_registers[1],
        }
        values = {
            "name": operation.procedural_name(),
            "shapes": _MORE_SHAPES if tile.tokens.bit_count() > 1 else "",
            "mainloop": "wgmma" if tile.wgmma else "mma",
            "format": _policy(kernel.encoding),
            "constants": ", ".join(f"{name} = {value}" for name, value in constants.items()),
            "shared_bytes": kernel.shared_bytes,
            "registers": tile.registers,
        }
        return str(cutlass.SubstituteTemplate(_TEMPLATE, {name: str(value) for name, value in values.items()}))


def _policy(encoding: Encoding) -> str:
    if encoding.format == "int4":
        return f"Int4<{encoding.group_size}, ZeroPoints::{encoding.zero_points.title()}>"
    return encoding.format.title()
