"""Every kernel compiles with no GPU, at the sizes of published models."""

import pytest

from cutlass_plans.runtime.store import fetch
from cutlass_plans.runtime.targets import TARGETS
from mirgemm.model.architectures import AttentionDescription, DeltaNetDescription, Rope, Routing
from mirgemm.model.kernels import rows
from mirgemm.model.kernels.attention import attend_kernels
from mirgemm.model.kernels.delta_net import delta_net_kernels
from mirgemm.model.kernels.inputs import fp8_input_kernel, input_kernel
from mirgemm.model.kernels.nvfp4 import ROUND_TO_NVFP4
from mirgemm.model.kernels.rope import rope_kernels
from mirgemm.model.kernels.routing import routing_kernels


def heads(size):
    return AttentionDescription(32, 8, size, 1.0, Rope((1.0,) * (size // 2)), qk_norm=True)


def attention(size, arch):
    return attend_kernels(heads(size), arch, deterministic=False, decode=True)


def fp4_input(arch):
    return [input_kernel(4096, arch, norm=True, fp4="nvfp4", codes=True)]


def delta_net(arch, deterministic=False):
    return delta_net_kernels(DeltaNetDescription(16, 48, 128, 4), arch, deterministic)


KERNELS = {
    "rows": [
        *rows.embed_kernels(2880, "sm_90a"),
        *rows.add_normed_kernels(5376, "sm_90a"),
        *rows.soft_cap_kernels("sm_90a"),
        rows.activate_kernels("sm_90a")[0],
    ],
    "inputs": [
        *fp4_input("sm_90a"),
        input_kernel(2880, "sm_90a", norm=True, rows=True, order=True),
        input_kernel(14336, "sm_90a", fp4="mxfp4", experts=True),
        fp8_input_kernel(17408, "sm_90a"),
    ],
    "nvfp4": [ROUND_TO_NVFP4.kernel("sm_90a")],
    "rope": rope_kernels(heads(128), "sm_90a"),
    "routing": routing_kernels(Routing(128, 8, True, "gate"), 2048, "sm_90a"),
    "attention 128": attention(128, "sm_90a"),
    "attention 512": attention(512, "sm_90a"),
    "delta net": delta_net("sm_90a") + delta_net("sm_90a", deterministic=True),
    "delta net without wgmma": [kernel for kernel in delta_net("sm_120a") if "scan" in kernel.name],
    "sm_100a": fp4_input("sm_100a"),
    "sm_120a": fp4_input("sm_120a") + attention(512, "sm_120a")[:1],
}


@pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)
def test_compiles_within_the_targets_limits_and_without_spills(kernels):
    for kernel in kernels:
        binary = fetch(kernel)
        assert binary.spill_bytes == 0, kernel
        assert binary.shared_bytes <= TARGETS[kernel.arch].shared_bytes, kernel
