"""Our kernels as an operation of CUTLASS's Python interface, and the emitter that writes their source from it."""

import cutlass_library as cutlass
from cutlass_library import DataType, DataTypeTag, LayoutType
from cutlass_library.gemm_operation import GemmOperation

from ..runtime.structures import layout_asserts
from ..runtime.targets import TARGETS
from ..weights.encoding import K_BLOCK, Encoding
from .params import Params
from .tiles import Tile

_WGMMA_ROWS = 64  # `mma.sync` has 16
_MORE_SHAPES = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n"  # slow to compile, so only where it is needed
_TEMPLATE = """\
${shapes}#include "mainloop_${mainloop}.cuh"
#include "gemm.cuh"
using namespace mirgemm;

#ifdef __CUDA_ARCH__
static_assert(__CUDA_ARCH__ == ${arch}0, "this source was emitted for another architecture");
#endif

struct Config {
  using ElementWeight = ${element_weight};
  using Format = ${policy};
  struct Instruction {
    using ElementA = ${element_a};
    using ElementB = ${element_b};
    using ElementC = ${element_c};
    using Atom = cute::${atom};
  };
  static constexpr int ${constants};
};
static_assert(std::is_same_v<${element_x}, Config::Instruction::ElementB>, "the tensor cores read x as it lies");
static_assert(Tile<Config>::SHARED_BYTES == ${shared_bytes});
${layout}

extern "C" __global__ __maxnreg__(${registers})
void ${name}(const __grid_constant__ Params params) { gemm<Tile<Config>>(params); }
"""


class MixedInputGemmOperation(GemmOperation):
    """A is the weight, which is dequantized on its way to the tensor cores, and B is the activations.

    CUTLASS's description has no words for how scales are stored or for the roles of warps: `encoding` and `tile` do.
    """

    def __init__(self, name: str, encoding: Encoding, tile: Tile, arch: str) -> None:
        self.name, self.encoding, self.tile = name, encoding, tile
        major, minor = TARGETS[arch].capability
        capability, stages = 10 * major + minor, tile.stages(encoding, arch)
        x, depth = (DataType.e4m3, 32) if tile.fp8 else (DataType.bf16, 16)
        shape = [_WGMMA_ROWS, tile.tokens, depth] if tile.wgmma else [16, 8, depth]
        tensor_cores = cutlass.OpcodeClass.TensorOp
        instruction = cutlass.MathInstruction(shape, x, x, DataType.f32, tensor_cores)
        block, warps = [tile.rows, tile.tokens, tile.k_blocks * K_BLOCK], [tile.row_warps, 1, tile.k_groups]
        super().__init__(
            cutlass.GemmKind.Universal,
            capability,
            cutlass.TileDescription(block, stages, warps, instruction, capability, capability, [tile.pair, 1, 1]),
            cutlass.TensorDescription(DataType[encoding.element], LayoutType.RowMajor),
            cutlass.TensorDescription(x, LayoutType.ColumnMajor),
            cutlass.TensorDescription(DataType.bf16, LayoutType.ColumnMajor),
            DataType.f32,
        )

    def procedural_name(self) -> str:
        return self.name


def _atom(instruction: cutlass.MathInstruction, a_in_shared_memory: bool) -> str:
    """CuTe's name for the instruction. Both operands have K as their inner axis."""
    shape = "x".join(map(str, instruction.instruction_shape))
    a, b, c = (
        cutlass.DataTypeNames[each].upper()
        for each in (instruction.element_a, instruction.element_b, instruction.element_accumulator)
    )
    if instruction.instruction_shape[0] != _WGMMA_ROWS:
        return f"SM80_{shape}_{c}{a}{b}{c}_TN"
    a_from = "SS" if a_in_shared_memory else "RS"
    if instruction.element_b == DataType.e4m3:
        return f"SM90::GMMA::MMA_{shape}_{c}{a}{b}_{a_from}_TN<>"
    major = "cute::SM90::GMMA::Major::K"
    return f"SM90::GMMA::MMA_{shape}_{c}{a}{b}_{a_from}<{major}, {major}>"


def emit(operation: MixedInputGemmOperation) -> str:
    description, tile = operation.tile_description, operation.tile
    instruction = description.math_instruction
    (rows, tokens, depth), (m, n, _) = description.threadblock_shape, instruction.instruction_shape
    row_warps, _, k_groups = description.warp_count
    constants = {
        "ROW_WARPS": row_warps,
        "WARP_TILES": rows // row_warps // 16,
        "K_GROUPS": k_groups,
        "TOKENS": tokens,
        "K_BLOCKS": depth // K_BLOCK,
        "STAGES": description.stages,
        "PAIR": description.cluster_shape[0],
        "PERSISTENT": int(tile.persistent),
        "BUFFERS": tile.buffers,
        "PACED": int(tile.paced),
        "STREAM_K": int(tile.stream_k),
        "FOLDS": int(tile.folds),
        "PRODUCER_REGISTERS": tile.traded_registers[0],
        "CONSUMER_REGISTERS": tile.traded_registers[1],
    }
    values = {
        "name": operation.procedural_name(),
        "arch": operation.arch,
        "shapes": _MORE_SHAPES if n not in (8, 16, 32, 64, 96, 128, 192, 256) else "",
        "mainloop": "wgmma" if m == _WGMMA_ROWS else "mma",
        "element_weight": DataTypeTag[operation.A.element],
        "element_x": DataTypeTag[operation.B.element],
        "element_a": DataTypeTag[instruction.element_a],
        "element_b": DataTypeTag[instruction.element_b],
        "element_c": DataTypeTag[instruction.element_accumulator],
        "atom": _atom(instruction, operation.A.element == instruction.element_a),
        "policy": operation.encoding.policy,
        "constants": ", ".join(f"{name} = {value}" for name, value in constants.items()),
        "shared_bytes": tile.shared_bytes(operation.encoding, description.stages),
        "layout": layout_asserts(Params, "Params"),
        "registers": tile.registers,
    }
    return str(cutlass.SubstituteTemplate(_TEMPLATE, {name: str(value) for name, value in values.items()}))
