//! What the models that see or hear do with their configs' keys, besides those of their decoders.

use serde_json::Value;

use crate::config::architecture_name;
use crate::settings::KeySet;

/// Empty for a model that only reads text.
pub fn key_sets(config: &Value) -> &'static [&'static KeySet] {
    match architecture_name(config).unwrap_or_default() {
        "idefics2" => &[&VIT, &IDEFICS2_PERCEIVER],
        "idefics3" | "smolvlm" => &[&VIT, &IDEFICS3, &IDEFICS3_VIT],
        "qwen2_vl" | "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" => &[&QWEN_VIT],
        "qwen3_omni_moe" => &[&QWEN_VIT, &OMNI, &WHISPER_ENCODER, &OMNI_AUDIO],
        "gemma3" => &[&VIT, &GEMMA3],
        "gemma3n" => &[&GEMMA3N, &GEMMA3N_VISION, &GEMMA3N_AUDIO],
        "llama4" => &[&VIT, &LLAMA4_VIT],
        "mllama" => &[&VIT, &MLLAMA_VIT],
        "mistral3" => &[&VIT, &MISTRAL3, &PIXTRAL],
        "llava" | "llava_next" => &[&VIT, &LLAVA],
        "phi3_v" => &[&VIT, &PHI3_V],
        "phi4_multimodal" | "phi4mm" => &[&VIT, &PHI4, &PHI4_VIT, &PHI4_AUDIO],
        "minicpmo" => &[&VIT, &MINICPM],
        "voxtral" => &[&VOXTRAL, &WHISPER_ENCODER],
        _ => &[],
    }
}

const VISION: KeySet = KeySet { section: "vision_config", ..KeySet::NONE };
const AUDIO: KeySet = KeySet { section: "audio_config", ..KeySet::NONE };

/// CLIP, SigLIP and their relatives. Their pooling heads are not run.
const VIT: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads image_size patch_size layer_norm_eps
        hidden_act",
    harmless: "projection_dim vision_use_head",
    fixed: "num_channels=3",
    ..VISION
};

const IDEFICS2_PERCEIVER: KeySet = KeySet {
    section: "perceiver_config",
    read: "hidden_act hidden_size rms_norm_eps resampler_n_latents resampler_depth resampler_n_heads resampler_head_dim
        num_key_value_heads",
    ..KeySet::NONE
};

/// SmolVLM's configs keep settings of the code that trained it, which transformers ignores.
const IDEFICS3: KeySet = KeySet {
    read: "scale_factor",
    harmless: "perceiver_config pixel_shuffle_factor use_resampler",
    ..KeySet::NONE
};
const IDEFICS3_VIT: KeySet = KeySet { harmless: "max_image_size size use_base_siglip", ..VISION };

const QWEN_VIT: KeySet = KeySet {
    read: "depth embed_dim hidden_size intermediate_size mlp_ratio num_heads hidden_act patch_size temporal_patch_size
        spatial_merge_size window_size fullatt_block_indexes num_position_embeddings deepstack_visual_indexes",
    // `tokens_per_second` is for video.
    harmless: "out_hidden_size spatial_patch_size image_size tokens_per_second",
    fixed: "in_channels=3 in_chans=3 apply_vit_abs_pos_embed=true rope_parameters.rope_theta=10000",
    ..VISION
};

/// These are for video, and for the parts that speak.
const OMNI: KeySet = KeySet {
    harmless: "position_id_per_seconds seconds_per_chunk talker_config code2wav_config enable_audio_output",
    ..KeySet::NONE
};
const OMNI_AUDIO: KeySet = KeySet {
    read: "n_window n_window_infer",
    harmless: "conv_chunksize downsample_hidden_size output_dim",
    ..AUDIO
};

const WHISPER_ENCODER: KeySet = KeySet {
    read: "d_model encoder_ffn_dim encoder_layers encoder_attention_heads num_mel_bins max_source_positions
        activation_function hidden_size intermediate_size num_hidden_layers num_attention_heads",
    // transformers computes the scale of the embeddings, and never applies it.
    harmless: "head_dim num_key_value_heads scale_embedding encoder_layerdrop",
    ..AUDIO
};
const VOXTRAL: KeySet = KeySet { read: "projector_hidden_act", ..KeySet::NONE };

