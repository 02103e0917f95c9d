//! CUDA graphs: a batch shape that keeps recurring is captured once, and then costs one upload, one launch and one
//! small download.
//!
//! A shape is captured when it has been seen a few times, and the least recently used graph is evicted to make room.
//! The model runner pads decoding batches to a few sizes, so that there are few shapes.
//!
//! Everything that differs between two batches of one shape lies in a single input buffer, which is overwritten before
//! each replay.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_gpu::{
    AttentionLayout, AttentionMetadata, DeviceAttentionMetadata, DeviceRowLists, DeviceSegments, Gpu, Graph,
    Handle, RowListLayout, RowListTable, SamplingInputs, SamplingLayout, SegmentLayout, SegmentTable,
};

use super::{GpuBackend, UploadedInputs, buffer};
use crate::{BatchOutput, CudaGraphRunner, DeviceTables, ForwardFn, GraphStep};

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
    attention: [AttentionLayout; 2],
    segments: SegmentLayout,
    row_lists: Vec<RowListLayout>,
    sampling: Option<SamplingLayout>,
}

/// What a graph's input buffer holds for one batch.
struct GraphInputs {
    /// The attention metadata for full-attention layers and for sliding-window layers.
    attention_metadata: [AttentionMetadata; 2],
    segments: SegmentTable,
    row_lists: Vec<RowListTable>,
    sampling: Option<SamplingLayout>,
    /// The token ids, the two attention metadata tables, the segments, the edits of the logits, the lists of
    /// rows and the tables of values, each at an aligned offset.
    words: Vec<u32>,
    /// Where each of those parts is in `words`, in that order.
    parts: Vec<Range<usize>>,
}

impl GraphInputs {
    const TOKEN_IDS: usize = 0;
    const FIRST_ATTENTION_METADATA: usize = 1;
    const SEGMENTS: usize = 3;
    const LOGIT_EDITS: usize = 4;
    const FIRST_ROW_LISTS: usize = 5;

    fn new(step: &GraphStep) -> Self {
        let batch = step.batch;
        let attention_metadata = step.attention_spans.each_ref().map(|spans| AttentionMetadata::new(spans));
        let row_lists = Vec::from_iter(step.tables.row_lists.iter().map(RowListTable::new));
        let segments = SegmentTable::new(&batch.state_segments);
        let sampling =
            step.top_k.map(|request| SamplingInputs::new(request, batch.tokens.len(), step.vocab_size));

        let mut tables = vec![&batch.tokens[..]];
        tables.extend(attention_metadata.iter().map(AttentionMetadata::words));
        tables.push(segments.words());
        tables.push(sampling.as_ref().map_or(&[], |sampling| &sampling.words));
        tables.extend(row_lists.iter().map(RowListTable::words));
        tables.extend(step.tables.values.iter().map(|table| bytemuck::cast_slice::<f32, u32>(&table.values)));

        let (offsets, _) = Gpu::aligned_offsets(tables.iter().map(|table| table.len()));
        let mut words = Vec::new();
        let mut parts = Vec::new();
        for (table, offset) in tables.into_iter().zip(offsets) {
            words.resize(offset, 0);
            words.extend_from_slice(table);
            parts.push(offset..words.len());
        }
        Self {
            attention_metadata,
            segments,
            row_lists,
            sampling: sampling.map(|sampling| sampling.layout),
            words,
            parts,
        }
    }

    fn shape(&self, step: &GraphStep) -> BatchShape {
        BatchShape {
            query_lens: step.batch.sequences.iter().map(|sequence| sequence.len).collect(),
            attention: self.attention_metadata.each_ref().map(AttentionMetadata::layout),
            segments: self.segments.layout(),
            row_lists: self.row_lists.iter().map(RowListTable::layout).collect(),
            sampling: self.sampling,
        }
    }
}

struct CapturedGraph {
    shape: BatchShape,
    graph: Graph,
    input_buffer: Handle,
    /// The parts of `input_buffer` that the attention kernels read.
    attention_metadata: [DeviceAttentionMetadata; 2],
    /// The part that the recurrent kernels read.
    segments: DeviceSegments,
    /// The parts that sparse and compressed attention read.
    row_lists: Vec<DeviceRowLists>,
    /// Every replay writes its logits to this same tensor, and any top k to this same buffer.
    logits: Tensor<2>,
    selection: Option<Handle>,
}

