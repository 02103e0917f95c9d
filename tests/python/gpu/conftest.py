"""Runs on the stand-in CUDA driver that several tests read, since NVIDIA's compiler makes each of them slow."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from subprocess import CompletedProcess

import pytest

import gpu_gguf
import gpu_models
from gpu_stand_in import StandIn
from gpu_steps import Steps, count_steps
from support import PROGRAM

# A type takes ten seconds to compile, so each architecture gets about half of the layouts.
TYPES = {
    86: "F32,F16,Q4_0,Q5_1,Q2_K,Q5_K,MXFP4,IQ2_S,NVFP4S",
    90: "BF16,Q8_0,Q3_K,Q4_K,Q6_K,PQ2_0,AFQ3,IQ4_NL,IQ4_XS",
}


@dataclass
class Check:
    gpu: StandIn
    types: set[str]
    outcome: CompletedProcess


@dataclass
class ModelRun:
    gpu: StandIn
    steps: Steps


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Makes a stand-in GPU for one run."""
    if "cuda" not in os.environ.get("FEATURES", ""):
        pytest.skip("this needs the cuda feature")
    return lambda arch=90: StandIn(tmp_path_factory.mktemp("stand-in"), arch)


@pytest.fixture(scope="session")
def checks(stand_in):
    """A run of `doctor --check` for each architecture."""

    def check(gpu):
        outcome = gpu.run(PROGRAM, "doctor", "--check=cuda:0", HANZO_ENGINE_CHECK_TYPES=TYPES[gpu.arch])
        return Check(gpu, set(TYPES[gpu.arch].split(",")), outcome)

    with ThreadPoolExecutor() as pool:
        return dict(zip(TYPES, pool.map(check, [stand_in(arch) for arch in TYPES]), strict=True))


@pytest.fixture(scope="session", params=gpu_models.SMALL)
def model_run(request, stand_in):
    """The steps of a small model of each family, whose heads have their real size."""
    gpu = stand_in()
    model = gpu_gguf.write(gpu.folder / "model.gguf", gpu_models.SMALL[request.param], "Q4_K")
    return ModelRun(gpu, count_steps(PROGRAM, model, gpu))
