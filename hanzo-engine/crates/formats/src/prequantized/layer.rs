//! What all quantized layers come to, and how one is repacked into blocks that the kernels have.

use std::sync::Arc;

use half::f16;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, Isa, QuantBlock};

use crate::{InputTransform, StoredTensor, par_fill_rows};

/// A weight is `scale × level + offset`, where its code gives the level.
pub(super) struct Layer {
    pub shape: Vec<usize>,
    pub levels: Levels,
    /// Runs of this many columns share a scale and an offset.
    pub group: usize,
    /// The order of the columns in which they do.
    pub order: Option<Vec<usize>>,
    pub open: Box<dyn Fn() -> Result<Reader> + Send + Sync>,
}

pub(super) enum Levels {
    /// Codes of this many bits are their own levels.
    Plain(usize),
    /// The same, where the middle code is always zero.
    Centred(usize),
    /// Each code's level, and any type whose table has the same ones in proportion.
    Listed(Vec<f32>, Option<DType>),
}

type Codes = dyn Fn(usize, &mut [u8]) + Sync;

/// A layer whose tensors are mapped.
pub(super) struct Reader {
    codes: Box<Codes>,
    line: Box<dyn Fn(usize, usize) -> [f32; 2] + Sync>,
}

impl Reader {
    /// Both take a row and a column. `line` gives the scale and the offset.
    pub fn new(
        code: impl Fn(usize, usize) -> u8 + Sync + 'static,
        line: impl Fn(usize, usize) -> [f32; 2] + Sync + 'static,
    ) -> Self {
        let codes = move |row, codes: &mut [u8]| {
            codes.iter_mut().enumerate().for_each(|(column, own)| *own = code(row, column))
        };
        Self { codes: Box::new(codes), line: Box::new(line) }
    }
}

impl Layer {
    pub fn new(
        shape: Vec<usize>,
        levels: Levels,
        group: usize,
        open: impl Fn() -> Result<Reader> + Send + Sync + 'static,
    ) -> Self {
        Self { shape, levels, group, order: None, open: Box::new(open) }
    }

    pub fn into_tensor(mut self, name: &str, main: &StoredTensor, as_floats: bool) -> Result<StoredTensor> {
        let columns = self.shape.last().copied().unwrap_or(1);
        // Experts share their input, and a latent's expansion is transposed, so neither can have an order of its own.
        if self.order.is_some() && (as_floats || name.contains(".experts.") || name.contains(".kv_b_proj.")) {
            (self.order, self.group) = (None, 1);
        }
        let exact = self.exact_type(columns).filter(|_| !as_floats);
        let fallback = if as_floats {
            DType::F32
        } else if columns.is_multiple_of(32) {
            DType::Q8_0
        } else {
            DType::F16
        };
        let (dtype, fold) = (
            exact.unwrap_or(fallback),
            self.order.clone().map(|order| Arc::new(InputTransform::column_permutation(order))),
        );
        let mut tensor = main.derived(dtype, self.shape.clone(), move |bytes| {
            let (reader, isa) = ((self.open)()?, Isa::best());
            par_fill_rows(bytes, dtype.bytes_for(columns), |row, bytes| {
                let mut codes = vec![0; columns];
                (reader.codes)(row, &mut codes);
                if let Some(order) = &self.order {
                    codes = order.iter().map(|&column| codes[column]).collect();
                }
                let line = |at: usize| (reader.line)(row, self.order.as_ref().map_or(at, |order| order[at]));
                match exact {
                    Some(_) => self.repack(dtype, &codes, line, bytes),
                    None => dtype.encode(isa, &self.expand(&codes, line), bytes),
                }
            })
        });
        (tensor.name, tensor.input_transform) = (name.into(), fold);
        Ok(tensor)
    }

    /// The type that keeps its codes as they are.
    fn exact_type(&self, columns: usize) -> Option<DType> {
        let candidates: &[DType] = match &self.levels {
            Levels::Centred(4) => &[DType::Q4_0],
            Levels::Centred(8) => &[DType::Q8_0],
            Levels::Plain(bits) | Levels::Centred(bits) => match bits {
                1 | 2 => &[DType::AFQ2, DType::Q4_1],
                3 => &[DType::AFQ3, DType::Q4_1],
                4 => &[DType::AFQ4, DType::Q4_1],
                5 => &[DType::Q5_1],
                6 => &[DType::AFQ6],
                8 => &[DType::AFQ8],
                _ => &[],
            },
            Levels::Listed(_, dtype) => dtype.as_slice(),
        };
        candidates
            .iter()
            .copied()
            .find(|dtype| [self.group, columns].iter().all(|len| len.is_multiple_of(dtype.block_len())))
    }

    fn repack(&self, dtype: DType, codes: &[u8], line: impl Fn(usize) -> [f32; 2], bytes: &mut [u8]) {
        let (mut block, len) = (QuantBlock::default(), dtype.block_len());
        let (factor, flip): (f32, u8) = match &self.levels {
            Levels::Listed(levels, _) if dtype != DType::Q8_0 => (levels[15] / dtype.codebook().value(15), 0),
            Levels::Centred(8) | Levels::Plain(8) => (1.0, 0x80),
            _ => (1.0, 0),
        };
        for (index, (codes, bytes)) in
            codes.chunks_exact(len).zip(bytes.chunks_exact_mut(dtype.block_bytes())).enumerate()
        {
            let [scale, offset] = line(index * len);
            // Codes of eight bits become signed, so their offset is that of the middle level.
            let offset = offset + f32::from(flip) * scale;
            (block.scale, block.min_scale) = (f16::from_f32(scale * factor), f16::from_f32(offset));
            block.codes.iter_mut().zip(codes).for_each(|(own, code)| *own = code ^ flip);
            dtype.write_block(&block, bytes);
        }
    }

    fn expand(&self, codes: &[u8], line: impl Fn(usize) -> [f32; 2]) -> Vec<f32> {
        let mut values = Vec::with_capacity(codes.len());
        for codes in codes.chunks(self.group) {
            let [scale, offset] = line(values.len());
            values.extend(codes.iter().map(|&code| match &self.levels {
                Levels::Listed(levels, _) => scale * levels[usize::from(code)] + offset,
                _ => scale * f32::from(code) + offset,
            }));
        }
        values
    }
}

/// Field number `index` of a run of fields of up to eight bits, whose bytes `byte` gives in little-endian order.
#[inline(always)]
pub(super) fn field(bits: usize, index: usize, byte: impl Fn(usize) -> u8) -> u8 {
    let (at, shift) = (index * bits / 8, index * bits % 8);
    let above = if shift + bits > 8 { byte(at + 1) << (8 - shift) } else { 0 };
    (byte(at) >> shift | above) & (u8::MAX >> (8 - bits))
}

/// The longest runs that are the same in every row, when groups are cut from all the rows laid end to end.
pub(super) fn common_run(group: usize, columns: usize) -> usize {
    if columns == 0 { group } else { common_run(columns, group % columns) }
}
