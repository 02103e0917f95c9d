//! Dense feed-forward blocks. Under tensor parallelism each rank holds a slice of the intermediate dimension.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;

use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{FeedForward, Norm};

/// `down_proj(activation(gate_proj(x)) × up_proj(x))`, as in SwiGLU and GeGLU.
pub struct GatedMlp {
    gate_up_proj: Linears<2>,
    activation: Activation,
    limit: Option<f32>,
    down_proj: Linear,
    shard: Shard,
}

/// Where the gate and up projections of an MLP, or of a layer's experts, are: in two tensors, or fused in `gate_up_proj`.
pub(crate) fn gate_up_slices(weights: &Weights, intermediate_size: usize) -> [RowSlice<'static>; 2] {
    if weights.has_grouped("gate_up_proj") {
        RowSlice::split("gate_up_proj", 1, [intermediate_size; 2])
    } else {
        ["gate_proj", "up_proj"].map(|name| RowSlice::whole(name, intermediate_size))
    }
}

impl GatedMlp {
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        intermediate_size: usize,
        activation: Activation,
    ) -> Result<Self> {
        Self::load_with_widths(weights, [hidden_size, intermediate_size, hidden_size], activation)
    }

    /// Loads a block whose output need not be as wide as its input.
    pub fn load_with_widths(
        weights: &Weights,
        [input_size, intermediate_size, output_size]: [usize; 3],
        activation: Activation,
    ) -> Result<Self> {
        let gate_up = gate_up_slices(weights, intermediate_size);
        let sizes = [input_size, intermediate_size, output_size];
        Self::load_named(weights, gate_up, "down_proj", sizes, activation)
    }

    /// Loads a block whose projections do not have the usual names.
    pub fn load_named(
        weights: &Weights,
        gate_up: [RowSlice; 2],
        down_name: &str,
        [input_size, intermediate_size, output_size]: [usize; 3],
        activation: Activation,
    ) -> Result<Self> {
        let shard = weights.shard(intermediate_size, down_name, intermediate_size);
        let gate_up = gate_up.map(|slice| slice.sharded(&shard));
        Ok(Self {
            gate_up_proj: weights.linear_slices(input_size, gate_up)?,
            activation,
            limit: None,
            down_proj: weights.row_parallel_linear(down_name, intermediate_size, output_size, &shard)?,
            shard,
        })
    }

    /// Keeps the gate projection below `limit`, and the up projection within it on both sides.
    pub fn with_limit(self, limit: f32) -> Self {
        Self { limit: Some(limit), ..self }
    }
}

impl FeedForward for GatedMlp {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let [mut gate, mut up] = self.gate_up_proj.forward_each(x);
        if let Some(limit) = self.limit {
            gate = gate.clamp_max(limit);
            up = up.clamp(-limit, limit);
        }
        let output = self.down_proj.forward_activated(self.activation, gate, Some(up), backend);
        self.shard.all_reduce(output, backend)
    }
}

/// `down_proj(relu(up_proj(x))²)`.
pub struct SquaredReluMlp {
    up_proj: Linear,
    down_proj: Linear,
    shard: Shard,
}

impl SquaredReluMlp {
    pub fn load(weights: &Weights, hidden_size: usize, intermediate_size: usize) -> Result<Self> {
        let shard = weights.shard(intermediate_size, "down_proj", intermediate_size);
        let up = RowSlice::whole("up_proj", intermediate_size).sharded(&shard);
        Ok(Self {
            up_proj: weights.linear_slices(hidden_size, [up])?,
            down_proj: weights.row_parallel_linear("down_proj", intermediate_size, hidden_size, &shard)?,
            shard,
        })
    }
}

impl FeedForward for SquaredReluMlp {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let up = self.up_proj.forward(x);
        // `relu(up)²` is `relu(up) × up`, which the kernel for gated activations computes.
        let output = self.down_proj.forward_activated(Activation::Relu, up.clone(), Some(up), backend);
        self.shard.all_reduce(output, backend)
    }
}

/// A sequence of linear layers, each of which may be followed by an activation. The default is the identity.
#[derive(Default)]
pub struct Mlp {
    layers: Vec<(Linear, Option<Activation>)>,
    /// A norm, and the index of the layer whose input goes through it.
    input_norm: Option<(usize, Norm)>,
    shard: Shard,
}

impl Mlp {
    /// Loads two layers with the activation between them.
    pub fn load(
        weights: &Weights,
        [up_name, down_name]: [&str; 2],
        [input_size, intermediate_size, output_size]: [usize; 3],
        activation: Activation,
    ) -> Result<Self> {
        let shard = weights.shard(intermediate_size, down_name, intermediate_size);
        let up = weights
            .linear_slices(input_size, [RowSlice::whole(up_name, intermediate_size).sharded(&shard)])?;
        let down = weights.row_parallel_linear(down_name, intermediate_size, output_size, &shard)?;
        Ok(Self { layers: vec![(up, Some(activation)), (down, None)], input_norm: None, shard })
    }

    /// Appends a layer, and the activation that follows it.
    pub fn then(mut self, layer: Linear, activation: Option<Activation>) -> Self {
        self.layers.push((layer, activation));
        self
    }

    /// Appends a norm, and the layer that reads it. An MLP has at most one norm.
    pub fn then_normalized(mut self, norm: Norm, layer: Linear) -> Self {
        self.input_norm = Some((self.layers.len(), norm));
        self.then(layer, None)
    }
}

impl From<Linear> for Mlp {
    fn from(layer: Linear) -> Self {
        Self::default().then(layer, None)
    }
}

impl FeedForward for Mlp {
    fn forward(&self, mut x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        // Each activation is held back, so that the next matmul can apply it as it reads its input.
        let mut pending_activation = None;
        for (index, (layer, activation)) in self.layers.iter().enumerate() {
            if let Some((normalized_layer, norm)) = &self.input_norm
                && *normalized_layer == index
            {
                if let Some(pending) = pending_activation.take() {
                    x = backend.activate(pending, x, None);
                }
                x = norm.forward(x, backend);
            }
            x = match pending_activation {
                Some(pending) => layer.forward_activated(pending, x, None, backend),
                None => layer.forward(x),
            };
            pending_activation = *activation;
        }
        if let Some(activation) = pending_activation {
            x = backend.activate(activation, x, None);
        }
        self.shard.all_reduce(x, backend)
    }
}

/// A feed-forward block, and a constant that its output is multiplied by.
pub struct Scaled(pub Box<dyn FeedForward>, pub f32);

impl FeedForward for Scaled {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let Self(block, scale) = self;
        Ok(block.forward(x, backend)? * *scale)
    }

    fn has_experts(&self) -> bool {
        self.0.has_experts()
    }
}
