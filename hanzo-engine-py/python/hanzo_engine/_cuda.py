"""Finds NVRTC and its headers in NVIDIA's pip packages, so that a wheel needs only the driver."""

import os
import sys
from pathlib import Path

_SYSTEM_TOOLKIT = Path("/usr/local/cuda")
# One from each package of headers. PyTorch brings only some of those packages.
_HEADERS = ("cuda_runtime.h", "crt", "cccl")


def use_pip_toolkit() -> None:
    """Points `CUDA_PATH` at the packages, unless it is set or the system has a toolkit.

    The kernels' compiler takes its headers from nowhere else.
    """
    if "CUDA_PATH" in os.environ or (_SYSTEM_TOOLKIT / "include" / _HEADERS[0]).exists():
        return
    for folder in sys.path:
        toolkit = Path(folder, "nvidia", "cu13")
        if all((toolkit / "include" / header).exists() for header in _HEADERS):
            os.environ["CUDA_PATH"] = str(toolkit.resolve())
            return
