//! A stack of pre-norm residual layers over an embedding.

use burn::tensor::Tensor;

use super::{FeedForward, Mixer, Norm, Pass, Stack, select};
use crate::cache::StateKind;
use crate::weights::{Linear, Share};
use crate::{Result, Split};

pub(crate) struct Layer {
    /// `None` for a mixer that is a whole layer, with norms of its own.
    pub mixer_norm: Option<Norm>,
    pub mixer: Box<dyn Mixer>,
    /// With the norm before it.
    pub feed_forward: Option<(Norm, Box<dyn FeedForward>)>,
}

pub(crate) struct Decoder {
    pub embedding: Linear,
    pub embedding_share: Share,
    pub embedding_scale: Option<f32>,
    pub layers: Vec<Layer>,
    pub norm: Norm,
}

impl Stack for Decoder {
    fn states(&self) -> Vec<StateKind> {
        self.layers.iter().map(|layer| layer.mixer.state()).collect()
    }

    fn has_experts(&self) -> bool {
        self.layers.iter().flat_map(|layer| &layer.feed_forward).any(|(_, block)| block.has_experts())
    }

    fn hidden(&self, rows: &[usize], pass: &mut Pass) -> Result<Option<Tensor<2>>> {
        let backends = pass.backends;
        // With a split by layers, the tokens go round the ranks and back to the leader.
        let relay = backends.rank.as_deref().filter(|rank| rank.split == Split::Layers);
        let x = match relay.filter(|rank| !rank.is_leader()) {
            Some(rank) => pass.take_over(&rank.group)?,
            None => {
                let x = self.embedding_share.rows(&self.embedding, &pass.step.tokens, &*backends.outer)?;
                pass.merge_images(
                    self.embedding_scale.into_iter().fold(x, Tensor::mul_scalar),
                    0,
                    |_, image| image,
                )
            }
        };
        let mut residual = Residual { x, addend: None };
        for (index, layer) in self.layers.iter().enumerate().filter(|(index, _)| backends.has_layer(*index)) {
            residual = residual.go_to(Some(index), pass);
            if index > 0 && pass.has_images_for(index) {
                residual = residual.map(|x| pass.merge_images(x, index, Tensor::add));
            }
            let (x, normalized) = match &layer.mixer_norm {
                Some(norm) => norm.after_adding(residual.x, residual.addend, pass.backend),
                None => {
                    let x = residual.sum();
                    (x.clone(), x)
                }
            };
            residual = Residual { x, addend: Some(layer.mixer.forward(normalized, index, pass)?) };
            // Nothing after the last mixer is cached, so only the wanted rows need to go on.
            if index + 1 == self.layers.len() && rows.len() < pass.step.tokens.len() {
                let Some(x) = select(residual.sum(), rows, pass.backend) else { return Ok(None) };
                residual = Residual { x, addend: None };
            }
            if let Some((norm, block)) = &layer.feed_forward {
                let (x, normalized) = norm.after_adding(residual.x, residual.addend, pass.backend);
                residual = Residual { x, addend: Some(block.forward(normalized, pass.backend)?) };
            }
        }
        if let Some(rank) = relay {
            pass.hand_over(residual.sum(), &rank.group)?;
            if !rank.is_leader() || rows.is_empty() {
                return Ok(None);
            }
            residual = Residual { x: pass.take_over(&rank.group)?, addend: None };
        }
        let Residual { x, addend } = residual.go_to(None, pass);
        Ok(Some(self.norm.after_adding(x, addend, pass.backend).1))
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

    fn go_to(self, layer: Option<usize>, pass: &mut Pass) -> Self {
        if pass.go_to(layer) { self.map(|x| x.to_device(&pass.backend.device())) } else { self }
    }
}
