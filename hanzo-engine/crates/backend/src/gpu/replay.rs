//! Steps of a shape that keeps coming are recorded as a graph, and then cost one upload and one launch.

use std::collections::{HashMap, VecDeque};

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_gpu::{AttentionLayout, AttentionMetadata, DeviceAttentionMetadata, Gpu, Graph, Handle};

use super::{GpuBackend, Sent, failure};
use crate::{CudaGraphRunner, ForwardFn};

/// Recording takes several steps' time, so a shape must first have been seen this often.
const SIGHTINGS: u8 = 3;
const MAX_SHAPES: usize = 4096;
/// Each keeps its activations and its logits.
const MAX_GRAPHS: usize = 16;
/// In a larger step, launching is a small part of the time.
const MAX_TOKENS: usize = 256;

/// All that decides which kernels a step launches: the lengths of its spans, and the sizes of their two tables.
type Shape = (Vec<usize>, [AttentionLayout; 2]);

pub(super) struct Graphs {
    /// The most recently used is last.
    recorded: VecDeque<Recorded>,
    sightings: HashMap<Shape, u8>,
    has_failed: bool,
    backend: GpuBackend,
}

struct Recorded {
    shape: Shape,
    graph: Graph,
    inputs: Handle,
    /// The parts of `inputs` that attention reads, without a window and with one.
    span_tables: [DeviceAttentionMetadata; 2],
    output: Tensor<2>,
}

impl Graphs {
    pub fn new(backend: GpuBackend) -> Self {
        Self { recorded: VecDeque::new(), sightings: HashMap::new(), has_failed: false, backend }
    }

    fn is_worth_recording(&mut self, shape: &Shape) -> bool {
        if self.sightings.len() >= MAX_SHAPES {
            self.sightings.clear();
        }
        let sightings = self.sightings.entry(shape.clone()).or_default();
        *sightings = (*sightings + 1) % SIGHTINGS;
        *sightings == 0
    }
}

impl CudaGraphRunner for Graphs {
    fn run(&mut self, step: &Batch, angles: Vec<Vec<f32>>, forward: ForwardFn) -> Result<Option<Tensor<2>>> {
        if self.has_failed || step.tokens.len() > MAX_TOKENS {
            return Ok(None);
        }
        let backend = self.backend.clone();
        let spans = [false, true].map(|has_window| AttentionMetadata::new(&step.attention_spans(has_window)));
        let gpu = &backend.0.gpu;
        let shape = (
            step.sequences.iter().map(|span| span.len).collect(),
            spans.each_ref().map(AttentionMetadata::layout),
        );
        let tables = std::iter::once(&step.tokens[..])
            .chain(spans.iter().map(AttentionMetadata::words))
            .chain(angles.iter().map(|angles| bytemuck::cast_slice(angles)));
        let (tables, mut words) = (Vec::from_iter(tables), Vec::new());
        let (starts, _) = Gpu::aligned_offsets(tables.iter().map(|table| table.len()));
        for (table, &start) in tables.iter().zip(&starts) {
            words.resize(start, 0);
            words.extend_from_slice(table);
        }

        let known = self
            .recorded
            .iter()
            .position(|recorded| recorded.shape == shape)
            .and_then(|index| self.recorded.remove(index));
        let recorded = match known {
            Some(recorded) => {
                for (table, spans) in recorded.span_tables.iter().zip(&spans) {
                    table.check_replacement(spans);
                }
                gpu.overwrite(&recorded.inputs, words);
                recorded
            }
            None if self.is_worth_recording(&shape) => {
                let inputs = gpu.upload(words);
                let part = |index: usize| Gpu::slice(&inputs, starts[index], tables[index].len());
                let angles =
                    |index: usize| backend.tensor(part(index), tables[index].len() / step.tokens.len());
                let span_tables = [0, 1].map(|index| {
                    // SAFETY: this part of `inputs` was just uploaded from these spans' words. It is
                    // overwritten only in the arm above, at the same place, with spans that
                    // `check_replacement` has accepted.
                    unsafe { DeviceAttentionMetadata::in_buffer(spans[index].clone(), part(1 + index)) }
                });
                *backend.sent() = Sent {
                    tokens: Some((step.tokens.clone(), part(0))),
                    spans: span_tables.clone().map(Some),
                };
                let outcome =
                    gpu.capture_cuda_graph(|| forward((1 + spans.len()..tables.len()).map(angles).collect()));
                // Those buffers will be overwritten.
                *backend.sent() = Sent::default();
                if let Err(error) = &outcome {
                    tracing::warn!(target: "hanzo_engine", "steps cannot be recorded, and will be slower: {}", error.0);
                    self.has_failed = true;
                }
                let Ok(Some((graph, Some(output)))) = outcome else { return Ok(None) };
                self.recorded.drain(..self.recorded.len().saturating_sub(MAX_GRAPHS - 1));
                Recorded { shape, graph, inputs, span_tables, output }
            }
            None => return Ok(None),
        };
        // SAFETY: every buffer that the graph uses is alive: it keeps its activations, `recorded` has its
        // inputs and output, the weights outlive it, and `forget` drops it when the cache moves. Its launches
        // were checked when they were recorded. Since then only `inputs` has changed: the spans passed
        // `check_replacement`, the kernel that reads the tokens is safe for any, and angles are not indices.
        // All work is on one stream, so nothing else is using those buffers.
        unsafe { recorded.graph.replay() }.map_err(|error| failure(error.into()))?;
        let output = recorded.output.clone();
        self.recorded.push_back(recorded);
        Ok(Some(output))
    }

    fn clear(&mut self) {
        self.recorded.clear();
    }

    fn graph_count(&self) -> usize {
        self.recorded.len()
    }
}
