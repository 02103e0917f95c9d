"""Runs the engine with NVIDIA's real compiler over a stand-in CUDA driver, which logs what it is asked to do.

The compiler comes from the packages in tests/python/gpu/requirements.txt.
"""

import os
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

TOOLKIT = Path(sysconfig.get_path("purelib")) / "nvidia/cu13"
DRIVER = Path(__file__).parent.parent / "tests/python/gpu/driver.c"
# CubeCL reads this from the working directory, and then logs each kernel's compile-time arguments.
CUBECL_CONFIG = '[compilation.logger]\nlevel = "full"\nfile = "cubecl.log"\n'


@dataclass(frozen=True)
class Call:
    """A line of the driver's log. driver.c lists the kinds."""

    kind: str
    # The bytes that a transfer copies, or the dynamic shared memory of a launch.
    size: int
    # The entry point of a launch.
    kernel: str


class StandIn:
    """A stand-in GPU for one run of the engine. Its driver, logs, PTX and caches are in `folder`."""

    def __init__(self, folder: Path, arch: int = 90) -> None:
        if not TOOLKIT.exists():
            raise SystemExit(f"NVIDIA's compiler is missing: pip install -r {DRIVER.with_name('requirements.txt')}")
        self.folder = folder.resolve()
        self.arch = arch
        self.log = self.folder / "driver.log"
        self.compilation_log = self.folder / "cubecl.log"
        self.ptx_folder = self.folder / "ptx"
        self.ptx_folder.mkdir(parents=True)
        self.log.touch()
        (folder / "cubecl.toml").write_text(CUBECL_CONFIG)
        library = folder / "libcuda.so"
        subprocess.run(["cc", "-shared", "-fPIC", f"-I{TOOLKIT}/include", DRIVER, "-o", library], check=True)

    def launcher(self, **overrides: str) -> list[str]:
        """What to put before a command to run it on this GPU. `overrides` are environment variables."""
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        variables = {
            "LD_LIBRARY_PATH": f"{self.folder}:{TOOLKIT}/lib",
            "CUDA_PATH": TOOLKIT,
            "STAND_IN_ARCH": self.arch,
            "STAND_IN_LOG": self.log,
            "STAND_IN_PTX": self.ptx_folder,
            # Kernels that compute nothing would fail their checks.
            "HANZO_ENGINE_GPU_KERNELS": "unchecked",
            # Nothing that is cached about this GPU may reach another run, but downloaded models are shared.
            "XDG_CACHE_HOME": self.folder / "cache",
            "HF_HOME": os.environ.get("HF_HOME") or user_cache / "huggingface",
        }
        return ["env", "-C", str(self.folder), *(f"{name}={value}" for name, value in (variables | overrides).items())]

    def run(self, *command: object, **overrides: str) -> subprocess.CompletedProcess[str]:
        words = [*self.launcher(**overrides), *map(str, command)]
        return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1200)

    def calls(self, start: int = 0) -> list[Call]:
        """The calls so far, from the offset `start` in the log."""
        lines = (line.split(" ") for line in self.log.read_text()[start:].splitlines())
        return [Call(kind, int(size), kernel) for kind, size, kernel in lines]
