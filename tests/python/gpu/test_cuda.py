"""The CUDA path without a GPU: NVIDIA's compiler is real, and the driver is the stand-in beside this file."""

import re

import pytest

from support import MODEL, PROGRAM

COMPLETE = ("complete", "-m", MODEL, "--temperature=0", "--speculative=off", "--max-tokens=12", "--prompt=Hello")


@pytest.mark.parametrize("arch", [86, 90])
def test_kernels_compile(checks, arch):
    outcome = checks[arch].outcome
    # A kernel that does not compile ends the check with the compiler's words instead.
    assert outcome.stderr.endswith("cuda:0 gives wrong results; please report this\n"), outcome.stderr
    assert "attention in F8E4M3" in outcome.stdout
    assert set(re.findall(r"chosen products of (\w+)", outcome.stdout)) == checks[arch].types


def test_a_small_gpu_takes_the_layers_that_fit_or_says_how_many_would(stand_in):
    outcome = stand_in().run(PROGRAM, *COMPLETE, STAND_IN_FREE=str(100 << 20))
    assert outcome.returncode == 0 and "only 10 of the 30 layers fit on cuda:0" in outcome.stderr, outcome.stderr
    outcome = stand_in().run(PROGRAM, *COMPLETE, "--n-gpu-layers=-1", STAND_IN_FREE=str(100 << 20))
    assert outcome.returncode == 1 and "10 of the 30 layers would fit" in outcome.stderr, outcome.stderr


def test_a_refused_allocation_is_an_error(stand_in):
    outcome = stand_in().run(PROGRAM, *COMPLETE, STAND_IN_LARGEST=str(40 << 20))
    assert outcome.returncode == 1 and "the GPU is full" in outcome.stderr, outcome.stderr
    assert "panicked" not in outcome.stderr


def test_without_the_toolkit_auto_says_why_and_takes_the_cpu(stand_in):
    gpu = stand_in()
    outcome = gpu.run(PROGRAM, *COMPLETE, LD_LIBRARY_PATH=str(gpu.folder))
    assert outcome.returncode == 0 and "cuda:0 is not used" in outcome.stderr, outcome.stderr
    assert "NVRTC" in outcome.stderr
