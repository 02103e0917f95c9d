//! Writes a model as a UQFF file, whose matrices lie as the CPU kernels read them.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{DType, MatrixSource};
use hanzo_engine_formats::is_in_disk_table;
use hanzo_engine_formats::uqff::UqffWriter;
use hanzo_engine_layers::weights::QuantPlan;

use super::Exporter;

impl Exporter<'_> {
    pub(super) fn write_uqff(&self, path: &Path) -> Result<()> {
        let mut writer = UqffWriter::create(path, self.checkpoint)?;
        for (name, tensor) in &self.tensors {
            if is_in_disk_table(name) {
                writer.add_as_stored(name, tensor)?;
                continue;
            }
            let Ok(stored_dtype) = tensor.dtype else { continue };
            if self.tied_embedding(name).is_some() || tensor.element_count() == 0 {
                continue;
            }
            // What has no plan is not a matrix, and is kept as it is stored.
            let plan = self.plans.get(name);
            let as_stored = QuantPlan { dtype: stored_dtype, importance: None };
            let dtype = plan.unwrap_or(&as_stored).dtype;
            let rows = self.convert(tensor, plan.unwrap_or(&as_stored), tensor.row_order.as_deref())?;
            if plan.is_none() || dtype.is_transcoded() {
                writer.add_tensor(name, tensor, dtype, false, &rows)?;
                continue;
            }
            let columns = tensor.columns();
            let panels = self
                .cpu
                .pack(&[MatrixSource::new(dtype, columns, &rows)], dtype)
                .map_err(|error| Error::OutOfMemory(error.to_string()))?;
            writer.add_tensor(name, tensor, DType::packed_dtype(dtype, columns), true, panels.bytes())?;
        }
        for name in self.tensors.keys() {
            if let Some(embedding) = self.tied_embedding(name) {
                writer.add_alias(name, embedding);
            }
        }
        writer.finish()
    }
}
