"""The stored model as `torch.save` writes it: one shard as a zip archive, and one as before PyTorch 1.6."""

import json

import torch

import tiny
from common import EXPECTED

FOLDER = EXPECTED / "stored/pytorch"
ARCHIVE, LEGACY = (f"pytorch_model-0000{shard}-of-00002.bin" for shard in (1, 2))


def main() -> None:
    recorded = json.loads((EXPECTED / "stored/model.json").read_text())["tensors"]
    tensors = {each["name"]: torch.tensor(tiny.stored(each)).bfloat16() for each in recorded}
    # As in published files: a tied head, views into one storage, a transposed view, a parameter and a buffer.
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    gate, up, query = (f"model.layers.0.{name}_proj.weight" for name in ("mlp.gate", "mlp.up", "self_attn.q"))
    tensors[gate], tensors[up] = torch.cat([tensors[gate], tensors[up]]).chunk(2)
    tensors[query] = tensors[query].T.contiguous().T
    tensors["model.norm.weight"] = torch.nn.Parameter(tensors["model.norm.weight"].float())
    tensors["model.position_ids"] = torch.arange(8).expand(2, -1)

    FOLDER.mkdir(exist_ok=True)
    places = {name: LEGACY if "layers" in name and "self_attn" not in name else ARCHIVE for name in tensors}
    for file in (ARCHIVE, LEGACY):
        state = torch.nn.Module().state_dict()
        state.update({name: tensor for name, tensor in tensors.items() if places[name] == file})
        torch.save(state, FOLDER / file, _use_new_zipfile_serialization=file == ARCHIVE)
    (FOLDER / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}) + "\n")


if __name__ == "__main__":
    main()
