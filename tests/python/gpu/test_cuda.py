"""The CUDA path without a GPU: NVIDIA's compiler is real, and the driver is the stand-in beside this file."""

import os
import re
import subprocess

import pytest

import gpu_gguf
import gpu_models
from support import MODEL, PROGRAM, Server

COMPLETE = ("complete", "-m", MODEL, "--temperature=0", "--speculative=off", "--max-tokens=12", "--prompt=Hello")


@pytest.mark.parametrize("arch", [86, 90])
def test_kernels_compile(checks, arch):
    outcome = checks[arch].outcome
    # A kernel that does not compile ends the check with the compiler's words instead.
    assert outcome.stderr.endswith("cuda:0 gives wrong results; please report this\n"), outcome.stderr
    assert "attention in F8E4M3" in outcome.stdout
    assert set(re.findall(r"grouped matmul of (\w+)", outcome.stdout)) == checks[arch].types


def test_a_small_gpu_takes_the_layers_that_fit_or_says_how_many_would(stand_in):
    outcome = stand_in().run(PROGRAM, *COMPLETE, STAND_IN_FREE=str(100 << 20))
    assert outcome.returncode == 0 and "only 10 of the 30 layers fit on cuda:0" in outcome.stderr, outcome.stderr
    outcome = stand_in().run(PROGRAM, *COMPLETE, "--n-gpu-layers=-1", STAND_IN_FREE=str(100 << 20))
    assert outcome.returncode == 1 and "10 of the 30 layers would fit" in outcome.stderr, outcome.stderr


def test_a_refused_allocation_is_an_error(stand_in):
    outcome = stand_in().run(PROGRAM, *COMPLETE, STAND_IN_LARGEST=str(40 << 20))
    assert outcome.returncode == 1 and "the GPU is full" in outcome.stderr, outcome.stderr
    assert "panicked" not in outcome.stderr


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_request_that_fills_the_gpu_fails_and_the_next_is_answered(stand_in, family):
    gpu = stand_in()
    model = gpu_gguf.write(gpu.folder / "model.gguf", gpu_models.SMALL[family], "Q4_K")
    flags = ["--port=0", "--device=cuda:0", "--prefill-chunk=4096", "--prefix-cache-n=0"]
    # The weights fit. The activations of 4,096 tokens do not, and nor do the logits of 300.
    with Server("serve", "-m", model, *flags, launcher=gpu.launcher(STAND_IN_LARGEST=str(20 << 20))) as server:

        def complete(tokens, **fields):
            return server.send("/v1/completions", {"prompt": [64] * tokens, "max_tokens": 6} | fields)

        # Of the first prompt only a chunk that has no logits fails, and of the second only the head.
        for tokens, fields in [(4100, {}), (300, {"echo": True, "logprobs": 1})]:
            assert "the GPU is full" in complete(tokens, **fields).text
            response = complete(5)
            assert response.status == 200, response.text


def test_a_kernel_that_fails_its_self_check_is_replaced_and_not_checked_again(stand_in):
    gpu = stand_in()
    runs = []
    for _ in range(2):
        start = gpu.log.stat().st_size
        # The stand-in computes nothing, so every fast kernel fails.
        outcome = gpu.run(PROGRAM, *COMPLETE, HANZO_ENGINE_GPU_KERNELS="")
        assert outcome.returncode == 0, outcome.stderr
        replaced = re.findall(r"a slower kernel replaces the (.+): its results were wrong", outcome.stderr)
        assert any("BF16 on mma" in kernel for kernel in replaced) and len(replaced) == len(set(replaced))
        runs.append({call.kernel for call in gpu.calls(start)})
    first, second = ({kernel for kernel in run if kernel.startswith(("matmul", "cooperative"))} for run in runs)
    assert first and not second
    assert any(kernel.startswith("few_tokens") for kernel in runs[1])


def test_the_kernels_can_be_limited_to_the_portable_ones(stand_in):
    gpu = stand_in()
    outcome = gpu.run(PROGRAM, *COMPLETE, HANZO_ENGINE_GPU_KERNELS="portable")
    assert outcome.returncode == 0 and "slower kernel" not in outcome.stderr, outcome.stderr
    compiled = [ptx.read_text() for ptx in gpu.ptx_folder.iterdir()]
    assert compiled and not any("mma" in ptx for ptx in compiled)
    outcome = gpu.run(PROGRAM, *COMPLETE, HANZO_ENGINE_GPU_KERNELS="yes")
    assert outcome.returncode != 0 and "HANZO_ENGINE_GPU_KERNELS" in outcome.stderr, outcome.stderr


def test_without_the_toolkit_auto_says_why_and_takes_the_cpu(stand_in):
    gpu = stand_in()
    outcome = gpu.run(PROGRAM, *COMPLETE, LD_LIBRARY_PATH=str(gpu.folder), CUDA_PATH=str(gpu.folder))
    assert outcome.returncode == 0 and "cuda:0 is not used" in outcome.stderr, outcome.stderr
    assert "NVRTC" in outcome.stderr


def test_the_wheel_finds_nvrtc_in_nvidias_pip_packages(stand_in):
    gpu = stand_in()
    outcome = gpu.run("env", "-u", "CUDA_PATH", PROGRAM, "doctor", LD_LIBRARY_PATH=str(gpu.folder))
    assert "cuda:0: Stand-in" in outcome.stdout, outcome.stdout
    assert any(gpu.ptx_folder.iterdir())


@pytest.mark.skipif("nccl" not in os.environ.get("FEATURES", ""), reason="this needs the nccl feature")
def test_nccl_is_found_by_the_name_that_its_packages_ship(stand_in):
    gpu = stand_in()
    source = "int ncclGetVersion(int *version) { *version = 22807; return 0; }"
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-xc", "-", "-o", gpu.folder / "libnccl.so.2"]
    subprocess.run(compiler, input=source, text=True, check=True)
    assert re.search(r"NCCL +2\.28\.7\n", gpu.run(PROGRAM, "doctor").stdout)
