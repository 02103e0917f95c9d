//! Each operation in Burn's own terms, written to be plainly right. It is what the kernels are held to.

use burn::tensor::activation::{gelu, gelu_approximate, relu, sigmoid, silu, softmax};
use burn::tensor::{Device, Tensor};
use hanzo_engine_kernels::{Activation, CacheType, Isa, PAGE_TOKENS, Span};

use super::{Backend, HeadNorms, KvCache, LinearSource, Matrices};
use crate::Result;

#[derive(Clone)]
pub(super) struct PlainBackend(pub Device);

impl Backend for PlainBackend {
    fn device(&self) -> Device {
        self.0.clone()
    }

    fn matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        let dense = |&LinearSource { matrix: source, dtype, bias }: &LinearSource| {
            let mut values = vec![0.0; source.rows() * source.columns];
            let mut converted = vec![0; dtype.bytes_for(source.columns)];
            for (row, values) in values.chunks_exact_mut(source.columns).enumerate() {
                source.dtype.decode(source.row(row), values);
                if dtype != source.dtype {
                    dtype.encode(Isa::best(), values, &mut converted);
                    dtype.decode(&converted, values);
                }
            }
            let bias = bias.map_or_else(|| vec![0.0; source.rows()], <[f32]>::to_vec);
            (self.upload(values, source.columns), self.upload(bias, source.rows()))
        };
        Ok(Box::new(Dense(layers.iter().map(dense).collect())))
    }

    /// The cache is always f32 here.
    fn kv_cache(&self, _: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(Slots { backend: self.clone(), heads, head_dim, slots: Vec::new() })
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let ([tokens, width], [len]) = (x.dims(), weight.dims());
        let x = x.reshape([tokens * width / len, len]);
        let root = (x.clone() * x.clone()).mean_dim(1).add_scalar(epsilon).sqrt();
        (x / root * weight.unsqueeze()).reshape([tokens, width])
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        self.rms_norm(x.clone() - x.mean_dim(1), weight, epsilon) + bias.unsqueeze()
    }

    fn rotate(&self, heads: [Tensor<2>; 2], norms: Option<HeadNorms>, angles: Tensor<2>) -> [Tensor<2>; 2] {
        let [tokens, head_dim] = angles.dims();
        let halves =
            |tensor: Tensor<3>| [0, head_dim / 2].map(|start| tensor.clone().narrow(2, start, head_dim / 2));
        let [cos, sin] = halves(angles.reshape([tokens, 1, head_dim]));
        <dyn Backend>::normalize_heads(self, heads, norms).map(|x| {
            let [_, width] = x.dims();
            let [a, b] = halves(x.reshape([tokens, width / head_dim, head_dim]));
            let first = a.clone() * cos.clone() - b.clone() * sin.clone();
            Tensor::cat(vec![first, b * cos.clone() + a * sin.clone()], 2).reshape([tokens, width])
        })
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2> {
        let activated = match activation {
            Activation::Silu => silu(x),
            Activation::Gelu => gelu(x),
            Activation::GeluTanh => gelu_approximate(x),
            Activation::QuickGelu => sigmoid(x.clone().mul_scalar(1.702)) * x,
            Activation::Relu => relu(x),
            Activation::Tanh => x.tanh(),
        };
        factors.into_iter().fold(activated, Tensor::mul)
    }
}

/// Each matrix with its bias.
struct Dense(Vec<(Tensor<2>, Tensor<2>)>);

impl Matrices for Dense {
    fn multiply(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.0
            .iter()
            .map(|(matrix, bias)| x.clone().matmul(matrix.clone().transpose()) + bias.clone())
            .collect()
    }

    fn rows(&self, rows: &[u32]) -> Tensor<2> {
        Tensor::cat(rows.iter().map(|&row| self.0[0].0.clone().narrow(0, row as usize, 1)).collect(), 0)
    }
}

struct Slots {
    backend: PlainBackend,
    heads: usize,
    head_dim: usize,
    /// For each position of each page, a key and a value.
    slots: Vec<Option<[Tensor<2>; 2]>>,
}

impl KvCache for Slots {
    fn page_bytes(&self) -> usize {
        2 * PAGE_TOKENS * self.heads * self.head_dim * size_of::<f32>()
    }

    fn grow(&mut self, pages: usize, _: usize) -> Result<bool> {
        self.slots.resize(self.slots.len().max(pages * PAGE_TOKENS), None);
        Ok(false)
    }

    fn attend(
        &mut self,
        spans: &[Span],
        qkv: [Tensor<2>; 3],
        scale: f32,
        window: Option<usize>,
    ) -> Tensor<2> {
        let (mut outputs, mut first) = (Vec::new(), 0);
        for span in spans {
            let [queries, keys, values] = qkv.clone().map(|tensor| tensor.narrow(0, first, span.len));
            for token in 0..span.len {
                self.slots[slot(span, span.start + token)] =
                    Some([&keys, &values].map(|all| all.clone().narrow(0, token, 1)));
            }
            outputs.push(self.attend_span(span, queries.mul_scalar(scale), window.unwrap_or(usize::MAX)));
            first += span.len;
        }
        Tensor::cat(outputs, 0)
    }
}

impl Slots {
    fn attend_span(&self, span: &Span, queries: Tensor<2>, window: usize) -> Tensor<2> {
        let (end, [_, width], dim) = (span.start + span.len, queries.dims(), self.head_dim);
        let group = width / dim / self.heads;
        let [keys, values] = [0, 1].map(|part| {
            let rows = (0..end)
                .flat_map(|position| &self.slots[slot(span, position)])
                .map(|pair| pair[part].clone());
            let shared =
                Tensor::cat(rows.collect(), 0).reshape([end, self.heads, 1, dim]).repeat_dim(2, group);
            shared.reshape([end, self.heads * group, dim]).swap_dims(0, 1)
        });
        let sees = |token: usize, position: usize| {
            position <= token.saturating_add(span.ahead) && token.saturating_sub(position) < window
        };
        let mask = (span.start..end).flat_map(|token| {
            (0..end).map(move |position| if sees(token, position) { 0.0 } else { f32::MIN })
        });
        let queries = queries.reshape([span.len, self.heads * group, dim]).swap_dims(0, 1);
        let scores =
            queries.matmul(keys.swap_dims(1, 2)) + self.backend.upload(mask.collect(), end).unsqueeze();
        softmax(scores, 2).matmul(values).swap_dims(0, 1).reshape([span.len, width])
    }
}

fn slot(span: &Span, position: usize) -> usize {
    span.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}
