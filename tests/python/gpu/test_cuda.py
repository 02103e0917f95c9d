"""The CUDA path without a GPU: NVIDIA's compiler is real, and the driver is the stand-in beside this file."""

import os
import re
import subprocess
import sysconfig
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import MODEL, run

pytestmark = pytest.mark.skipif("cuda" not in os.environ.get("FEATURES", ""), reason="this needs the cuda feature")

TOOLKIT = Path(sysconfig.get_path("purelib")) / "nvidia/cu13"
COMPLETE = ("complete", "-m", MODEL, "--temperature=0", "--speculative=off", "--max-tokens=12", "--prompt=Hello")


@pytest.fixture
def on_stand_in(tmp_path):
    """Runs the command, and returns its outcome and what the driver was asked to do."""
    source = Path(__file__).with_name("driver.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{TOOLKIT}/include", source, "-o", tmp_path / "libcuda.so"], check=True
    )

    def command(*arguments, **variables):
        (log := tmp_path / f"{uuid.uuid4()}.log").touch()
        paths = {"LD_LIBRARY_PATH": f"{tmp_path}:{TOOLKIT}/lib", "CUDA_PATH": str(TOOLKIT), "STAND_IN_LOG": str(log)}
        outcome = run(*arguments, **paths | variables)
        return outcome, [(what, int(size)) for what, size in map(str.split, log.read_text().splitlines())]

    return command


# A type takes ten seconds to compile, so each architecture gets about half of the layouts.
TYPES = {
    "86": "F32,F16,Q4_0,Q5_1,Q2_K,Q5_K,MXFP4,IQ2_S,NVFP4S",
    "90": "BF16,Q8_0,Q3_K,Q4_K,Q6_K,PQ2_0,AFQ3,IQ4_NL,IQ4_XS",
}


def test_kernels_compile(on_stand_in):
    with ThreadPoolExecutor() as pool:
        for check in [pool.submit(assert_kernels_compile, on_stand_in, arch) for arch in TYPES]:
            check.result()


def assert_kernels_compile(on_stand_in, arch):
    variables = {"HANZO_ENGINE_MATRIX_UNITS": "1", "HANZO_ENGINE_CHECK_TYPES": TYPES[arch]}
    outcome, calls = on_stand_in("doctor", "--check=cuda:0", STAND_IN_ARCH=arch, **variables)
    # A kernel that does not compile ends the check with the compiler's words instead.
    assert outcome.stderr.endswith("cuda:0 gives wrong results; please report this\n"), outcome.stderr
    assert "attention in F8E4M3" in outcome.stdout
    assert set(re.findall(r"chosen products of (\w+)", outcome.stdout)) == set(TYPES[arch].split(","))
    assert ("compiled-for-warps", 0) in calls
    assert (("compiled-for-warpgroups", 0) in calls) == (arch == "90")
    shared_memory = {"86": 99, "90": 227}[arch] << 10
    assert max(size for what, size in calls if what == "kernel") <= shared_memory


def test_a_decode_step_is_one_upload_one_graph_and_one_small_download(on_stand_in):
    outcome, calls = on_stand_in(*COMPLETE)
    assert outcome.returncode == 0 and "30 layers on cuda:0" in outcome.stderr, outcome.stderr
    # The kernel selects the best logits.
    assert [what for what, _ in calls[-20:]] == ["upload", "graph", "kernel", "download"] * 5
    assert max(size for what, size in calls[-20:] if what != "kernel") <= 2048


def test_matrix_units_are_used_only_when_asked_for(on_stand_in):
    for asked in ["", "1"]:
        _, calls = on_stand_in(*COMPLETE, HANZO_ENGINE_MATRIX_UNITS=asked)
        assert (("compiled-for-warps", 0) in calls) == bool(asked)
    outcome, _ = on_stand_in(*COMPLETE, HANZO_ENGINE_MATRIX_UNITS="yes")
    assert outcome.returncode != 0 and "must be 0 or 1" in outcome.stderr, outcome.stderr


def test_a_small_gpu_takes_the_layers_that_fit_or_says_how_many_would(on_stand_in):
    outcome, _ = on_stand_in(*COMPLETE, STAND_IN_FREE=str(100 << 20))
    assert outcome.returncode == 0 and "only 10 of the 30 layers fit on cuda:0" in outcome.stderr, outcome.stderr
    outcome, _ = on_stand_in(*COMPLETE, "--n-gpu-layers=-1", STAND_IN_FREE=str(100 << 20))
    assert outcome.returncode == 1 and "10 of the 30 layers would fit" in outcome.stderr, outcome.stderr


def test_a_refused_allocation_is_an_error(on_stand_in):
    outcome, _ = on_stand_in(*COMPLETE, STAND_IN_LARGEST=str(40 << 20))
    assert outcome.returncode == 1 and "the GPU is full" in outcome.stderr, outcome.stderr
    assert "panicked" not in outcome.stderr


def test_without_the_toolkit_auto_says_why_and_takes_the_cpu(on_stand_in, tmp_path):
    outcome, _ = on_stand_in(*COMPLETE, LD_LIBRARY_PATH=str(tmp_path))
    assert outcome.returncode == 0 and "cuda:0 is not used" in outcome.stderr, outcome.stderr
    assert "NVRTC" in outcome.stderr
