//! A decoder whose blocks are joined by [hyper-connections](HyperConnection), and whose layers all have experts.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::distributed::Split;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;

use crate::batch_tables::ValueTable;
use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Shard};
use crate::{
    Backbone, ExpertTable, ForwardContext, HyperConnection, HyperHead, Mixer, Norm, SparseMoe, select_rows,
};

pub struct HyperDecoder {
    pub embedding: Linear,
    /// The part of the vocabulary whose embeddings this rank holds.
    pub embedding_shard: Shard,
    pub layers: Vec<HyperDecoderLayer>,
    pub hyper_head: HyperHead,
    pub final_norm: Norm,
}

pub struct HyperDecoderLayer {
    pub mixer_connection: HyperConnection,
    pub mixer: Box<dyn Mixer>,
    pub moe_connection: HyperConnection,
    pub moe: SparseMoe,
    /// With a table, a token's id chooses its experts, and the router only weights them.
    pub expert_table: Option<Arc<ExpertTable>>,
}

impl Backbone for HyperDecoder {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let backends = context.backends;
        let token_ids = &context.batch.tokens;
        // With pipeline parallelism, the streams pass from rank to rank, and return to the leader for the head.
        let pipeline_rank = backends.rank.as_deref().filter(|rank| rank.split == Split::Layers);
        let mut streams = match pipeline_rank {
            Some(rank) if !rank.is_leader() => context.receive_from_previous_rank(&rank.group)?,
            _ => {
                let embeddings = self.embedding_shard.embed(&self.embedding, token_ids, &*backends.main)?;
                Tensor::cat(vec![embeddings; self.hyper_head.config.streams], 1)
            }
        };

        for (index, layer) in self.layers.iter().enumerate() {
            if !backends.has_layer(index) {
                continue;
            }
            streams = moved_to(streams, Some(index), context);
            let backend = context.backend;
            streams =
                layer.mixer_connection.apply(streams, backend, |x| layer.mixer.forward(x, index, context))?;

            let mut experts =
                layer.expert_table.as_ref().map(|table| context.values(ValueTable::Experts(table.into())));
            // Nothing after the last mixer is cached, so only the output rows need to go on.
            if index + 1 == self.layers.len() {
                let Some(selected) = select_rows(streams, output_rows, backend) else { return Ok(None) };
                streams = selected;
                experts = experts.and_then(|experts| select_rows(experts, output_rows, backend));
            }

            let run_experts = |x| layer.moe.forward_with_experts(x, experts, backend);
            streams = layer.moe_connection.apply(streams, backend, run_experts)?;
        }

        if let Some(rank) = pipeline_rank {
            context.send_to_next_rank(streams, &rank.group)?;
            if !rank.is_leader() || output_rows.is_empty() {
                return Ok(None);
            }
            streams = context.receive_from_previous_rank(&rank.group)?;
        }
        let streams = moved_to(streams, None, context);
        let hidden = self.hyper_head.forward(streams, context.backend);
        Ok(Some(self.final_norm.forward(hidden, context.backend)))
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(|layer| layer.mixer.cache_spec()).collect()
    }

    fn has_experts(&self) -> bool {
        true
    }

    fn supports_cuda_graph(&self, _batch: &Batch) -> bool {
        true
    }
}

/// Switches to the backend of a layer, or with `None` to that of the head, and takes the streams to its device.
fn moved_to(streams: Tensor<2>, layer: Option<usize>, context: &mut ForwardContext) -> Tensor<2> {
    if context.switch_backend(layer) { streams.to_device(&context.backend.device()) } else { streams }
}
