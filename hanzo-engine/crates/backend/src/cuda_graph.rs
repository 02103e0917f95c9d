//! The interface through which the model runner uses CUDA graphs. `gpu/cuda_graph.rs` implements it.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;

/// A whole forward pass over the current batch, given one cos/sin table for each of the model's RoPEs.
pub type ForwardFn<'a> = &'a mut dyn FnMut(Vec<Tensor<2>>) -> Option<Tensor<2>>;

/// Captures one model's forward pass for common batch shapes, and replays it without running the model's code.
pub trait CudaGraphRunner: Send {
    /// Runs `batch` as a graph, first capturing `forward` if the batch's shape has become common.
    ///
    /// The batch must need the output of every token, and must have no multimodal input. `None` means that no graph
    /// was used, and that the caller should run the batch eagerly.
    fn run(
        &mut self,
        batch: &Batch,
        rope_tables: Vec<Vec<f32>>,
        forward: ForwardFn,
    ) -> Result<Option<Tensor<2>>>;

    /// Drops every graph. Graphs hold the KV cache's addresses, so this must be called whenever the cache moves.
    fn clear(&mut self);

    /// The number of graphs that are currently captured.
    fn graph_count(&self) -> usize;
}
