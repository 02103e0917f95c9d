//! MobileNet V5, which is Gemma 3n's image encoder: a stem, stages of convolutional and attention blocks, and an adapter
//! that fuses the last stages' outputs. No config lists its blocks, so they are read off the names of its tensors.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, FeatureMap, Norm, Padding, block_order};

const EPSILON: f32 = 1e-6;
const GELU: Option<Activation> = Some(Activation::GeluTanh);
/// How many of the last stages are fused into the output.
const FUSED_STAGES: usize = 2;

pub(super) struct MobileNet {
    stem: ConvNormAct,
    stages: Vec<Vec<Block>>,
    fusion: Block,
    norm: Norm,
}

impl MobileNet {
    pub fn load(model: &Weights, out_channels: usize) -> Result<Self> {
        let stem = ConvNormAct::load(&model.at("conv_stem"), ["conv", "bn"], 3, 2, GELU)?;
        let mut channels = stem.out_channels;
        let mut stages = Vec::new();
        let mut stage_channels = vec![channels];
        for stage in model.at("blocks").numbered_children() {
            let mut blocks = Vec::new();
            for weights in stage.numbered_children() {
                // A stage's first block halves the resolution.
                let stride = if blocks.is_empty() { 2 } else { 1 };
                let block = Block::load(&weights, channels, stride)?;
                channels = block.out_channels;
                blocks.push(block);
            }
            stages.push(blocks);
            stage_channels.push(channels);
        }
        let fused_channels = stage_channels.iter().rev().take(FUSED_STAGES).sum();
        let fusion = Block { is_residual: false, ..Block::load(&model.at("msfa.ffn"), fused_channels, 1)? };
        if stages.len() < FUSED_STAGES || fusion.out_channels != out_channels {
            return Err(Error::InvalidModel(
                "its image encoder is not a MobileNet V5 of the stated width".into(),
            ));
        }
        let norm = Norm::rms(&model.at("msfa.norm"), out_channels, EPSILON)?;
        Ok(Self { stem, stages, fusion, norm })
    }

    /// Encodes a square of pixels into a square of `tokens_per_side` tokens a side.
    pub fn forward(
        &self,
        pixels: &FeatureMap,
        tokens_per_side: usize,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let mut x = self.stem.forward(pixels, backend);
        let mut stage_outputs = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            for block in stage {
                check_cancelled()?;
                x = block.forward(x, backend)?;
            }
            if index + FUSED_STAGES >= self.stages.len() {
                stage_outputs.push(x.clone());
            }
        }

        // The stages are concatenated at the resolution of the earliest.
        let side = stage_outputs[0].width;
        if !side.is_multiple_of(tokens_per_side) {
            return Err(Error::Unsupported(format!(
                "its image features, {side} a side, cannot be pooled to {tokens_per_side}"
            )));
        }
        let upsampled = stage_outputs.iter().map(|output| output.resize_nearest([side; 2], backend).values);
        let concatenated = FeatureMap { values: Tensor::cat(upsampled.collect(), 1), width: side };
        let fused = self.fusion.forward(concatenated, backend)?.values;

        let pool_side = side / tokens_per_side;
        let pool_area = pool_side * pool_side;
        let by_token =
            block_order([tokens_per_side; 2], pool_side).into_iter().map(|[row, column]| row * side + column);
        let pooled = backend.sum_rows(backend.gather(&fused, by_token), 1.0 / pool_area as f32, pool_area);
        Ok(self.norm.forward(pooled, backend))
    }
}

struct Block {
    body: BlockBody,
    layer_scale: Option<Tensor<2>>,
    is_residual: bool,
    out_channels: usize,
}

enum BlockBody {
    /// An edge residual or a universal inverted residual.
    Convolutions(Vec<ConvNormAct>),
    Attention(Box<MultiQueryAttention>),
}

impl Block {
    fn load(weights: &Weights, in_channels: usize, stride: usize) -> Result<Self> {
        // The stride belongs to the last depthwise convolution.
        let start_stride = if weights.at("dw_mid").exists() { 1 } else { stride };
        let possible_layers = [
            (["conv_exp", "bn1"], stride, GELU),
            (["conv_pwl", "bn2"], 1, None),
            (["dw_start.conv", "dw_start.bn"], start_stride, None),
            (["pw_exp.conv", "pw_exp.bn"], 1, GELU),
            (["dw_mid.conv", "dw_mid.bn"], stride, GELU),
            (["pw_proj.conv", "pw_proj.bn"], 1, None),
        ];
        let mut layers = Vec::new();
        let mut channels = in_channels;
        for (names @ [conv_name, _], stride, activation) in possible_layers {
            if weights.at(conv_name).exists() {
                let layer = ConvNormAct::load(weights, names, channels, stride, activation)?;
                channels = layer.out_channels;
                layers.push(layer);
            }
        }
        let body = if layers.is_empty() {
            BlockBody::Attention(Box::new(MultiQueryAttention::load(weights, in_channels)?))
        } else {
            BlockBody::Convolutions(layers)
        };
        let layer_scale =
            weights.has("layer_scale.gamma").then(|| weights.dense_matrix("layer_scale.gamma", 1, channels));
        Ok(Self {
            body,
            layer_scale: layer_scale.transpose()?,
            is_residual: stride == 1 && in_channels == channels,
            out_channels: channels,
        })
    }

