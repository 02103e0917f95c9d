//! Safetensors of any numeric type, such as the codes, scales and settings of a quantized layer.

use half::f16;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::widen_e4m3;
use memmap2::Mmap;

use crate::StoredTensor;

impl StoredTensor {
    /// As safetensors spells it.
    pub(super) fn type_name(&self) -> String {
        self.dtype.clone().map_or_else(|name| name, |dtype| dtype.to_string())
    }

    /// How many bytes it takes in its file.
    pub(super) fn stored_len(&self) -> Result<usize> {
        let size = match self.type_name().as_str() {
            "U8" | "I8" | "BOOL" | "F8_E4M3" | "F8_E5M2" | "F8_E8M0" => 1,
            "U16" | "I16" | "F16" | "BF16" => 2,
            "U32" | "I32" | "F32" => 4,
            "U64" | "I64" | "F64" => 8,
            _ => return Err(self.unsupported()),
        };
        Ok(size * self.element_count())
    }

    pub(super) fn stored_bytes(&self) -> Result<Mmap> {
        self.raw(self.stored_len()?)
    }

    /// What each byte stands for, if its values are bytes.
    pub(super) fn byte_values(&self) -> Option<[f32; 256]> {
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

    /// Its values, whatever their type. Integers are exact up to 2^24.
    pub(super) fn numbers(&self) -> Result<Vec<f32>> {
        if self.dtype.is_ok() {
            return self.to_f32();
        }
        let bytes = self.stored_bytes()?;
        Ok(match (self.byte_values(), self.type_name().as_str()) {
            (Some(values), _) => bytes.iter().map(|&byte| values[usize::from(byte)]).collect(),
            (_, "I32" | "U32") => {
                bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word) as f32).collect()
            }
            (_, "I64" | "U64") => {
                bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word) as f32).collect()
            }
            (_, "F64") => bytes.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word) as f32).collect(),
            _ => return Err(self.unsupported()),
        })
    }

    /// Its values, which must be whole and from zero to 2^24.
    pub(super) fn sizes(&self) -> Result<Vec<usize>> {
        let size = |value: f32| {
            ((0.0..=16_777_216.0).contains(&value) && value.fract() == 0.0).then_some(value as usize)
        };
        self.numbers()?
            .into_iter()
            .map(size)
            .collect::<Option<_>>()
            .ok_or_else(|| self.invalid("does not hold sizes"))
    }

    /// Its one value.
    pub(super) fn size(&self) -> Result<usize> {
        self.sizes()?.first().copied().ok_or_else(|| self.invalid("is empty"))
    }

    fn unsupported(&self) -> Error {
        Error::unsupported_tensor_type(&self.name, self.type_name())
    }
}
