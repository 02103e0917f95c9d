"""What NVIDIA's assembler makes of the kernels that a run on the stand-in driver launched."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gpu_stand_in import TOOLKIT, StandIn

# In CubeCL's log, a kernel's type and its arguments come before its source.
KERNEL_RECORD = (
    r"type: hanzo_engine.*?info: (?P<arguments>.*?)\nsource:.*?__launch_bounds__\((?P<threads>\d+)\)\s+(?P<entry>\w+)"
)
# Compile-time arguments that follow from the others, or that say nothing of a kernel's shape.
IMPLIED_ARGUMENTS = {"wide_bits", "zero", "scale_words", "group_words", "scale_lanes"}
IMPLIED_ARGUMENTS |= {"mantissa", "bias", "largest", "words", "per_word"}


@dataclass(frozen=True)
class Kernel:
    # The name of the entry point, which is the function's and a hash of its compile-time arguments.
    entry: str
    arch: int
    # Its compile-time arguments, such as "dtype=Q4K tiles=2".
    shape: str
    registers: int
    # The bytes that a thread stores because it has too few registers.
    spill_bytes: int
    # A thread's local memory: its spills, and any array that is indexed at run time.
    stack_bytes: int
    shared_bytes: int
    cubin: Path

    @property
    def name(self) -> str:
        return self.entry.rpartition("_")[0]

    def tensor_core_instructions(self) -> set[str]:
        """Those in the machine code, such as HMMA.16816.F32."""
        # The disassembler is slow, and the assembler adds no such instruction of its own.
        if "mma" not in self.cubin.with_suffix(".ptx").read_text():
            return set()
        code = subprocess.check_output([TOOLKIT / "bin/nvdisasm", "--print-code", self.cubin], text=True)
        return set(re.findall(r"\b[HIQ]G?MMA\.[\w.]+", code))


def compile_time_shapes(gpu: StandIn) -> dict[str, str]:
    """The shape of each of the engine's own kernels in CubeCL's log, by its entry point."""
    log = gpu.compilation_log.read_text() if gpu.compilation_log.exists() else ""
    shapes = {}
    for record in log.split("[START_KERNEL_COMPILATION]"):
        parts = re.search(KERNEL_RECORD, record, re.S)
        if parts:
            arguments = re.findall(r"(\w+): (?:Some\(\s*)?([\w.]+),", parts["arguments"])
            shown = [
                f"{name}={value}"
                for name, value in arguments
                if name not in IMPLIED_ARGUMENTS and value not in ("None", "false")
            ]
            shapes[parts["entry"]] = " ".join([*shown, f"threads={parts['threads']}"])
    return shapes


def assemble(gpu: StandIn, entry: str, shape: str, dynamic_shared_bytes: int) -> Kernel:
    ptx = gpu.ptx_folder / f"{entry}.ptx"
    cubin = ptx.with_suffix(".cubin")
    [target] = re.findall(r"^\.target (\w+)", ptx.read_text(), re.M)
    command: list[Path | str] = [TOOLKIT / "bin/ptxas", "--verbose", f"--gpu-name={target}", ptx, "-o", cubin]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    def figure(unit: str) -> int:
        """The largest among the kernel and the functions that it calls. It is an error if there is none."""
        return max(map(int, re.findall(rf"(\d+) {unit}", report)))

    static_shared_bytes = figure("bytes smem") if "bytes smem" in report else 0
    return Kernel(
        entry=entry,
        arch=gpu.arch,
        shape=shape,
        registers=figure("registers"),
        spill_bytes=figure("bytes spill stores"),
        stack_bytes=figure("bytes stack frame"),
        shared_bytes=static_shared_bytes + dynamic_shared_bytes,
        cubin=cubin,
    )


def launched_kernels(runs: list[StandIn]) -> list[Kernel]:
    """Assembles each kernel that these runs launched, once for each architecture."""
    kernels: dict[tuple[int, str], Kernel] = {}
    for gpu in runs:
        shapes = compile_time_shapes(gpu)
        for call in gpu.calls():
            if call.kernel and (gpu.arch, call.kernel) not in kernels:
                kernels[gpu.arch, call.kernel] = assemble(gpu, call.kernel, shapes.get(call.kernel, ""), call.size)
    return sorted(kernels.values(), key=lambda kernel: (kernel.arch, kernel.name, kernel.shape))
