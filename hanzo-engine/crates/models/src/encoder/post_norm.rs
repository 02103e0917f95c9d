//! BERT's forward pass: normalized embeddings, and then layers that normalize after each residual sum.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_cpu::{AttentionParams, EncoderAttentionParams};
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::Linear;
use hanzo_engine_layers::{
    Backbone, EncoderAttentionContext, EncoderLayer, ForwardContext, Heads, Norm, Rope, bias_by_distance,
    select_rows,
};

pub(crate) struct PostNormEncoder {
    pub word_embeddings: Linear,
    pub position_embeddings: Option<Tensor<2>>,
    /// A row for the first of a pair of texts, and perhaps one for the second.
    pub token_type_embeddings: Option<Tensor<2>>,
    pub embedding_norm: Norm,
    pub heads: Heads,
    pub positions: Positions,
    pub layers: Vec<EncoderLayer>,
}

/// How attention learns where tokens are.
pub(crate) enum Positions {
    /// Only from the position embeddings.
    InEmbeddings,
    Rotary(Rope),
    /// From a bias on the scores. `bucket` maps a key's position minus the query's to a row of `table`.
    RelativeBias {
        table: Box<Tensor<2>>,
        bucket: fn(isize) -> usize,
    },
}

impl PostNormEncoder {
    fn embed(&self, batch: &Batch, backend: &dyn Backend) -> Tensor<2> {
        let mut x = self.word_embeddings.embed(&batch.tokens);
        if let Some(table) = &self.token_type_embeddings {
            let has_second_type = table.dims()[0] > 1;
            let mut token_types = Vec::with_capacity(batch.tokens.len());
            for sequence in &batch.sequences {
                let second_start =
                    sequence.metadata.second_text_start.filter(|_| has_second_type).unwrap_or(usize::MAX);
                token_types
                    .extend(sequence.positions().map(|position| usize::from(position >= second_start)));
            }
            x = x + backend.gather(table, token_types.into_iter());
        }
        if let Some(table) = &self.position_embeddings {
            x = x + backend.gather(table, batch.positions());
        }
        self.embedding_norm.forward(x, backend)
    }
}

impl Backbone for PostNormEncoder {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let backend = context.backend;
        let batch = context.batch;
        let mut rope_table = None;
        let mut bias = None;
        match &self.positions {
            Positions::InEmbeddings => {}
            Positions::Rotary(rope) => {
                rope_table = Some(backend.upload(rope.table(batch), rope.rotary_dim()))
            }
            Positions::RelativeBias { table, bucket } => {
                let longest = batch.sequences.iter().map(|sequence| sequence.len).max().unwrap_or(1);
                bias = Some(bias_by_distance(table, longest, bucket, backend));
            }
        }
        let spans = batch.attention_spans(false);
        let mut attention_context = EncoderAttentionContext {
            backend,
            cache: context.cache.kv_cache(0),
            spans: &spans,
            query_spans: None,
            head_dim: self.heads.head_dim,
            params: AttentionParams::for_head_dim(self.heads.head_dim),
            rope_table: rope_table.as_ref(),
        };

        let lens = Vec::from_iter(batch.sequences.iter().map(|sequence| sequence.len));
        let mut x = self.embed(batch, backend);
        for (index, layer) in self.layers.iter().enumerate() {
            let attended = match &bias {
                Some(bias) => {
                    let qkv = layer.qkv.forward_each(x.clone());
                    let params = EncoderAttentionParams::for_head_dim(self.heads.head_dim);
                    layer.output.forward(backend.encoder_attention(qkv, &lens, params, Some(bias)))
                }
                None => layer.attend(x.clone(), &mut attention_context),
            };
            x = attended + x;
            // After the last attention block, only the output rows need to go on.
            if index + 1 == self.layers.len() {
                let Some(selected) = select_rows(x, output_rows, backend) else { return Ok(None) };
                x = selected;
            }
            x = layer.attention_norm.forward(x, backend);
            x = layer.feed_forward.forward(x.clone(), backend)? + x;
            x = layer.feed_forward_norm.forward(x, backend);
        }
        Ok(Some(x))
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        vec![shared_cache(self.heads)]
    }
}

/// A text is computed in one step, so no keys or values outlive their layer, and all the layers with these heads can use
/// one cache.
pub(crate) fn shared_cache(heads: Heads) -> CacheSpec {
    CacheSpec::Attention { kv_heads: heads.kv_heads, head_dim: heads.head_dim, window: None }
}
