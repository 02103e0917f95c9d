//! A stack of pre-norm residual layers over an embedding.

use burn::tensor::Tensor;
use hanzo_engine_backend::distributed::Split;
use hanzo_engine_core::Result;

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Shard};
use crate::{Backbone, FeedForward, ForwardContext, Mixer, Norm, select_rows};

pub struct DecoderLayer {
    /// `None` for a mixer that is a whole layer, with norms of its own.
    pub mixer_norm: Option<Norm>,
    pub mixer: Box<dyn Mixer>,
    /// With the norm before it.
    pub feed_forward: Option<(Norm, Box<dyn FeedForward>)>,
}

pub struct Decoder {
    pub embedding: Linear,
    pub embedding_shard: Shard,
    pub embedding_scale: Option<f32>,
    pub layers: Vec<DecoderLayer>,
    pub norm: Norm,
}

impl Backbone for Decoder {
    fn state_kinds(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(|layer| layer.mixer.state_kind()).collect()
    }

    fn has_experts(&self) -> bool {
        self.layers.iter().flat_map(|layer| &layer.feed_forward).any(|(_, block)| block.has_experts())
    }

    fn forward(&self, rows: &[usize], pass: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let backends = pass.backends;
        // With a split by layers, the tokens go round the ranks and back to the leader.
        let relay = backends.rank.as_deref().filter(|rank| rank.split == Split::Layers);
        let x = match relay.filter(|rank| !rank.is_leader()) {
            Some(rank) => pass.receive_from_previous_rank(&rank.group)?,
            None => {
                let x = self.embedding_shard.embed(&self.embedding, &pass.batch.tokens, &*backends.main)?;
                pass.merge_multimodal(
                    self.embedding_scale.into_iter().fold(x, Tensor::mul_scalar),
                    0,
                    |_, image| image,
                )
            }
        };
        let mut residual = Residual { x, addend: None };
        for (index, layer) in self.layers.iter().enumerate().filter(|(index, _)| backends.has_layer(*index)) {
            residual = residual.go_to(Some(index), pass);
            if index > 0 && pass.has_multimodal_rows(index) {
                residual = residual.map(|x| pass.merge_multimodal(x, index, Tensor::add));
            }
            let (x, normalized) = match &layer.mixer_norm {
                Some(norm) => norm.add_and_norm(residual.x, residual.addend, pass.backend),
                None => {
                    let x = residual.sum();
                    (x.clone(), x)
                }
            };
            residual = Residual { x, addend: Some(layer.mixer.forward(normalized, index, pass)?) };
            // Nothing after the last mixer is cached, so only the wanted rows need to go on.
            if index + 1 == self.layers.len() && rows.len() < pass.batch.tokens.len() {
                let Some(x) = select_rows(residual.sum(), rows, pass.backend) else { return Ok(None) };
                residual = Residual { x, addend: None };
            }
            if let Some((norm, block)) = &layer.feed_forward {
                let (x, normalized) = norm.add_and_norm(residual.x, residual.addend, pass.backend);
                residual = Residual { x, addend: Some(block.forward(normalized, pass.backend)?) };
            }
        }
        if let Some(rank) = relay {
            pass.send_to_next_rank(residual.sum(), &rank.group)?;
            if !rank.is_leader() || rows.is_empty() {
                return Ok(None);
            }
            residual = Residual { x: pass.receive_from_previous_rank(&rank.group)?, addend: None };
        }
        let Residual { x, addend } = residual.go_to(None, pass);
        Ok(Some(self.norm.add_and_norm(x, addend, pass.backend).1))
    }
}

/// The sum of the blocks' outputs so far. The latest is kept apart, so that the next norm can add it as it reads.
struct Residual {
    x: Tensor<2>,
    addend: Option<Tensor<2>>,
}

impl Residual {
    fn sum(self) -> Tensor<2> {
        self.addend.into_iter().fold(self.x, Tensor::add)
    }

    fn map(self, change: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Self {
        Self { x: change(self.sum()), addend: None }
    }

    fn go_to(self, layer: Option<usize>, pass: &mut ForwardContext) -> Self {
        if pass.switch_backend(layer) { self.map(|x| x.to_device(&pass.backend.device())) } else { self }
    }
}
