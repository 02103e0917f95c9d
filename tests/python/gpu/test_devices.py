"""The device options, from Python, the command line and the config file."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hanzo_engine import InvalidRequestError, Runner
from support import MODEL, Server, run

needs_wgpu = pytest.mark.skipif("wgpu" not in os.environ.get("FEATURES", ""), reason="this needs the wgpu feature")
SYSTEM_LAVAPIPE = Path("/usr/share/vulkan/icd.d/lvp_icd.x86_64.json")
QUESTION = "What is the capital of France?"


def test_a_missing_device_is_an_error():
    with pytest.raises(InvalidRequestError, match="cuda:7"):
        Runner(MODEL, device="cuda:7")
    outcome = run("complete", "-m", MODEL, "--device=wgpu:7", "--prompt=Hello")
    assert outcome.returncode == 1 and "wgpu:7" in outcome.stderr and "panicked" not in outcome.stderr


@needs_wgpu
def test_doctor_lists_the_gpus():
    assert re.search(r"wgpu:0: .+ free", run("doctor").stdout)


@needs_wgpu
def test_doctor_says_which_kernels_are_in_use_and_they_are_valid_spirv(tmp_path):
    variables = {"MESA_SPIRV_DUMP_PATH": str(tmp_path), "MESA_SHADER_CACHE_DISABLE": "true"}
    outcome = run("doctor", "--check=wgpu:0", HANZO_ENGINE_CHECK_TYPES="Q8_0", **variables)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert re.search(r"^in use +matmul of Q8_0 on cooperative matrices", outcome.stdout, re.MULTILINE)
    if not shutil.which("spirv-val") and not os.environ.get("CI"):
        pytest.skip("this needs spirv-val")
    # lavapipe accepts modules that other drivers may not.
    modules = list(tmp_path.iterdir())
    assert len(modules) > 50
    for module in modules:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", module], check=True)


@needs_wgpu
@pytest.mark.skipif(not SYSTEM_LAVAPIPE.exists() and not os.environ.get("CI"), reason="this needs Debian's lavapipe")
def test_the_kernels_are_right_on_an_old_driver():
    # That of Debian 12 cannot take CubeCL's SPIR-V, so its kernels go through WGSL, as those for DirectX do.
    variables = {"VK_DRIVER_FILES": str(SYSTEM_LAVAPIPE), "HANZO_ENGINE_CHECK_TYPES": "BF16,Q4_K,IQ4_NL"}
    outcome = run("doctor", "--check=wgpu:0", **variables)
    assert outcome.returncode == 0 and "ok    Mamba-2" in outcome.stdout, outcome.stdout + outcome.stderr


@needs_wgpu
def test_python_offloads_layers():
    with Runner(MODEL, device_layers=[("wgpu:0", 4)], cache_type="f8e4m3") as runner:
        assert "Paris" in runner.chat(QUESTION, temperature=0, max_tokens=12)


@needs_wgpu
def test_the_server_takes_the_paged_attention_flags():
    flags = ["--device=wgpu:0", "--n-gpu-layers=3", "--paged-attn", "--paged-attn-gpu-memory=90MiB"]
    with Server.of_model(*flags, "--paged-cache-type=f8e4m3") as server:
        assert "3 layers on wgpu:0" in server.log.read_text()
        # 30 layers of 3 keys and 3 values of 64 bytes, for 8,192 tokens.
        assert "context 8192" in server.log.read_text()
        assert "Paris" in server.chat(QUESTION, max_tokens=12).json["choices"][0]["message"]["content"]


def test_the_paged_attention_table_applies_to_each_model(tmp_path):
    (tmp_path / "config.toml").write_text(f"""
        [server]
        port = 0
        [model]
        model_id = "{MODEL}"
        device = "cpu"
        cache_size = "45MiB"
        [paged_attention]
        gpu_mem_fraction = 0.9
        block_size = 32
        cache_type = "f8e4m3"
    """)
    with Server("from-config", "-f", tmp_path / "config.toml") as server:
        assert "context 4096" in server.log.read_text()
        usages = [server.chat("word " * 20).json["usage"] for _ in range(2)]
        assert usages[1]["prompt_tokens_details"]["cached_tokens"] == usages[0]["prompt_tokens"] // 32 * 32