    fn forward(&self, input: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let mut x = input.clone();
        match &self.body {
            BlockBody::Convolutions(layers) => {
                for layer in layers {
                    x = layer.forward(&x, backend);
                }
            }
            BlockBody::Attention(attention) => x = attention.forward(x, backend)?,
        }
        if let Some(scale) = &self.layer_scale {
            x = x.map(|values| values * scale.clone());
        }
        if self.is_residual {
            x = x.map(|values| values + input.values);
        }
        Ok(x)
    }
}

/// A convolution, an RMS norm, and perhaps an activation.
struct ConvNormAct {
    filter: Filter,
    norm: Norm,
    activation: Option<Activation>,
    out_channels: usize,
}

enum Filter {
    Pointwise(Linear),
    Spatial(Convolution),
}

impl ConvNormAct {
    fn load(
        weights: &Weights,
        [conv_name, norm_name]: [&str; 2],
        in_channels: usize,
        stride: usize,
        activation: Option<Activation>,
    ) -> Result<Self> {
        let conv = weights.at(conv_name);
        let out_channels = conv.rows_of("weight")?;
        let spatial = |filter: Convolution| {
            Filter::Spatial(filter.with_stride([stride; 2]).with_padding(Padding::Same))
        };
        let filter = match *conv.shape_of("weight")? {
            [_, 1, height @ (1..), width @ (1..)] => {
                spatial(Convolution::depthwise(&conv, in_channels, [height, width])?)
            }
            [_, _, height @ (1..), width @ (1..)] => {
                spatial(Convolution::load(&conv, [in_channels, out_channels], [height, width])?)
            }
            _ => Filter::Pointwise(weights.linear(conv_name, in_channels, out_channels)?),
        };
        Ok(Self {
            filter,
            norm: Norm::rms(&weights.at(norm_name), out_channels, EPSILON)?,
            activation,
            out_channels,
        })
    }

    fn forward(&self, x: &FeatureMap, backend: &dyn Backend) -> FeatureMap {
        let x = match &self.filter {
            Filter::Pointwise(linear) => x.clone().map(|values| linear.forward(values)),
            Filter::Spatial(convolution) => convolution.forward(x, backend),
        };
        let x = x.map(|values| self.norm.forward(values, backend));
        match self.activation {
            Some(activation) => x.map(|values| backend.activate(activation, values, None)),
            None => x,
        }
    }
}

/// Attention over a feature map, in which all the heads share one key and one value.
struct MultiQueryAttention {
    norm: Norm,
    query: Linear,
    key: KvProjection,
    value: KvProjection,
    output: Linear,
    head_dim: usize,
    cache_type: CacheType,
}

/// Makes the keys or the values, in some blocks at half the resolution.
struct KvProjection {
    downsample: Option<ConvNormAct>,
    projection: Linear,
}

impl MultiQueryAttention {
    fn load(block: &Weights, channels: usize) -> Result<Self> {
        let weights = block.at("attn");
        let query_size = weights.rows_of("query.proj.weight")?;
        let head_dim = weights.rows_of("key.proj.weight")?;
        Ok(Self {
            norm: Norm::rms(&block.at("norm"), channels, EPSILON)?,
            // Rounding up makes the shape check fail unless the queries are whole heads.
            query: weights.linear("query.proj", channels, query_size.next_multiple_of(head_dim))?,
            key: KvProjection::load(&weights.at("key"), channels, head_dim)?,
            value: KvProjection::load(&weights.at("value"), channels, head_dim)?,
            output: weights.linear("output.proj", query_size, channels)?,
            head_dim,
            cache_type: weights.scratch_cache_type(),
        })
    }

    fn forward(&self, x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let x = x.map(|values| self.norm.forward(values, backend));
        let keys_and_values = [self.key.forward(&x, backend), self.value.forward(&x, backend)];
        let kv = CrossAttentionKv::new(backend, self.cache_type, self.head_dim, keys_and_values)?;
        let params = AttentionParams::for_head_dim(self.head_dim);
        Ok(x.map(|values| self.output.forward(kv.attend(self.query.forward(values), params))))
    }
}

impl KvProjection {
    fn load(weights: &Weights, channels: usize, head_dim: usize) -> Result<Self> {
        let downsample = weights
            .at("down_conv")
            .exists()
            .then(|| ConvNormAct::load(weights, ["down_conv", "norm"], channels, 2, None));
        Ok(Self {
            downsample: downsample.transpose()?,
            projection: weights.linear("proj", channels, head_dim)?,
        })
    }

    fn forward(&self, x: &FeatureMap, backend: &dyn Backend) -> Tensor<2> {
        let values = match &self.downsample {
            Some(downsample) => downsample.forward(x, backend).values,
            None => x.values.clone(),
        };
        self.projection.forward(values)
    }
}
