//! The tables that the host computes from a batch, and that all the layers on a device share.
//!
//! Apart from token ids, block tables and state slots, these are a decoding layer's only inputs from the host. A layer asks
//! for a table by its key, so the model runner learns which tables a model reads, and makes them inputs of its CUDA graphs.

use std::ops::Deref;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, DeviceTables, HostTables, RowLists, ValueRows};
use hanzo_engine_core::batch::Batch;
use hanzo_engine_types::AttentionSpan;

use crate::attention::chunked_spans;
use crate::ngram_lookup::NgramLookup;
use crate::row_tables::{Grouping, RowTable};
use crate::{AttentionTemperature, ExpertTable, Rope};

/// The key of a matrix. Unless its variant says otherwise, that has a row for each of the batch's tokens.
#[derive(Clone, PartialEq)]
pub(crate) enum ValueTable {
    Rope(ByAddress<Rope>),
    /// A row for each of the [groups that the batch ends](Grouping::ended_by), at the position of its first token.
    GroupRope(ByAddress<Rope>, Grouping),
    /// The factor of the token's queries.
    Temperature(AttentionTemperature),
    /// The token's index within its group.
    IndexInGroup(Grouping),
    /// The ids of the token's experts.
    Experts(ByAddress<ExpertTable>),
    NgramEmbeddings(ByAddress<NgramLookup>),
}

impl ValueTable {
    fn compute(&self, batch: &Batch) -> ValueRows {
        let by_token = |values: Vec<f32>| ValueRows { width: values.len() / batch.tokens.len(), values };
        match self {
            Self::Rope(rope) => by_token(rope.table(batch)),
            Self::GroupRope(rope, grouping) => {
                let first_positions = grouping
                    .ended_by(batch)
                    .map(|(sequence, group)| (sequence, group.unwrap_or(0) * grouping.size));
                ValueRows { values: rope.table_at(first_positions), width: rope.rotary_dim() }
            }
            Self::Temperature(temperature) => {
                by_token(batch.positions().map(|position| temperature.factor(position)).collect())
            }
            Self::IndexInGroup(grouping) => {
                by_token(batch.positions().map(|position| (position % grouping.size) as f32).collect())
            }
            Self::Experts(table) => by_token(table.experts_of(&batch.tokens)),
            Self::NgramEmbeddings(lookup) => by_token(lookup.embed(batch)),
        }
    }
}

/// A shared part of a model that is compared by pointer, so that it can be in a key.
pub(crate) struct ByAddress<T>(Arc<T>);

impl<T> From<&Arc<T>> for ByAddress<T> {
    fn from(part: &Arc<T>) -> Self {
        Self(Arc::clone(part))
    }
}

impl<T> Clone for ByAddress<T> {
    fn clone(&self) -> Self {
        Self::from(&self.0)
    }
}

impl<T> PartialEq for ByAddress<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Deref for ByAddress<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// The keys of some tables.
#[derive(Clone, Default, PartialEq)]
pub struct TableKeys {
    values: Vec<ValueTable>,
    row_lists: Vec<RowTable>,
    /// Set if the layers with a window attend within chunks of this size.
    chunk_size: Option<usize>,
}

impl TableKeys {
    /// These keys, and then those of `other` that are not among them.
    pub fn union(&self, other: &Self) -> Self {
        fn union<Key: Clone + PartialEq>(own: &[Key], other: &[Key]) -> Vec<Key> {
            own.iter().chain(other.iter().filter(|key| !own.contains(key))).cloned().collect()
        }
        Self {
            values: union(&self.values, &other.values),
            row_lists: union(&self.row_lists, &other.row_lists),
            chunk_size: self.chunk_size.or(other.chunk_size),
        }
    }

    pub fn compute(&self, batch: &Batch) -> HostTables {
        HostTables {
            values: self.values.iter().map(|key| key.compute(batch)).collect(),
            row_lists: self.row_lists.iter().map(|key| key.compute(batch)).collect(),
        }
    }

    /// The spans of the full-attention layers, and then those of the layers with a window.
    pub fn attention_spans<'a>(&self, batch: &'a Batch) -> [Vec<AttentionSpan<'a>>; 2] {
        let with_window = match self.chunk_size {
            Some(chunk_size) => chunked_spans(batch, chunk_size),
            None => batch.attention_spans(true),
        };
        [batch.attention_spans(false), with_window]
    }
}

/// The tables of one batch that are on a device. Each is computed and uploaded when a layer first asks for it.
#[derive(Default)]
pub struct BatchTables {
    pub keys: TableKeys,
    /// In the order of `keys`.
    pub uploaded: DeviceTables,
}

impl BatchTables {
    pub(crate) fn values(&mut self, key: ValueTable, batch: &Batch, backend: &dyn Backend) -> Tensor<2> {
        get_or_insert(&mut self.keys.values, &mut self.uploaded.values, key, |key| {
            let ValueRows { values, width } = key.compute(batch);
            backend.upload(values, width)
        })
    }

    pub(crate) fn row_lists(&mut self, key: RowTable, batch: &Batch, backend: &dyn Backend) -> RowLists {
        get_or_insert(&mut self.keys.row_lists, &mut self.uploaded.row_lists, key, |key| {
            backend.upload_row_lists(key.compute(batch))
        })
    }

    /// The spans of a layer that attends within chunks. The backend uploads them itself.
    pub(crate) fn chunked_spans<'a>(
        &mut self,
        batch: &'a Batch,
        chunk_size: usize,
    ) -> Vec<AttentionSpan<'a>> {
        self.keys.chunk_size = Some(chunk_size);
        chunked_spans(batch, chunk_size)
    }
}

fn get_or_insert<Key: PartialEq, Table: Clone>(
    keys: &mut Vec<Key>,
    tables: &mut Vec<Table>,
    key: Key,
    make: impl FnOnce(&Key) -> Table,
) -> Table {
    if let Some(index) = keys.iter().position(|known| *known == key) {
        return tables[index].clone();
    }
    let table = make(&key);
    keys.push(key);
    tables.push(table.clone());
    table
}
