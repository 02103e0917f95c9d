//! The layers that hanzo-engine's models are built from. An internal crate with no stable API.
//!
//! A model file asks [`weights::Weights`] for tensors by name, builds layers from them, and returns a [`LanguageModel`].
//! Layers never change once they are built. All that belongs to a step, such as the batch and the
//! [KV cache](kv_cache), comes in a [`ForwardContext`]. Activations are packed as `[tokens, hidden_size]`, with no
//! batch dimension and no padding.
//!
//! | Trait | Job | Implementations |
//! |---|---|---|
//! | [`Backbone`] | Token ids to hidden states | [`Decoder`] |
//! | [`Mixer`] | Lets tokens see each other | [`Attention`], [`LatentAttention`], [`GatedDeltaNet`], [`Mamba2`], [`ShortConv`] |
//! | [`FeedForward`] | Treats each token alone | [`GatedMlp`], [`Mlp`], [`SparseMoe`] |
//! | [`DraftHead`] | A hidden state to the logits of a draft token | [`MtpHead`] |
//! | [`Tower`] | An image or a sound to a decoder's embeddings | In the model files, mostly over an [`Encoder`] |
//!
//! Tensor parallelism is inside the layers. Each asks the weights for this rank's shard of its heads, columns or
//! experts, and ends with an all-reduce, so that no model file knows of it.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod attention;
mod batch_tables;
mod block_indexer;
mod block_sparse_attention;
mod compressed_attention;
mod compressor;
mod context;
mod convolution;
mod cross_attention;
mod decoder;
mod draft_head;
mod encoder;
mod expert_table;
mod gated_residual;
mod hyper_connection;
mod hyper_decoder;
mod indexer;
pub mod kv_cache;
mod latent_attention;
mod mlp;
mod model;
mod moe;
mod ngram_embedding;
mod ngram_lookup;
mod norm;
mod patches;
mod projection_norms;
mod recurrent;
mod relative_bias;
mod rope;
mod row_cache;
mod row_tables;
mod short_conv;
pub mod weights;

pub use attention::{Attention, AttentionTemperature, Heads, head_dim};
pub use batch_tables::{BatchTables, TableKeys};
pub use block_indexer::{BlockIndexer, BlockIndexerConfig};
pub use block_sparse_attention::BlockSparseAttention;
pub use compressed_attention::{CompressedAttention, CompressedAttentionConfig, Compression};
pub use context::{CrossAttentionInput, ForwardContext, MultimodalRows};
pub use convolution::{Convolution, FeatureMap, Padding, transposed};
pub use cross_attention::CrossAttention;
pub use decoder::{Decoder, DecoderLayer, FeedForwardMixer, ParallelBlock, Sublayer};
pub use draft_head::{DraftHead, DraftOutput, LoadDraftHead, MtpHead, MtpInput};
pub use encoder::{Encoder, EncoderAttentionContext, EncoderConfig, EncoderLayer, EncoderMask, EncoderNames};
pub use expert_table::ExpertTable;
pub use gated_residual::{FinalMix, GatedResidual, GatedResidualDecoder, StreamsConfig};
pub use hanzo_engine_backend::top_k_indices;
pub use hanzo_engine_types::{Router, RouterScoring};
pub use hyper_connection::{HyperConnection, HyperConnectionConfig, HyperHead};
pub use hyper_decoder::{HyperDecoder, HyperDecoderLayer};
pub use indexer::{Indexer, IndexerConfig};
pub use latent_attention::{LatentAttention, LatentAttentionConfig};
pub use mlp::{GatedMlp, Mlp, Scaled, SquaredReluMlp};
pub use model::{Backbone, CancelCheck, FeedForward, LanguageModel, Mixer, Tower, select_rows};
pub use moe::{ExpertGating, SparseMoe};
pub use ngram_embedding::{NgramConfig, WithNgramEmbedding};
pub use ngram_lookup::NgramHash;
pub use norm::Norm;
pub use patches::{
    NormalizationTable, NormalizedImage, PatchEmbedding, PatchPosition, axial_rope_table, bicubic_taps,
    block_order,
};
pub use recurrent::{GatedDeltaNet, Mamba2, RecurrentConfig};
pub use relative_bias::{bias_by_distance, relative_position_bucket};
pub use rope::{Rope, RopeConfig, inverse_frequencies};
pub use row_cache::RowCacheSpec;
pub use short_conv::ShortConv;
