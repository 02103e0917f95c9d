"""Qwen 3.5 2B, with its multi-token prediction (MTP) head."""

from real_shapes.hybrids import as_weights, with_layers
from shapes import NANO, RandomModel, Shapes, attention

WIDTH, INNER, VOCABULARY = 2048, 6144, 248_320


def qwen3_5() -> RandomModel:
    shared: Shapes = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,), "ffn_down": (WIDTH, INNER)}
    shared |= dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, WIDTH))
    delta_net: Shapes = {"attn_qkv": (6144, WIDTH), "attn_gate": (2048, WIDTH), "ssm_out": (WIDTH, 2048)}
    delta_net |= {"ssm_alpha": (16, WIDTH), "ssm_beta": (16, WIDTH), "ssm_conv1d": (6144, 4), "ssm_norm": (128,)}
    recurrent = as_weights(shared | delta_net) | dict.fromkeys(["ssm_a", "ssm_dt.bias"], (16,))
    attending = as_weights(shared | attention(4096, 512, 2048, 256))
    head: Shapes = dict.fromkeys(["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], (WIDTH,))
    head |= {"nextn.eh_proj": (WIDTH, 2 * WIDTH)}

    layers = [recurrent, recurrent, recurrent, attending] * 6 + [attending | as_weights(head)]
    outer = as_weights({"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)})
    settings = NANO | {"block_count": len(layers), "nextn_predict_layers": 1}
    return RandomModel("Qwen3.5 2B", "qwen35", settings, with_layers(outer, layers))


MODELS = {"qwen3_5": qwen3_5()}
