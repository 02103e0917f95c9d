"""What NVIDIA's assembler makes of the kernels: their spills, their shared memory and their instructions."""

import re

import pytest

from gpu_kernels import launched_kernels

# The most that a thread block may have.
SHARED_MEMORY = {86: 99 << 10, 90: 227 << 10}
# The tensor-core instructions for a warp and for a warpgroup.
MMA, WGMMA = "HMMA", "HGMMA"
# A grouped GEMM runs on `cooperative_matmul`, and long heads on `cooperative_attention`.
TENSOR_CORE_KERNELS = ["matmul", "paged_attention", "cooperative_matmul", "cooperative_attention"]


@pytest.fixture(scope="session")
def kernels(checks):
    """Those of `doctor --check`, for each architecture."""
    return {arch: launched_kernels([check.gpu]) for arch, check in checks.items()}


def assert_all_fit(kernels):
    assert {"matmul", "attention"} <= {word for kernel in kernels for word in kernel.name.split("_")}
    in_local_memory = [
        f"{kernel.name} {kernel.shape}: {kernel.spill_bytes} bytes spilled, {kernel.stack_bytes} on the stack"
        for kernel in kernels
        if kernel.spill_bytes or kernel.stack_bytes
    ]
    assert not in_local_memory, "\n".join(in_local_memory)
    assert [kernel for kernel in kernels if kernel.shared_bytes > SHARED_MEMORY[kernel.arch]] == []


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_the_checked_kernels_fit_in_registers_and_shared_memory(kernels, arch):
    # A recurrence is compiled for the size of its heads, and no model has those of the check's ragged case.
    assert_all_fit([kernel for kernel in kernels[arch] if "key_dim=70 " not in kernel.shape])


def test_a_models_kernels_fit_in_registers_and_shared_memory(model_run):
    assert_all_fit(launched_kernels([model_run.gpu]))


@pytest.mark.parametrize(
    ("arch", "name", "instruction"),
    [
        *((arch, name, MMA) for arch in SHARED_MEMORY for name in TENSOR_CORE_KERNELS),
        (90, "matmul", WGMMA),
    ],
)
def test_tensor_cores_are_used_with_f32_sums(kernels, arch, name, instruction):
    named = (kernel for kernel in kernels[arch] if kernel.name.startswith(name))
    used = (found for kernel in named for found in kernel.tensor_core_instructions())
    assert any(re.match(rf"{instruction}\.\w+\.F32", found) for found in used)
