//! CUDA graphs: a batch shape that keeps recurring is captured once, and then costs one upload and one launch.
//!
//! Graphs are not captured ahead of time for a fixed list of batch sizes, and batches are not padded. A shape is
//! captured when it has been seen a few times, and the least recently used graph is evicted to make room.
//!
//! Everything that differs between two batches of one shape (token ids, attention metadata and RoPE tables) lies in
//! a single input buffer, which is overwritten before each replay.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_gpu::{AttentionLayout, AttentionMetadata, DeviceAttentionMetadata, Gpu, Graph, Handle};

use super::{GpuBackend, UploadedInputs, to_engine_error};
use crate::{CudaGraphRunner, ForwardFn};

/// A capture takes as long as several eager steps, so a shape is captured only once it has been seen this often.
const CAPTURE_THRESHOLD: u8 = 3;
/// Bounds the table that counts how often each shape has been seen.
const MAX_COUNTED_SHAPES: usize = 4096;
/// Each graph keeps its own activations and logits allocated.
const MAX_GRAPHS: usize = 16;
/// In a batch of more tokens than this, kernel launches are a small part of the time.
const MAX_TOKENS: usize = 256;

/// Everything that decides which kernels a batch launches, and with what dimensions.
#[derive(Clone, PartialEq, Eq, Hash)]
struct BatchShape {
    /// The number of tokens that each sequence computes.
    query_lens: Vec<usize>,
    /// The layout of the attention metadata, for full-attention layers and for sliding-window layers.
    attention_layouts: [AttentionLayout; 2],
}

/// The contents of a graph's input buffer for one batch.
struct GraphInputs {
    /// The attention metadata for full-attention layers and for sliding-window layers.
    attention_metadata: [AttentionMetadata; 2],
    /// The token ids, the two attention metadata tables and the RoPE tables, each at an aligned offset.
    words: Vec<u32>,
    /// Where each of those parts is in `words`, in that order.
    parts: Vec<Range<usize>>,
}

impl GraphInputs {
    const TOKEN_IDS: usize = 0;
    const FIRST_ATTENTION_METADATA: usize = 1;
    const FIRST_ROPE_TABLE: usize = 3;

    fn new(batch: &Batch, rope_tables: &[Vec<f32>]) -> Self {
        let attention_metadata =
            [false, true].map(|has_window| AttentionMetadata::new(&batch.attention_spans(has_window)));
        let mut tables = vec![&batch.tokens[..]];
        tables.extend(attention_metadata.iter().map(AttentionMetadata::words));
        tables.extend(rope_tables.iter().map(|table| bytemuck::cast_slice::<f32, u32>(table)));

        let (offsets, _) = Gpu::aligned_offsets(tables.iter().map(|table| table.len()));
        let mut words = Vec::new();
        let mut parts = Vec::new();
        for (table, offset) in tables.into_iter().zip(offsets) {
            words.resize(offset, 0);
            words.extend_from_slice(table);
            parts.push(offset..words.len());
        }
        Self { attention_metadata, words, parts }
    }

    fn shape(&self, batch: &Batch) -> BatchShape {
        BatchShape {
            query_lens: batch.sequences.iter().map(|sequence| sequence.len).collect(),
            attention_layouts: self.attention_metadata.each_ref().map(AttentionMetadata::layout),
        }
    }
}

struct CapturedGraph {
    shape: BatchShape,
    graph: Graph,
    input_buffer: Handle,
    /// The parts of `input_buffer` that the attention kernels read.
    attention_metadata: [DeviceAttentionMetadata; 2],
    /// Every replay writes its result to this same tensor.
    output: Tensor<2>,
}

impl CapturedGraph {
    /// Overwrites the input buffer for another batch of the same shape.
    fn set_inputs(&self, gpu: &Gpu, inputs: GraphInputs) {
        // The kernels do not check their indices, so the new block tables are checked here.
        for (captured, replacement) in self.attention_metadata.iter().zip(&inputs.attention_metadata) {
            captured.check_replacement(replacement);
        }
        gpu.overwrite(&self.input_buffer, inputs.words);
    }
}

/// The captured graphs of one model.
pub(super) struct CudaGraphs {
    /// Ordered from the least to the most recently used.
    graphs: VecDeque<CapturedGraph>,
    /// How often each shape has been seen without a graph, modulo `CAPTURE_THRESHOLD`.
    shape_counts: HashMap<BatchShape, u8>,
    /// Set when a capture fails. All later batches then run eagerly.
    is_disabled: bool,
    backend: GpuBackend,
}

impl CudaGraphs {
    pub fn new(backend: GpuBackend) -> Self {
        Self { graphs: VecDeque::new(), shape_counts: HashMap::new(), is_disabled: false, backend }
    }

