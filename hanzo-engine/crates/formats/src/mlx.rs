//! Undoes what mlx-lm and mlx-vlm change in a checkpoint as they convert it.
//!
//! Their configs do not say that they were converted, so this goes by the shapes of convolutions, which MLX stores
//! with their input channels last.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;

use crate::tensor::contiguous_strides;
use crate::{StoredTensor, Tensors};

/// In models with Gated DeltaNet, transformers stores these norms as their difference from one. MLX adds the one.
const ZERO_CENTRED_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];

/// Gives tensors the names, layouts and values that transformers has. A checkpoint that MLX did not write is unchanged.
pub(crate) fn undo_conversion(tensors: Tensors) -> Result<Tensors> {
    let has_shifted_norms = tensors.iter().any(|(name, tensor)| {
        name.ends_with(".linear_attn.conv1d.weight") && matches!(tensor.shape[..], [_, (2..), 1])
    });
    let has_channels_last =
        tensors.iter().any(|(name, tensor)| is_conv_kernel(name, tensor) && is_clearly_channels_last(tensor));

    let mut restored = Tensors::new();
    for (name, mut tensor) in tensors {
        if has_shifted_norms && ZERO_CENTRED_NORMS.iter().any(|suffix| name.ends_with(suffix)) {
            tensor = subtract_one(tensor);
        } else if has_channels_last && is_conv_kernel(&name, &tensor) {
            tensor = move_channels_first(&tensor)?;
        }
        restored.insert(name.replace(".switch_mlp.", ".experts."), tensor);
    }
    Ok(restored)
}

/// Whether the tensor is the weight of a 2D or 3D convolution.
fn is_conv_kernel(name: &str, tensor: &StoredTensor) -> bool {
    name.ends_with(".weight") && matches!(tensor.shape.len(), 4 | 5)
}

/// Whether a square window is followed by the three colours, or by the one channel of a depthwise convolution.
fn is_clearly_channels_last(kernel: &StoredTensor) -> bool {
    let [.., height, width, channels] = kernel.shape[..] else { return false };
    height >= 2 && height == width && matches!(channels, 1 | 3) && channels != width
}

/// From `[outputs, window.., inputs]` to `[outputs, inputs, window..]`.
fn move_channels_first(kernel: &StoredTensor) -> Result<StoredTensor> {
    let mut shape = kernel.shape.clone();
    let mut strides = contiguous_strides(&shape);
    shape[1..].rotate_right(1);
    strides[1..].rotate_right(1);
    kernel.strided(shape, 0, strides)
}

fn subtract_one(norm: StoredTensor) -> StoredTensor {
    norm.clone().derived(DType::F32, norm.shape.clone(), move |output| {
        let (words, _) = output.as_chunks_mut();
        for (word, value) in words.iter_mut().zip(norm.to_f32()?) {
            *word = (value - 1.0).to_le_bytes();
        }
        Ok(())
    })
}