const GEMMA3: KeySet = KeySet { read: "mm_tokens_per_image", ..KeySet::NONE };

const GEMMA3N: KeySet =
    KeySet { read: "vision_soft_tokens_per_image audio_soft_tokens_per_image", ..KeySet::NONE };
const GEMMA3N_VISION: KeySet = KeySet {
    read: "vocab_offset rms_norm_eps",
    harmless: "do_pooling hidden_size model_args label_names num_classes",
    fixed: r#"architecture="mobilenetv5_300m_enc""#,
    ..VISION
};
const GEMMA3N_AUDIO: KeySet = KeySet {
    read: "vocab_offset rms_norm_eps input_feat_size conf_num_attention_heads conf_attention_context_left
        conf_attention_context_right conf_attention_logit_cap conf_reduction_factor conf_residual_weight
        sscp_conv_group_norm_eps sscp_conv_stride_size",
    harmless: "hidden_size conf_attention_chunk_size conf_num_hidden_layers conf_conv_kernel_size sscp_conv_channel_size
        sscp_conv_kernel_size conf_positional_bias_size sscp_conv_eps",
    ..AUDIO
};

/// transformers ignores `norm_eps` and `vision_feature_layer` too.
const LLAMA4_VIT: KeySet = KeySet {
    read: "pixel_shuffle_ratio rope_theta rope_parameters",
    harmless: "norm_eps vision_feature_layer vision_output_dim projector_input_dim projector_output_dim
        multi_modal_projector_bias",
    fixed: r#"vision_feature_select_strategy="default""#,
    ..VISION
};

const MLLAMA_VIT: KeySet = KeySet {
    read: "attention_heads norm_eps max_num_tiles intermediate_layers_indices",
    harmless: "num_global_layers vision_output_dim supported_aspect_ratios",
    ..VISION
};

const MISTRAL3: KeySet = KeySet {
    read: "projector_hidden_act spatial_merge_size vision_feature_layer",
    harmless: "multimodal_projector_bias",
    ..KeySet::NONE
};
const PIXTRAL: KeySet = KeySet { read: "rope_theta rope_parameters", harmless: "head_dim", ..VISION };

const LLAVA: KeySet = KeySet {
    read: "image_grid_pinpoints projector_hidden_act vision_feature_layer vision_feature_select_strategy",
    harmless: "image_seq_length multimodal_projector_bias",
    fixed: "use_image_newline_parameter=true",
    ..KeySet::NONE
};

const PHI3_V: KeySet = KeySet {
    read: "img_processor",
    fixed: r#"embd_layer.hd_transform_order="sub_glb" embd_layer.use_hd_transform=true"#,
    ..KeySet::NONE
};

const PHI4: KeySet = KeySet {
    read: "audio_processor speech_lora vision_lora",
    harmless: "img_processor",
    fixed: r#"embd_layer.image_embd_layer.hd_transform_order="sub_glb" embd_layer.image_embd_layer.use_hd_transform=true
        embd_layer.image_embd_layer.image_token_compression_cls="avg_pool_2d" full_attn_mod=1 interpolate_factor=1"#,
    ..KeySet::NONE
};
const PHI4_VIT: KeySet = KeySet { read: "feature_layer", harmless: "crop_size", ..VISION };
/// `left_chunk` matters only with a `chunk_size`, which is refused, and transformers ignores `feature_layer`.
const PHI4_AUDIO: KeySet = KeySet {
    read: "input_size time_reduction chunk_size depthwise_multiplier downsample_rate bias_symmetric activation
        conv_activation conv_glu_type nemo_activation",
    harmless: "hidden_size intermediate_size num_blocks num_attention_heads left_chunk ext_pw_out_channel kernel_size
        depthwise_separable_out_channel bias_max_distance nemo_conv_channels nemo_final_size feature_layer",
    ..AUDIO
};

/// It neither hears nor speaks here, and its processor's file has the sizes of its slices.
const MINICPM: KeySet = KeySet {
    read: "drop_vision_last_layer query_num",
    harmless:
        "audio_config audio_chunk_length audio_pool_step chunk_input stream_input listen_speak_type tts_config
        batch_vision_input vision_batch_size image_size patch_size slice_config use_image_id",
    fixed: "slice_mode=true",
    ..KeySet::NONE
};
