//! The interface through which the model runner uses CUDA graphs. `gpu/cuda_graph.rs` implements it.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_types::{AttentionSpan, LatentReads, TopKRequest};

use crate::{BatchOutput, RowLists};

/// A whole forward pass over the current batch, given its tables on the device.
pub type ForwardFn<'a> = &'a mut dyn FnMut(DeviceTables) -> Option<Tensor<2>>;

/// The inputs of a forward pass that the host computes from the batch, such as RoPE's cosines and sines.
pub struct HostTables {
    /// The shape of each must follow from how many tokens each sequence has in the batch.
    pub values: Vec<ValueRows>,
    pub row_lists: Vec<LatentReads>,
}

/// A row-major matrix.
pub struct ValueRows {
    pub values: Vec<f32>,
    pub width: usize,
}

/// [`HostTables`] on a device, in the same order.
#[derive(Default)]
pub struct DeviceTables {
    pub values: Vec<Tensor<2>>,
    pub row_lists: Vec<RowLists>,
}

/// All that differs from one replay of a graph to the next.
pub struct GraphStep<'a> {
    /// It must need the logits of every token, and must have no multimodal input.
    pub batch: &'a Batch,
    /// The spans that the full-attention layers use, and then those of the layers with a window.
    pub attention_spans: [Vec<AttentionSpan<'a>>; 2],
    pub tables: HostTables,
    /// Without it, whole rows of logits are returned.
    pub top_k: Option<&'a TopKRequest>,
    /// The number of leading tokens whose logits are wanted. The rest only pad the batch.
    pub output_rows: usize,
    pub vocab_size: usize,
}

/// Captures one model's forward pass for common batch shapes, and replays it without running the model's code.
pub trait CudaGraphRunner: Send {
    /// Runs `step` as a graph, first capturing `forward` if the batch's shape has become common.
    ///
    /// `None` means that no graph was used, and that the caller should run the batch eagerly.
    fn run(&mut self, step: &GraphStep, forward: ForwardFn) -> Result<Option<BatchOutput>>;

    /// Drops every graph. A graph holds the KV cache's addresses and a fixed set of input tables, so this must be
    /// called whenever the cache moves or a table is added.
    fn clear(&mut self);

    /// The number of graphs that are currently captured.
    fn graph_count(&self) -> usize;
}
