//! The decoder that nearly all text models share: an embedding, a stack of residual layers, and a final norm.
//!
//! A layer is a mixer and then, usually, a feed-forward block. Each is a [`Sublayer`], which computes
//!
//! ```text
//! x = residual_scale × x + output_scale × output_norm(block(input_norm(x)))
//! ```
//!
//! and may lack either norm or either scale. Architectures differ in the blocks that they put there, and never in this
//! forward pass.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_backend::distributed::Split;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Shard};
use crate::{Backbone, FeedForward, ForwardContext, Mixer, Norm, select_rows};

pub struct Decoder {
    pub embedding: Linear,
    /// The part of the vocabulary whose embeddings this rank holds.
    pub embedding_shard: Shard,
    pub embedding_scale: Option<f32>,
    /// Normalizes the first layer's input: the embeddings of text, and those of images too.
    pub embedding_norm: Option<Norm>,
    pub layers: Vec<DecoderLayer>,
    pub final_norm: Norm,
}

pub struct DecoderLayer {
    pub mixer: Sublayer<dyn Mixer>,
    pub feed_forward: Option<Sublayer<dyn FeedForward>>,
}

/// A block, and what is applied on the way from the residual stream to it and back.
pub struct Sublayer<Block: ?Sized> {
    input_norm: Option<Norm>,
    block: Box<Block>,
    output_norm: Option<Norm>,
    output_scale: Option<f32>,
    /// Multiplies the residual stream before the block's output is added to it.
    residual_scale: Option<f32>,
}

impl Decoder {
    /// The forward pass with several residual streams side by side in each row. Each starts as the token's embedding.
    pub(crate) fn forward_streams(
        &self,
        streams: usize,
        output_rows: &[usize],
        context: &mut ForwardContext,
    ) -> Result<Option<Tensor<2>>> {
        let backends = context.backends;
        // With pipeline parallelism, the hidden states pass from rank to rank, and return to the leader for the head.
        let pipeline_rank = backends.rank.as_deref().filter(|rank| rank.split == Split::Layers);
        let mut residual = Residual::new(match pipeline_rank {
            Some(rank) if !rank.is_leader() => context.receive_from_previous_rank(&rank.group)?,
            _ if streams > 1 => Tensor::cat(vec![self.embed(context)?; streams], 1),
            _ => self.embed(context)?,
        });

        for (index, layer) in self.layers.iter().enumerate() {
            if !backends.has_layer(index) {
                continue;
            }
            residual = residual.moved_to(Some(index), context);
            if context.has_deepstack_features(index) {
                residual = Residual::new(context.add_deepstack_features(residual.sum(), index));
            }

            residual =
                layer.mixer.apply(residual, context.backend, |mixer, x| mixer.forward(x, index, context))?;

            // Nothing after the last mixer is cached, so only the output rows need to go on.
            let is_last = index + 1 == self.layers.len();
            if is_last && output_rows.len() < context.batch.tokens.len() {
                let Some(x) = select_rows(residual.sum(), output_rows, context.backend) else {
                    return Ok(None);
                };
                residual = Residual::new(x);
            }

            if let Some(feed_forward) = &layer.feed_forward {
                residual = feed_forward
                    .apply(residual, context.backend, |block, x| block.forward(x, context.backend))?;
            }
        }

        if let Some(rank) = pipeline_rank {
            context.send_to_next_rank(residual.sum(), &rank.group)?;
            if !rank.is_leader() || output_rows.is_empty() {
                return Ok(None);
            }
            residual = Residual::new(context.receive_from_previous_rank(&rank.group)?);
        }
        let residual = residual.moved_to(None, context);
        let (_, normalized) = self.final_norm.add_and_norm(residual.x, residual.pending, context.backend);
        Ok(Some(normalized))
    }
}

impl Backbone for Decoder {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        self.forward_streams(1, output_rows, context)
    }

    fn embed_tokens(&self, context: &ForwardContext) -> Result<Tensor<2>> {
        self.embed(context)
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(DecoderLayer::cache_spec).collect()
    }

    fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| {
            let in_feed_forward =
                layer.feed_forward.as_ref().is_some_and(|sublayer| sublayer.block.has_experts());
            in_feed_forward || layer.mixer.block.has_experts()
        })
    }

    fn supports_cuda_graph(&self, _batch: &Batch) -> bool {
        true
    }
}

impl Decoder {
    /// The input of the first layer.
    pub fn embed(&self, context: &ForwardContext) -> Result<Tensor<2>> {
        let mut x =
            self.embedding_shard.embed(&self.embedding, &context.batch.tokens, &*context.backends.main)?;
        if let Some(scale) = self.embedding_scale {
            x = x.mul_scalar(scale);
        }
        x = context.insert_multimodal_embeddings(x);
        if let Some(norm) = &self.embedding_norm {
            x = norm.forward(x, &*context.backends.main);
        }
        Ok(x)
    }
}

impl DecoderLayer {
    pub fn cache_spec(&self) -> CacheSpec {
        self.mixer.block.cache_spec()
    }

