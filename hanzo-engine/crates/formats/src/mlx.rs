//! Undoes what mlx-lm and mlx-vlm change in a checkpoint as they convert it.
//!
//! Their configs do not say that they were converted, so this goes by the shapes of convolutions, which MLX stores
//! with their input channels last.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;

use crate::{StoredTensor, Tensors};

/// The norms that transformers stores as their difference from one, in models with Gated DeltaNet. MLX adds the one.
const ZERO_CENTRED_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];

/// Tensors that MLX has not converted are returned as they are.
pub(super) fn as_in_transformers(tensors: Tensors) -> Result<Tensors> {
    let has_shifted_norms = tensors.iter().any(|(name, tensor)| {
        name.ends_with(".linear_attn.conv1d.weight") && matches!(tensor.shape[..], [_, (2..), 1])
    });
    let has_channels_last =
        tensors.iter().any(|(name, tensor)| is_kernel(name, tensor) && ends_with_channels(tensor));

    let mut restored = Tensors::new();
    for (name, mut tensor) in tensors {
        if has_shifted_norms && ZERO_CENTRED_NORMS.iter().any(|ending| name.ends_with(ending)) {
            tensor = less_one(tensor);
        } else if has_channels_last && is_kernel(&name, &tensor) {
            tensor = with_channels_first(&tensor)?;
        }
        restored.insert(name.replace(".switch_mlp.", ".experts."), tensor);
    }
    Ok(restored)
}

/// Whether it is the weight of a convolution in two or three dimensions.
fn is_kernel(name: &str, tensor: &StoredTensor) -> bool {
    name.ends_with(".weight") && matches!(tensor.shape.len(), 4 | 5)
}

/// Whether a square window is followed by the three colours, or by the one channel of a depthwise convolution.
fn ends_with_channels(kernel: &StoredTensor) -> bool {
    matches!(kernel.shape[..], [.., height @ (2..), width, channels @ (1 | 3)] if height == width && width != channels)
}

fn with_channels_first(kernel: &StoredTensor) -> Result<StoredTensor> {
    let mut shape = kernel.shape.clone();
    let mut strides = crate::tensor::contiguous_strides(&shape);
    shape[1..].rotate_right(1);
    strides[1..].rotate_right(1);
    kernel.strided(shape, 0, strides)
}

fn less_one(norm: StoredTensor) -> StoredTensor {
    norm.clone().derived(DType::F32, norm.shape.clone(), move |bytes| {
        for (bytes, value) in bytes.as_chunks_mut().0.iter_mut().zip(norm.to_f32()?) {
            *bytes = (value - 1.0).to_le_bytes();
        }
        Ok(())
    })
}