    fn take_graph(&mut self, shape: &BatchShape) -> Option<CapturedGraph> {
        let index = self.graphs.iter().position(|graph| graph.shape == *shape)?;
        self.graphs.remove(index)
    }

    /// Counts one more batch of `shape`, and returns whether it is time to capture it.
    fn should_capture(&mut self, shape: &BatchShape) -> bool {
        if self.shape_counts.len() >= MAX_COUNTED_SHAPES {
            self.shape_counts.clear();
        }
        let count = self.shape_counts.entry(shape.clone()).or_default();
        *count = (*count + 1) % CAPTURE_THRESHOLD;
        *count == 0
    }

    /// Captures `forward`, with `inputs` in a new input buffer. `None` if no graph could be captured this time.
    fn capture(
        &mut self,
        batch: &Batch,
        shape: BatchShape,
        inputs: GraphInputs,
        forward: ForwardFn,
    ) -> Option<CapturedGraph> {
        let backend = &self.backend;
        let input_buffer = backend.gpu().upload(inputs.words);
        let slice = |part: &Range<usize>| Gpu::slice(&input_buffer, part.start, part.len());
        let attention_metadata = [0, 1].map(|index| {
            let metadata = inputs.attention_metadata[index].clone();
            let buffer = slice(&inputs.parts[GraphInputs::FIRST_ATTENTION_METADATA + index]);
            // SAFETY: `buffer` must hold the words of `metadata`, or of metadata that `check_replacement` accepted.
            // It was just uploaded from the words of `metadata`. The only later writer is `set_inputs`, which calls
            // `check_replacement` first, and writes at the same offset because its batch has the same shape.
            unsafe { DeviceAttentionMetadata::in_buffer(metadata, buffer) }
        });

        // Make the layers find their inputs already uploaded, so that the captured kernels read `input_buffer`.
        *backend.uploaded() = UploadedInputs {
            token_ids: Some((batch.tokens.clone(), slice(&inputs.parts[GraphInputs::TOKEN_IDS]))),
            attention_metadata: attention_metadata.clone().map(Some),
        };
        let rope_table = |part: &Range<usize>| backend.tensor(slice(part), part.len() / batch.tokens.len());
        let rope_parts = &inputs.parts[GraphInputs::FIRST_ROPE_TABLE..];
        let outcome =
            backend.gpu().capture_cuda_graph(|| forward(rope_parts.iter().map(rope_table).collect()));
        // `input_buffer` will be overwritten, so eager batches must not reuse it.
        *backend.uploaded() = UploadedInputs::default();

        match outcome {
            Ok(Some((graph, Some(output)))) => {
                Some(CapturedGraph { shape, graph, input_buffer, attention_metadata, output })
            }
            Ok(_) => None,
            Err(error) => {
                tracing::warn!(
                    target: "hanzo_engine",
                    "CUDA graphs cannot be captured, so decoding will be slower: {}",
                    error.0
                );
                self.is_disabled = true;
                None
            }
        }
    }
}

impl CudaGraphRunner for CudaGraphs {
    fn run(
        &mut self,
        batch: &Batch,
        rope_tables: Vec<Vec<f32>>,
        forward: ForwardFn,
    ) -> Result<Option<Tensor<2>>> {
        if self.is_disabled || batch.tokens.len() > MAX_TOKENS {
            return Ok(None);
        }
        let inputs = GraphInputs::new(batch, &rope_tables);
        let shape = inputs.shape(batch);
        let captured = if let Some(captured) = self.take_graph(&shape) {
            captured.set_inputs(self.backend.gpu(), inputs);
            captured
        } else if self.should_capture(&shape)
            && let Some(captured) = self.capture(batch, shape, inputs, forward)
        {
            if self.graphs.len() >= MAX_GRAPHS {
                self.graphs.pop_front();
            }
            captured
        } else {
            return Ok(None);
        };

        // SAFETY: a replay needs its buffers to be alive, unused by other work, and indexed within their bounds.
        // - Alive: the graph owns its activations, `captured` owns its inputs and output, the weights outlive this
        //   runner, and `clear` drops the graph whenever the KV cache moves.
        // - Unused by other work: all work is on one stream.
        // - In bounds: every launch was checked when it was captured, and only the input buffer has changed since.
        //   Its attention metadata passed `check_replacement`, the embedding kernel is safe for any token id, and
        //   the RoPE tables are not indices.
        unsafe { captured.graph.replay() }.map_err(|error| to_engine_error(error.into()))?;
        let output = captured.output.clone();
        self.graphs.push_back(captured);
        Ok(Some(output))
    }

    fn clear(&mut self) {
        self.graphs.clear();
    }

    fn graph_count(&self) -> usize {
        self.graphs.len()
    }
}
