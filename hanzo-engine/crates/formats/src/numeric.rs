//! Reads tensors of any numeric type, such as the codes, scales and settings of a quantized layer.

use half::f16;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{DType, widen_e4m3};
use memmap2::Mmap;

use crate::StoredTensor;

/// `f32` holds every integer up to this one.
const MAX_EXACT_INTEGER: f32 = 16_777_216.0;

impl StoredTensor {
    /// The type's name, as safetensors spells it.
    pub(crate) fn type_name(&self) -> String {
        match &self.dtype {
            Ok(dtype) => dtype.to_string(),
            Err(name) => name.clone(),
        }
    }

    /// The number of bytes that the tensor takes in its file.
    pub(crate) fn stored_len(&self) -> Result<usize> {
        let element_bytes = match self.type_name().as_str() {
            "U8" | "I8" | "BOOL" | "F8_E4M3" | "F8_E5M2" | "F8_E8M0" => 1,
            "U16" | "I16" | "F16" | "BF16" => 2,
            "U32" | "I32" | "F32" => 4,
            "U64" | "I64" | "F64" => 8,
            _ => return Err(self.unsupported_type()),
        };
        Ok(element_bytes * self.element_count())
    }

    /// The bytes as the file has them.
    pub(crate) fn stored_bytes(&self) -> Result<Mmap> {
        self.map_raw(self.stored_len()?)
    }

    /// For a type of one byte, the value of each byte.
    pub(crate) fn byte_value_table(&self) -> Option<[f32; 256]> {
        let value: fn(u8) -> f32 = match self.type_name().as_str() {
            "U8" | "BOOL" => f32::from,
            "I8" => |byte| f32::from(byte as i8),
            "F8_E4M3" => widen_e4m3,
            "F8_E5M2" => |byte| f16::from_bits(u16::from(byte) << 8).to_f32(),
            "F8_E8M0" => |byte| (f32::from(byte) - 127.0).exp2(),
            _ => return None,
        };
        Some(std::array::from_fn(|byte| value(byte as u8)))
    }

    /// The values, whatever their type. Integers are exact up to 2^24.
    pub(crate) fn read_numbers(&self) -> Result<Vec<f32>> {
        if self.dtype.is_ok() {
            return self.to_f32();
        }
        let bytes = self.stored_bytes()?;
        if let Some(table) = self.byte_value_table() {
            return Ok(bytes.iter().map(|&byte| table[usize::from(byte)]).collect());
        }
        match self.type_name().as_str() {
            "I32" | "U32" => Ok(convert(&bytes, |word| i32::from_le_bytes(word) as f32)),
            "I64" | "U64" => Ok(convert(&bytes, |word| i64::from_le_bytes(word) as f32)),
            "F64" => Ok(convert(&bytes, |word| f64::from_le_bytes(word) as f32)),
            _ => Err(self.unsupported_type()),
        }
    }

    /// The values of a tensor of 64-bit integers, exactly.
    pub fn read_integers(&self) -> Result<Vec<i64>> {
        if self.type_name() != "I64" {
            return Err(
                self.invalid(format!("must hold 64-bit integers, and has the type {}", self.type_name()))
            );
        }
        Ok(self.stored_bytes()?.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    /// A tensor of integers as one of F32, which holds them exactly up to 2^24. A tensor of floats is unchanged.
    pub fn integers_as_floats(self) -> Self {
        if self.dtype.is_ok() {
            return self;
        }
        self.clone().derived(DType::F32, self.shape.clone(), move |bytes| {
            for (word, value) in bytes.as_chunks_mut().0.iter_mut().zip(self.read_numbers()?) {
                *word = value.to_le_bytes();
            }
            Ok(())
        })
    }

    /// The values, which must be whole numbers from zero to 2^24.
    pub(crate) fn read_sizes(&self) -> Result<Vec<usize>> {
        let values = self.read_numbers()?;
        if !values.iter().all(|value| (0.0..=MAX_EXACT_INTEGER).contains(value) && value.fract() == 0.0) {
            return Err(self.invalid("does not hold sizes"));
        }
        Ok(values.into_iter().map(|value| value as usize).collect())
    }

    /// The value of a tensor that holds one whole number.
    pub(crate) fn read_size(&self) -> Result<usize> {
        self.read_sizes()?.first().copied().ok_or_else(|| self.invalid("is empty"))
    }

    fn unsupported_type(&self) -> Error {
        Error::unsupported_tensor_type(&self.name, self.type_name())
    }
}

fn convert<const N: usize>(bytes: &[u8], to_f32: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(to_f32).collect()
}