impl CapturedGraph {
    /// Overwrites the input buffer for another batch of the same shape.
    fn set_inputs(&self, gpu: &Gpu, inputs: GraphInputs) {
        // The kernels do not check their indices, so the new block tables, slots and rows are checked here.
        for (captured, replacement) in self.attention_metadata.iter().zip(&inputs.attention_metadata) {
            captured.check_replacement(replacement);
        }
        self.segments.check_replacement(&inputs.segments);
        for (captured, replacement) in self.row_lists.iter().zip(&inputs.row_lists) {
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

    /// Captures `forward`, with a new input buffer that is laid out for `inputs`. `None` if no graph could be captured this time.
    fn capture(
        &mut self,
        step: &GraphStep,
        shape: BatchShape,
        inputs: &GraphInputs,
        forward: ForwardFn,
    ) -> Option<CapturedGraph> {
        let backend = &self.backend;
        let gpu = backend.gpu();
        // A capture first runs the step for real, twice, which must not advance a recurrent state. So until the graph
        // gets its inputs for a replay, its segments are zeros, on which the recurrent kernels do nothing.
        let mut words = inputs.words.clone();
        words[inputs.parts[GraphInputs::SEGMENTS].clone()].fill(0);
        let input_buffer = gpu.upload(words);
        let part =
            |index: usize| Gpu::slice(&input_buffer, inputs.parts[index].start, inputs.parts[index].len());
        // SAFETY: each part must hold the words that it is said to, or others that `check_replacement` accepted.
        // They were just uploaded from those, or as the zeros that segments may be. The only later writer is `set_inputs`, which calls
        // `check_replacement` first, and writes at the same offsets because its batch has the same shape.
        let (attention_metadata, segments, row_lists) = unsafe {
            let metadata = [0, 1].map(|index| {
                let buffer = part(GraphInputs::FIRST_ATTENTION_METADATA + index);
                DeviceAttentionMetadata::in_buffer(inputs.attention_metadata[index].clone(), buffer)
            });
            let segments = DeviceSegments::in_buffer(inputs.segments.clone(), part(GraphInputs::SEGMENTS));
            let tables = inputs.row_lists.iter().zip(GraphInputs::FIRST_ROW_LISTS..);
            let row_lists =
                Vec::from_iter(tables.map(|(table, index)| DeviceRowLists::in_buffer(table, part(index))));
            (metadata, segments, row_lists)
        };

        // Make the layers find their inputs already uploaded, so that the captured kernels read `input_buffer`.
        *backend.uploaded() = UploadedInputs {
            token_ids: Some((step.batch.tokens.clone(), part(GraphInputs::TOKEN_IDS))),
            attention_metadata: attention_metadata.clone().map(Some),
            segments: Some(segments.clone()),
        };
        let device_tables = || {
            let values = step.tables.values.iter().zip(GraphInputs::FIRST_ROW_LISTS + row_lists.len()..);
            DeviceTables {
                values: values.map(|(table, index)| backend.tensor(part(index), table.width)).collect(),
                row_lists: row_lists.iter().map(|lists| backend.row_lists(lists.clone())).collect(),
            }
        };
        let outcome = gpu.capture_cuda_graph(|| {
            let logits = forward(device_tables())?;
            let selection = inputs.sampling.map(|layout| {
                let edits = layout.has_edits().then(|| part(GraphInputs::LOGIT_EDITS));
                gpu.select_top_k(&buffer(logits.clone()), edits.as_ref(), layout)
            });
            Some((logits, selection))
        });
        // `input_buffer` will be overwritten, so eager batches must not reuse it.
        *backend.uploaded() = UploadedInputs::default();

        match outcome {
            Ok(Some((graph, Some((logits, selection))))) => Some(CapturedGraph {
                shape,
                graph,
                input_buffer,
                attention_metadata,
                segments,
                row_lists,
                logits,
                selection,
            }),
            Ok(_) => None,
            Err(error) => {
                tracing::warn!(
                    target: "hanzo_engine",
                    "CUDA graphs cannot be captured, so decoding will be slower: {}",
                    error.0
                );
                // The batch now runs eagerly, and writes again whatever the failed runs did not.
                gpu.forget_failures();
                self.is_disabled = true;
                None
            }
        }
    }
}

impl CudaGraphRunner for CudaGraphs {
    fn run(&mut self, step: &GraphStep, forward: ForwardFn) -> Result<Option<BatchOutput>> {
        if self.is_disabled || step.batch.tokens.len() > MAX_TOKENS {
            return Ok(None);
        }
        let inputs = GraphInputs::new(step);
        let shape = inputs.shape(step);
        let captured = if let Some(captured) = self.take_graph(&shape) {
            captured
        } else if self.should_capture(&shape)
            && let Some(captured) = self.capture(step, shape, &inputs, forward)
        {
            if self.graphs.len() >= MAX_GRAPHS {
                self.graphs.pop_front();
            }
            captured
        } else {
            return Ok(None);
        };
        captured.set_inputs(self.backend.gpu(), inputs);

        // SAFETY: a replay needs its buffers to be alive, unused by other work, and indexed within their bounds.
        // - Alive: the graph owns its activations, `captured` owns its inputs and outputs, the weights outlive this
        //   runner, and `clear` drops the graph whenever the KV cache moves.
        // - Unused by other work: all work is on one stream.
        // - In bounds: every launch was checked when it was captured, and only the input buffer has changed since.
        //   Its attention metadata, segments and lists of rows passed `check_replacement`. The kernels that read
        //   token ids, edits and given experts are safe for any. The only other values that serve as indices are
        //   positions modulo the number of rows that they index.
        unsafe { captured.graph.replay() }.map_err(|error| self.backend.step_failed(error.into()))?;
        let selection = captured.selection.as_ref().zip(captured.shape.sampling);
        let output = self.backend.download_logits(captured.logits.clone(), selection, step.output_rows);
        self.graphs.push_back(captured);
        output.map(Some)
    }

    fn clear(&mut self) {
        self.graphs.clear();
    }

    fn graph_count(&self) -> usize {
        self.graphs.len()
    }
}
