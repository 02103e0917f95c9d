"""The config that transformers saves for each family, with every key that its class has. All of them must load."""

import json
from typing import Any

from transformers import AutoConfig

from common import save

FAMILIES = """llama mistral ministral3 mixtral qwen2 qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3
    gemma3n phi phi3 phimoe starcoder2 deepseek_v2 deepseek_v3 deepseek_v32 glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa
    smollm3 granite granitemoe granitemoeshared granitemoehybrid gpt_oss bert roberta xlm-roberta idefics2 idefics3
    smolvlm qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_omni_moe llama4 mllama mistral3 llava llava_next
    phi4_multimodal voxtral muse_glimmer minimax_m2 mimo_v2_flash glm4v glm4v_moe gemma4 gemma4_unified mistral4
    kimi_k25 lfm2 lfm2_moe lfm3 lfm2_vl nemotron_h qwen4_exp qwen4 qwen4_moe distilbert mpnet nomic_bert gte modernbert
    embedding_gemma2 qwen3_asr deepseek_v4"""
# The parts that speak are not run.
UNUSED = ("talker_config", "code2wav_config")


def abridged(value: Any) -> Any:
    """A list with an entry for each layer keeps one of each kind."""
    if isinstance(value, dict):
        return {key: {} if key in UNUSED else abridged(each) for key, each in value.items()}
    if isinstance(value, list) and len(value) > 8:
        return [each for at, each in enumerate(value) if each not in value[:at]][:8]
    return value


if __name__ == "__main__":
    save(
        "configs",
        {name: abridged(json.loads(AutoConfig.for_model(name).to_json_string())) for name in FAMILIES.split()},
    )
