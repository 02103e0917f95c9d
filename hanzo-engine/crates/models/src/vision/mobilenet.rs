//! MobileNet V5, which is Gemma 3n's image encoder. No config states its blocks, so they are read off its tensors.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, FeatureMap, Norm, Padding, block_order};

const EPSILON: f32 = 1e-6;
/// How many of the last stages make the output.
const FUSED_STAGES: usize = 2;

pub(super) struct MobileNet {
    stem: Unit,
    stages: Vec<Vec<Block>>,
    fusion: Block,
    norm: Norm,
}

/// A filter, an RMS norm, and perhaps an activation.
struct Unit {
    filter: Filter,
    norm: Norm,
    activates: bool,
    outputs: usize,
}

enum Filter {
    Pointwise(Linear),
    Wide(Convolution),
}

struct Block {
    body: Body,
    scale: Option<Tensor<2>>,
    is_residual: bool,
    outputs: usize,
}

enum Body {
    Units(Vec<Unit>),
    Attention(Box<Attention>),
}

/// All its heads share one key and one value.
struct Attention {
    norm: Norm,
    queries: Linear,
    /// Each may first be made from fewer places.
    keys_and_values: [(Option<Unit>, Linear); 2],
    output: Linear,
    head_dim: usize,
    cache_type: CacheType,
}

impl MobileNet {
    pub fn load(model: &Weights, outputs: usize) -> Result<Self> {
        let stem = Unit::load(&model.at("conv_stem"), ["conv", "bn"], 3, 2, true)?;
        let (mut stages, mut widths) = (Vec::new(), vec![stem.outputs]);
        for stage in model.at("blocks").numbered_children() {
            let (mut blocks, mut width) = (Vec::new(), widths[stages.len()]);
            for weights in stage.numbered_children() {
                let block = Block::load(&weights, width, if blocks.is_empty() { 2 } else { 1 })?;
                width = block.outputs;
                blocks.push(block);
            }
            stages.push(blocks);
            widths.push(width);
        }
        let fusion = Block::load(&model.at("msfa.ffn"), widths.iter().rev().take(FUSED_STAGES).sum(), 1)?;
        if stages.len() < FUSED_STAGES || fusion.outputs != outputs {
            return Err(Error::InvalidModel(
                "its image encoder is not a MobileNet V5 of the stated width".into(),
            ));
        }
        let norm = Norm::rms(&model.at("msfa.norm"), outputs, EPSILON)?;
        Ok(Self { stem, stages, fusion: Block { is_residual: false, ..fusion }, norm })
    }

    /// From a square of pixels to one of `side` tokens.
    pub fn forward(
        &self,
        pixels: &FeatureMap,
        side: usize,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let (mut x, mut outputs) = (self.stem.forward(pixels, backend), Vec::new());
        for (index, stage) in self.stages.iter().enumerate() {
            for block in stage {
                still_wanted()?;
                x = block.forward(x, backend)?;
            }
            outputs.extend((index + FUSED_STAGES >= self.stages.len()).then(|| x.clone()));
        }
        let width = outputs[0].width;
        if !width.is_multiple_of(side) {
            return Err(Error::Unsupported(format!(
                "its image features, {width} a side, cannot be pooled to {side}"
            )));
        }
        let values =
            Tensor::cat(outputs.iter().map(|x| x.resize_nearest([width; 2], backend).values).collect(), 1);
        let (x, block) = (self.fusion.forward(FeatureMap { values, width }, backend)?.values, width / side);
        let x = backend
            .gather(&x, block_order([side; 2], block).into_iter().map(|[row, column]| row * width + column));
        Ok(self.norm.forward(
            backend.weighted_sum(x, vec![1.0 / (block * block) as f32; width * width], block * block),
            backend,
        ))
    }
}

impl Unit {
    fn load(
        weights: &Weights,
        [filter, norm]: [&str; 2],
        inputs: usize,
        stride: usize,
        activates: bool,
    ) -> Result<Self> {
        let layer = weights.at(filter);
        let (outputs, shape) = (layer.rows_of("weight")?, layer.shape_of("weight")?);
        let wide = |convolution: Convolution| {
            Filter::Wide(convolution.with_stride([stride; 2]).with_padding(Padding::Same))
        };
        let filter = match *shape {
            [_, 1, height @ (1..), width @ (1..)] => {
                wide(Convolution::depthwise(&layer, inputs, [height, width])?)
            }
            [_, _, height @ (1..), width @ (1..)] => {
                wide(Convolution::load(&layer, [inputs, outputs], [height, width])?)
            }
            _ => Filter::Pointwise(weights.linear(filter, inputs, outputs)?),
        };
        Ok(Self { filter, norm: Norm::rms(&weights.at(norm), outputs, EPSILON)?, activates, outputs })
    }

