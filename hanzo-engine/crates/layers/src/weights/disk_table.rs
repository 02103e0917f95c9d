//! Loads an embedding table that stays on disk.

use hanzo_engine_core::Result;
use hanzo_engine_formats::DiskTable;

use super::Weights;

impl Weights<'_> {
    /// Maps this module's table, which is either `weight` or the rows of `shard_0.weight`, `shard_1.weight` and so on.
    ///
    /// The table is not quantized, put on a device or divided among ranks, and adapters cannot target it.
    pub(crate) fn disk_table(&self, columns: usize) -> Result<DiskTable> {
        let shard_names = (0..).map(|index| format!("shard_{index}.weight"));
        let mut names = Vec::from_iter(shard_names.take_while(|name| self.has(name)));
        if names.is_empty() {
            names.push("weight".into());
        }
        let mut shards = Vec::new();
        for name in &names {
            let rows = self.shape_of(name)?.first().copied().unwrap_or(0);
            shards.push(self.read_tensor(name, &[rows, columns])?);
        }
        let scale = if self.has("weight_scale") { self.scalar("weight_scale")? } else { 1.0 };
        DiskTable::map(&shards, columns, scale)
    }

    /// The values of a vector of 64-bit integers, which floats cannot hold.
    pub(crate) fn integers(&self, name: &str, len: usize) -> Result<Vec<i64>> {
        self.read_tensor(name, &[len])?.read_integers()
    }
}