    /// Runs the layer by itself, as layer `index` of the cache. Returns the rows of the batch's outputs, if it has any.
    pub fn forward_outputs(
        &self,
        x: Tensor<2>,
        index: usize,
        context: &mut ForwardContext,
    ) -> Result<Option<Tensor<2>>> {
        let backend = context.backend;
        let output_rows = context.batch.output_rows();
        if output_rows.is_empty() {
            let input = match &self.mixer.input_norm {
                Some(norm) => norm.forward(x, backend),
                None => x,
            };
            self.mixer.block.write_cache(input, index, context)?;
            return Ok(None);
        }
        let x = self.mixer.forward(x, backend, |mixer, x| mixer.forward(x, index, context))?;
        match (select_rows(x, &output_rows, backend), &self.feed_forward) {
            (Some(x), Some(feed_forward)) => {
                feed_forward.forward(x, backend, |block, x| block.forward(x, backend)).map(Some)
            }
            (x, _) => Ok(x),
        }
    }
}

impl<Block: ?Sized> Sublayer<Block> {
    /// A block that reads the residual stream as it is.
    pub fn new(block: Box<Block>) -> Self {
        Self { input_norm: None, block, output_norm: None, output_scale: None, residual_scale: None }
    }

    /// A block that reads the residual stream through a norm.
    pub fn pre_norm(norm: Norm, block: Box<Block>) -> Self {
        Self { input_norm: Some(norm), ..Self::new(block) }
    }

    pub fn with_output_norm(self, norm: Norm) -> Self {
        Self { output_norm: Some(norm), ..self }
    }

    pub fn with_output_scale(self, scale: f32) -> Self {
        Self { output_scale: Some(scale), ..self }
    }

    pub fn with_residual_scale(self, scale: f32) -> Self {
        Self { residual_scale: Some(scale), ..self }
    }

    /// Returns `x` with the block's output added, for a backbone with a forward pass of its own. `forward` calls the block.
    pub fn forward(
        &self,
        x: Tensor<2>,
        backend: &dyn Backend,
        forward: impl FnOnce(&Block, Tensor<2>) -> Result<Tensor<2>>,
    ) -> Result<Tensor<2>> {
        Ok(self.apply(Residual::new(x), backend, forward)?.sum())
    }

    /// Adds the block's output to the residual stream. `forward` calls the block.
    fn apply(
        &self,
        residual: Residual,
        backend: &dyn Backend,
        forward: impl FnOnce(&Block, Tensor<2>) -> Result<Tensor<2>>,
    ) -> Result<Residual> {
        let (mut x, input) = match &self.input_norm {
            Some(norm) => norm.add_and_norm(residual.x, residual.pending, backend),
            None => {
                let x = residual.sum();
                (x.clone(), x)
            }
        };
        let mut output = forward(&self.block, input)?;
        if let Some(norm) = &self.output_norm {
            output = norm.forward(output, backend);
        }
        if let Some(scale) = self.output_scale {
            output = output * scale;
        }
        if let Some(scale) = self.residual_scale {
            x = x * scale;
        }
        Ok(Residual { x, pending: Some(output) })
    }
}

/// The residual stream, whose value is `x + pending`.
struct Residual {
    x: Tensor<2>,
    /// The latest block's output. It is kept apart so that the next norm can add it in the same kernel.
    pending: Option<Tensor<2>>,
}

impl Residual {
    fn new(x: Tensor<2>) -> Self {
        Self { x, pending: None }
    }

    fn sum(self) -> Tensor<2> {
        match self.pending {
            Some(pending) => self.x + pending,
            None => self.x,
        }
    }

    /// Switches to the backend of a layer, or with `None` to that of the head, and takes the stream to its device.
    fn moved_to(self, layer: Option<usize>, context: &mut ForwardContext) -> Self {
        if context.switch_backend(layer) {
            Self::new(self.sum().to_device(&context.backend.device()))
        } else {
            self
        }
    }
}

/// A feed-forward block in the place of a mixer, for a layer that has no other block.
pub struct FeedForwardMixer(pub Box<dyn FeedForward>);

impl Mixer for FeedForwardMixer {
    fn cache_spec(&self) -> CacheSpec {
        CacheSpec::Stateless
    }

    fn forward(&self, x: Tensor<2>, _layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        self.0.forward(x, context.backend)
    }

    fn has_experts(&self) -> bool {
        self.0.has_experts()
    }
}

/// A mixer and a feed-forward block that read the same input, and whose outputs are added.
pub struct ParallelBlock {
    pub mixer: Box<dyn Mixer>,
    pub feed_forward: Box<dyn FeedForward>,
}

impl Mixer for ParallelBlock {
    fn cache_spec(&self) -> CacheSpec {
        self.mixer.cache_spec()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let fed_forward = self.feed_forward.forward(x.clone(), context.backend)?;
        Ok(fed_forward + self.mixer.forward(x, layer, context)?)
    }
}