    fn forward(&self, x: &FeatureMap, backend: &dyn Backend) -> FeatureMap {
        let x = match &self.filter {
            Filter::Pointwise(layer) => x.clone().map(|values| layer.forward(values)),
            Filter::Wide(convolution) => convolution.forward(x, backend),
        };
        let x = x.map(|values| self.norm.forward(values, backend));
        if self.activates { x.map(|values| backend.activate(Activation::GeluTanh, values, None)) } else { x }
    }
}

impl Block {
    fn load(weights: &Weights, inputs: usize, stride: usize) -> Result<Self> {
        let start_stride = if weights.at("dw_mid").exists() { 1 } else { stride };
        let possible = [
            (["conv_exp", "bn1"], stride, true),
            (["conv_pwl", "bn2"], 1, false),
            (["dw_start.conv", "dw_start.bn"], start_stride, false),
            (["pw_exp.conv", "pw_exp.bn"], 1, true),
            (["dw_mid.conv", "dw_mid.bn"], stride, true),
            (["pw_proj.conv", "pw_proj.bn"], 1, false),
        ];
        let (mut units, mut outputs) = (Vec::new(), inputs);
        for (names, stride, activates) in
            possible.into_iter().filter(|([filter, _], ..)| weights.at(filter).exists())
        {
            let unit = Unit::load(weights, names, outputs, stride, activates)?;
            outputs = unit.outputs;
            units.push(unit);
        }
        let scale =
            weights.has("layer_scale.gamma").then(|| weights.dense_matrix("layer_scale.gamma", 1, outputs));
        let body = if units.is_empty() {
            Body::Attention(Box::new(Attention::load(weights, inputs)?))
        } else {
            Body::Units(units)
        };
        Ok(Self { body, scale: scale.transpose()?, is_residual: stride == 1 && inputs == outputs, outputs })
    }

    fn forward(&self, x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let own = match &self.body {
            Body::Units(units) => units.iter().fold(x.clone(), |x, unit| unit.forward(&x, backend)),
            Body::Attention(attention) => attention.forward(x.clone(), backend)?,
        };
        let own = own.map(|values| self.scale.iter().cloned().fold(values, Tensor::mul));
        Ok(if self.is_residual { own.map(|values| values + x.values) } else { own })
    }
}

impl Attention {
    fn load(block: &Weights, width: usize) -> Result<Self> {
        let weights = block.at("attn");
        let (inner, head_dim) = (weights.rows_of("query.proj.weight")?, weights.rows_of("key.proj.weight")?);
        let source = |weights: Weights| -> Result<_> {
            let fewer = weights
                .at("down_conv")
                .exists()
                .then(|| Unit::load(&weights, ["down_conv", "norm"], width, 2, false));
            Ok((fewer.transpose()?, weights.linear("proj", width, head_dim)?))
        };
        Ok(Self {
            norm: Norm::rms(&block.at("norm"), width, EPSILON)?,
            queries: weights.linear("query.proj", width, inner.next_multiple_of(head_dim))?,
            keys_and_values: [source(weights.at("key"))?, source(weights.at("value"))?],
            output: weights.linear("output.proj", inner, width)?,
            head_dim,
            cache_type: weights.scratch_cache_type(),
        })
    }

    fn forward(&self, x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let x = x.map(|values| self.norm.forward(values, backend));
        let seen = self.keys_and_values.each_ref().map(|(fewer, layer)| {
            layer.forward(fewer.iter().fold(x.clone(), |x, unit| unit.forward(&x, backend)).values)
        });
        let (memory, scoring) = (
            CrossAttentionKv::new(backend, self.cache_type, self.head_dim, seen)?,
            AttentionParams::for_head_dim(self.head_dim),
        );
        Ok(x.map(|values| self.output.forward(memory.attend(self.queries.forward(values), scoring))))
    }
}
