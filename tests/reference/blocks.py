"""What the gguf package makes of random bytes in each tensor type, as a checksum of the floats' bits."""

import gguf
import numpy as np

from common import random_below, save, split_mix

TYPES = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
WEIGHTS = 1 << 16


def describe(name: str) -> dict[str, object]:
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    stored = random_below(name, WEIGHTS // block * size, 256).astype(np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(stored, kind).astype(np.float32)
    # Random scales include NaNs, whose bits mean nothing.
    bits = np.where(np.isnan(values), 1, values.view(np.uint32)).astype(np.uint64)
    checksum = np.bitwise_xor.reduce(split_mix(np.arange(WEIGHTS, dtype=np.uint64) << np.uint64(32) | bits))
    return {"name": name, "id": kind.value, "bytes": len(stored), "checksum": int(checksum)}


if __name__ == "__main__":
    save("blocks", {"weights": WEIGHTS, "types": [describe(name) for name in TYPES]})
