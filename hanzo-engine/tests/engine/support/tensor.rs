//! The tensors of tiny checkpoints, whose values come from their names as they do in the reference scripts.

use std::path::Path;

use hanzo_engine_cpu::{DType, Isa};
use serde::Deserialize;
use serde_json::json;

use super::Random;
use super::gguf_file::GgufTensor;

#[derive(Clone, Deserialize)]
pub struct Tensor {
    pub name: String,
    shape: Vec<usize>,
    gguf: Option<String>,
    /// What is taken off its values, except that a converter adds back a positive one.
    #[serde(default)]
    offset: f32,
    /// A power of two that its values are divided by, such as for all that a convolution sums.
    shrink: Option<f32>,
    /// For a tensor of bytes: the least, and how many values there are.
    bytes: Option<[usize; 2]>,
    /// The bits that are kept of each of those bytes.
    mask: Option<u8>,
    /// What safetensors calls the type of those bytes, unless it is U8.
    #[serde(rename = "type")]
    byte_type: Option<String>,
    /// For a tensor of 64-bit integers: its values.
    pub integers: Option<Vec<i64>>,
    #[serde(default)]
    pieces: Vec<Piece>,
    #[serde(default)]
    pub in_projector: bool,
}

/// A strided view that is appended to a GGUF tensor: that tensor's name and shape, then a start, sizes and strides.
#[derive(Clone, Deserialize)]
struct Piece(String, Vec<usize>, usize, Vec<usize>, Vec<usize>);

impl Tensor {
    pub fn keep_whole_as(&mut self, name: String) {
        (self.gguf, self.pieces) = (Some(name), Vec::new());
    }

    /// Gives a table of each token's experts a column for each of `count`.
    pub fn choose_experts(&mut self, count: usize) {
        if self.name.ends_with("tid2eid") {
            self.shape[1] = count;
        }
    }

    fn random_bytes(&self, [least, count]: [usize; 2]) -> Vec<u8> {
        let mut random = Random::new(&self.name);
        let mask = self.mask.unwrap_or(u8::MAX);
        (0..self.shape.iter().product()).map(|_| (least + random.below(count)) as u8 & mask).collect()
    }

    /// A converter writes a table of indices as I32.
    fn as_gguf_table(&self) -> Option<GgufTensor> {
        const I32: u32 = 26;
        let indices = self.random_bytes(self.bytes?);
        let bytes = indices.into_iter().flat_map(|index| i32::from(index).to_le_bytes()).collect();
        Some(GgufTensor { name: self.gguf.clone()?, shape: self.shape.clone(), type_id: I32, bytes })
    }

    fn values(&self) -> Vec<f32> {
        let (mut random, columns) = (Random::new(&self.name), self.shape[self.shape.len() - 1]);
        let is_scale = self.name.to_lowercase().contains("norm") && !self.name.ends_with("bias");
        let (centre, divisor) = if is_scale { (1.0, 128) } else { (0.0, 32 << (columns.ilog2() / 2)) };
        (0..self.shape.iter().product())
            .map(|_| centre + (random.below(128) as f32 - 64.0) / divisor as f32)
            .map(|value| value / self.shrink.unwrap_or(1.0))
            .collect()
    }

    fn in_safetensors(&self, dtype: DType) -> (String, Vec<u8>) {
        if let Some(integers) = &self.integers {
            return ("I64".into(), integers.iter().flat_map(|integer| integer.to_le_bytes()).collect());
        }
        match self.bytes {
            Some(range) => (self.byte_type.as_deref().unwrap_or("U8").into(), self.random_bytes(range)),
            None => (
                dtype.to_string(),
                encode(dtype, &Vec::from_iter(self.values().iter().map(|value| value - self.offset))),
            ),
        }
    }
}

/// What a converter makes of them.
pub fn in_gguf<'a>(tensors: impl Iterator<Item = &'a Tensor>, dtype: DType) -> Vec<GgufTensor> {
    let mut made: Vec<(String, Vec<usize>, Vec<f32>)> = Vec::new();
    let mut tables = Vec::new();
    for tensor in tensors {
        if let Some(table) = tensor.as_gguf_table() {
            tables.push(table);
            continue;
        }
        let mut values = Vec::from_iter(tensor.values().iter().map(|value| value - tensor.offset.min(0.0)));
        values.iter_mut().filter(|_| tensor.name.ends_with("A_log")).for_each(|value| *value = -value.exp());
        if tensor.name.ends_with("per_dim_scale") {
            values = values.iter().map(|value| value.exp().ln_1p()).collect();
        }
        made.extend(tensor.gguf.iter().map(|name| (name.clone(), tensor.shape.clone(), values.clone())));
        for Piece(name, shape, start, sizes, strides) in &tensor.pieces {
            let along = |places: Vec<usize>, (&size, &stride)| {
                places.into_iter().flat_map(|at| (0..size).map(move |step| at + step * stride)).collect()
            };
            let view = sizes.iter().zip(strides).fold(vec![*start], along).into_iter().map(|at| values[at]);
            match made.iter_mut().find(|(own, ..)| own == name) {
                Some((.., earlier)) => earlier.extend(view),
                None => made.push((name.clone(), shape.clone(), view.collect())),
            }
        }
    }
    let finish = |(name, shape, values): (String, Vec<usize>, Vec<f32>)| {
        let values = summed_to_len(&values, shape.iter().product());
        gguf_tensor(&name, shape, dtype, &values)
    };
    made.into_iter().map(finish).chain(tables).collect()
}

/// Pieces that go past their tensor's end are added to it from its start, as where a converter sums a kernel's frames.
fn summed_to_len(values: &[f32], len: usize) -> Vec<f32> {
    (0..len).map(|index| values[index..].iter().step_by(len).sum()).collect()
}

/// A matrix is in `dtype` if that fits, and all else is in F32.
pub fn gguf_tensor(name: &str, shape: Vec<usize>, dtype: DType, values: &[f32]) -> GgufTensor {
    // Converters leave the rates of recurrent layers alone.
    let fits = shape.len() > 1
        && !name.ends_with("ssm_a")
        && shape[shape.len() - 1].is_multiple_of(dtype.block_len());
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
        let (start, (dtype, bytes)) = (data.len(), tensor.in_safetensors(dtype));
        data.extend(bytes);
        header[&tensor.name[prefix.len()..]] =
            json!({"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
}
