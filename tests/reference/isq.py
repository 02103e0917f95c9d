"""What the hqq package and PyTorch's FP8 make of some weights, for the types that llama.cpp lacks."""

from typing import Any

import torch
from hqq.core.quantize import Quantizer

from common import random_below, save


def half_quadratic(weights: Any, bits: int) -> Any:
    """Each group alone, since the package stops by the error of all that it is given."""
    options = {"nbits": bits, "group_size": 64, "axis": 1, "round_zero": bits == 4, "bitpack": False, "device": "cpu"}
    groups = [Quantizer.quantize(group[None], optimize=True, **options) for group in weights.view(-1, 64)]
    return torch.cat([((codes - meta["zero"]) * meta["scale"]).flatten() for codes, meta in groups])


def fp8(weights: Any) -> Any:
    blocks = weights.view(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) * 256 / 448).half().float() / 256
    return ((blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).flatten()


if __name__ == "__main__":
    # Cubes have outliers. The last group is large enough for HQQ to set those aside.
    weights = (torch.tensor(random_below("isq", 256, 2001) - 1000).float() / 1000) ** 3
    weights *= torch.tensor([0.05, 0.2, 1, 8]).repeat_interleave(64)
    values = {"weights": weights, "HQQ4": half_quadratic(weights, 4), "HQQ8": half_quadratic(weights, 8)}
    values["F8E4M3"] = fp8(weights)
    save("isq", {name: [float(f"{value:.8g}") for value in own] for name, own in values.items()})
