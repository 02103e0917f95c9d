"""Embedders, each at its whole depth."""

from typing import Any

from shapes import RandomModel, Shapes

WIDTH = 768
# The smallest that the benchmark's tokenizer fits in.
VOCABULARY = 49_152
BERT: dict[str, Any] = {
    "embedding_length": WIDTH,
    "attention.head_count": 12,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.causal": False,
    "pooling_type": 1,
    "tokenizer.ggml.token_type_count": 2,
}


def weights(shapes: Shapes) -> Shapes:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def with_biases(shapes: Shapes) -> Shapes:
    return weights(shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def stacked(layer: Shapes, layers: int) -> Shapes:
    return {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}


POST_NORMS = with_biases(dict.fromkeys(["attn_output_norm", "layer_output_norm"], (WIDTH,)))
EMBEDDINGS = weights({"token_embd": (VOCABULARY, WIDTH)}) | with_biases({"token_embd_norm": (WIDTH,)})


def distilbert() -> RandomModel:
    matrices: Shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    matrices |= {"ffn_up": (3072, WIDTH), "ffn_down": (WIDTH, 3072)}
    shapes = EMBEDDINGS | weights({"position_embd": (512, WIDTH)}) | stacked(with_biases(matrices) | POST_NORMS, 6)
    settings = BERT | {"block_count": 6, "feed_forward_length": 3072, "context_length": 512}
    return RandomModel("DistilBERT", "bert", settings, shapes, embeds=True)


def nomic() -> RandomModel:
    matrices: Shapes = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
    matrices |= {"ffn_gate": (3072, WIDTH), "ffn_up": (3072, WIDTH), "ffn_down": (WIDTH, 3072)}
    shapes = EMBEDDINGS | weights({"token_types": (2, WIDTH)}) | stacked(weights(matrices) | POST_NORMS, 12)
    settings = BERT | {"block_count": 12, "feed_forward_length": 3072, "context_length": 2048, "rope.freq_base": 1e3}
    return RandomModel("nomic-embed-text v1.5", "nomic-bert", settings, shapes, embeds=True)


def modernbert() -> RandomModel:
    layer: Shapes = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
    layer |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "ffn_up": (2 * 1152, WIDTH), "ffn_down": (WIDTH, 1152)}
    shapes = weights({"token_embd": (50_368, WIDTH), "token_embd_norm": (WIDTH,), "output_norm": (WIDTH,)})
    shapes |= stacked(weights(layer), 22)
    del shapes["blk.0.attn_norm.weight"]
    settings = BERT | {
        "block_count": 22,
        "feed_forward_length": 1152,
        "context_length": 8192,
        "attention.sliding_window": 128,
        "attention.sliding_window_pattern": 3,
        "rope.freq_base": 1.6e5,
        "rope.freq_base_swa": 1e4,
    }
    return RandomModel("ModernBERT base", "modern-bert", settings, shapes, embeds=True)


def embedding_gemma2() -> RandomModel:
    width, layers = 512, 24
    slides = [index % 6 < 5 for index in range(layers)]
    shapes: Shapes = {"token_embd": (VOCABULARY, width), "output_norm": (width,), "output": (768, width)}
    shapes |= {"per_layer_model_proj": (layers * width, width), "per_layer_proj_norm": (width,)}
    for index in range(layers):
        head = 256 if slides[index] else 512
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"]
        layer: Shapes = dict.fromkeys(norms, (width,))
        layer |= dict.fromkeys(["attn_k", "attn_v", "inp_gate", "proj"], (width, width))
        layer |= {"attn_q": (4 * head, width), "attn_output": (width, 4 * head)}
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,), "layer_output_scale": (1,)}
        layer |= {"ffn_gate": (2048, width), "ffn_up": (2048, width), "ffn_down": (width, 2048)}
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    full = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    settings: dict[str, Any] = dict.fromkeys(full, 512) | {f"{key}_swa": 256 for key in full}
    settings |= {
        "block_count": layers,
        "embedding_length": width,
        "embedding_length_per_layer_input": width,
        "embedding_length_out": 768,
        "feed_forward_length": 2048,
        "attention.head_count": 4,
        "attention.head_count_kv": [2 if is_sliding else 1 for is_sliding in slides],
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "attention.causal": False,
        "rope.freq_base_swa": 1e4,
        "pooling_type": 1,
    }
    return RandomModel("EmbeddingGemma 2, vocabulary cut", "gemma-embedding2", settings, weights(shapes), embeds=True)


MODELS = {
    "distilbert": distilbert(),
    "nomic_bert": nomic(),
    "modernbert": modernbert(),
    "embedding_gemma2": embedding_gemma2(),
}
