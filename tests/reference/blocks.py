"""What the gguf package and llama.cpp make of random bytes in each tensor type, as a checksum of the floats' bits."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from common import EXPECTED, random_below, save, split_mix

TYPES = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["MXFP4", "NVFP4", "TQ1_0", "TQ2_0", "IQ4_NL", "IQ4_XS", "IQ1_M"]
# In the order of the kernels' file of lattices.
LATTICES = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"]
# The gguf package does not read these, so llama.cpp does: their ids, weights and bytes.
NEWER = {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18)}
WEIGHTS = 1 << 16


def dequantize(name: str, stored: NDArray[np.uint8]) -> NDArray[np.float32]:
    if name not in NEWER:
        with np.errstate(all="ignore"):
            return gguf.dequantize(stored, gguf.GGMLQuantizationType[name]).astype(np.float32)
    ggml = ctypes.CDLL(next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-base.*")))
    values = np.zeros(WEIGHTS, np.float32)
    ggml[f"dequantize_row_{name.lower()}"](stored.ctypes, values.ctypes, ctypes.c_int64(WEIGHTS))
    return values


def describe(name: str) -> dict[str, object]:
    kind, block, size = NEWER.get(name) or (own := gguf.GGMLQuantizationType[name], *gguf.GGML_QUANT_SIZES[own])
    stored = random_below(name, WEIGHTS // block * size, 256).astype(np.uint8)
    values = dequantize(name, stored)
    # Random scales include NaNs, whose bits mean nothing.
    bits = np.where(np.isnan(values), 1, values.view(np.uint32)).astype(np.uint64)
    checksum = np.bitwise_xor.reduce(split_mix(np.arange(WEIGHTS, dtype=np.uint64) << np.uint64(32) | bits))
    return {"name": name, "id": int(kind), "bytes": len(stored), "checksum": int(checksum)}


def lattice(name: str) -> bytes:
    """Each point as 16 bits, which hold the ranks of its sizes."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    return bytes((ranks << np.arange(0, 16, 16 // ranks.shape[1])).sum(axis=1).astype("<u2").tobytes())


if __name__ == "__main__":
    save("blocks", {"weights": WEIGHTS, "types": [describe(name) for name in [*TYPES, *LATTICES, *NEWER]]})
    (EXPECTED / "../../hanzo-engine/crates/cpu/src/quant/lattices.bin").write_bytes(b"".join(map(lattice, LATTICES)))
