//! The tensors of tiny checkpoints, whose values come from their names as they do in the reference scripts.

use std::path::Path;

use hanzo_engine_kernels::{DType, Isa};
use serde::Deserialize;
use serde_json::json;

use super::Random;
use super::gguf_file::GgufTensor;

#[derive(Clone, Deserialize)]
pub struct Tensor {
    pub name: String,
    shape: Vec<usize>,
    gguf: Option<String>,
    /// The size of the heads whose halves GGUF interleaves.
    interleave: Option<usize>,
    /// What is taken off its values, except in GGUF.
    #[serde(default)]
    offset: f32,
    /// The parts that GGUF stores instead of it: a name, an axis, a start and a length.
    #[serde(default)]
    slices: Vec<(String, usize, usize, usize)>,
    #[serde(default)]
    pub in_projector: bool,
}

impl Tensor {
    fn values(&self) -> Vec<f32> {
        let (mut random, columns) = (Random::new(&self.name), self.shape[self.shape.len() - 1]);
        let is_scale = self.name.to_lowercase().contains("norm") && !self.name.ends_with("bias");
        let (centre, divisor) = if is_scale { (1.0, 128) } else { (0.0, 32 << (columns.ilog2() / 2)) };
        (0..self.shape.iter().product())
            .map(|_| centre + (random.below(128) as f32 - 64.0) / divisor as f32)
            .collect()
    }

    /// What a converter makes of it.
    pub fn in_gguf(&self, dtype: DType) -> Vec<GgufTensor> {
        let mut values = self.values();
        if let Some(head) = self.interleave {
            let rows: Vec<_> = values.chunks(values.len() / self.shape[0]).collect();
            let pairs = rows.chunks(head).flat_map(|rows| rows.iter().zip(&rows[head / 2..]));
            values = pairs.flat_map(|(first, second)| [*first, *second].concat()).collect();
        }
        let slices = self.slices.iter().map(|&(ref name, axis, start, len)| {
            let (mut shape, inner) = (self.shape.clone(), self.shape[axis + 1..].iter().product::<usize>());
            shape.splice(axis..=axis, (len > 1).then_some(len));
            let runs =
                values.chunks(self.shape[axis] * inner).map(|run| &run[start * inner..][..len * inner]);
            gguf_tensor(name, shape, dtype, &runs.collect::<Vec<_>>().concat())
        });
        slices
            .chain(self.gguf.iter().map(|name| gguf_tensor(name, self.shape.clone(), dtype, &values)))
            .collect()
    }
}

/// A matrix is in `dtype` if that fits, and all else is in F32.
pub fn gguf_tensor(name: &str, shape: Vec<usize>, dtype: DType, values: &[f32]) -> GgufTensor {
    let fits = shape.len() > 1 && shape[shape.len() - 1].is_multiple_of(dtype.block_len());
    let dtype = if fits { dtype } else { DType::F32 };
    GgufTensor { name: name.into(), shape, type_id: dtype as u32, bytes: encode(dtype, values) }
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes_for(values.len())];
    dtype.encode(Isa::best(), values, &mut bytes);
    bytes
}

/// `prefix` is left off each name.
pub fn write_safetensors(path: &Path, prefix: &str, tensors: &[Tensor], dtype: DType) {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for tensor in tensors {
        let start = data.len();
        data.extend(encode(
            dtype,
            &Vec::from_iter(tensor.values().iter().map(|value| value - tensor.offset)),
        ));
        header[&tensor.name[prefix.len()..]] =
            json!({"dtype": dtype.to_string(), "shape": tensor.shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
}
