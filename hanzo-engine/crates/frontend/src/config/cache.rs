//! The size and the type of the KV cache, and the prefix cache in memory and on disk.

use std::path::PathBuf;

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::PagedCacheType;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::ValueKind::{Bytes, Count, OutputPath, Parsed};
use super::{Commands, EngineConfig, LoadOption, UsedBy, refuse_if};
use crate::Builder;
use crate::builder::expects::sealed::Expects;

#[derive(Clone, Debug, Default)]
pub(crate) struct CacheConfig {
    pub cache_type: PagedCacheType,
    pub block_size: Option<usize>,
    pub max_bytes: Option<u64>,
    /// Zero turns prefix caching off. With `None`, only bytes limit it.
    pub max_cached_sequences: Option<usize>,
    pub disk_folder: Option<PathBuf>,
    pub max_disk_bytes: Option<u64>,
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new(
        "max_cache_bytes",
        "with_max_cache_bytes",
        Bytes(Builder::with_max_cache_bytes),
        "The size that the cache may grow to, such as 512MiB",
    )
    .default("most of what the weights leave")
    .flag("--cache-size", "SIZE", Commands::Running)
    .flag_alias("paged-attn-gpu-memory")
    .toml("cache_size")
    .only_for(UsedBy::LanguageModels, |config| config.cache.max_bytes.is_some()),
    LoadOption::new(
        "cache_type",
        "with_cache_type",
        Parsed(|builder, text| Ok(builder.with_cache_type(text.parse()?))),
        "auto (F16), or f8e4m3 for half the size. The CPU also has q8, which is more accurate, and q4, which is smaller",
    )
    .default("auto")
    .flag("--paged-cache-type", "TYPE", Commands::Running)
    .python_type("Literal[\"auto\", \"f8e4m3\", \"q8\", \"q4\"]")
    .only_for(UsedBy::LanguageModels, |config| config.cache.cache_type != PagedCacheType::Auto),
    LoadOption::new(
        "block_size",
        "with_block_size",
        Count(Builder::with_block_size),
        "Prefixes are shared in whole blocks of this many tokens: a multiple of 16",
    )
    .default("16")
    .flag("--block-size", "TOKENS", Commands::Serving)
    .only_for(UsedBy::LanguageModels, |config| {
        config.cache.block_size.is_some_and(|size| size != KV_BLOCK_SIZE)
    }),
    LoadOption::new(
        "prefix_cache_n",
        "with_prefix_cache_n",
        Count(|builder, count| builder.with_prefix_cache_n(Some(count))),
        "The most finished requests whose prefixes are kept. 0 turns prefix caching off",
    )
    .default("as many as fit")
    .flag("--prefix-cache-n", "COUNT", Commands::Serving),
    LoadOption::new(
        "prefix_cache_dir",
        "with_prefix_cache_dir",
        OutputPath(Builder::with_prefix_cache_dir),
        "A folder that keeps long prompts' cache, so that it outlasts the process",
    )
    .flag("--prefix-cache-dir", "FOLDER", Commands::Running)
    .only_for(UsedBy::Generators, |config| config.cache.disk_folder.is_some()),
    LoadOption::new(
        "prefix_cache_dir_size",
        "with_prefix_cache_dir_bytes",
        Bytes(Builder::with_prefix_cache_dir_bytes),
        "The most that the prefix cache's folder holds",
    )
    .default("8GiB")
    .flag("--prefix-cache-dir-size", "SIZE", Commands::Running)
    .python("prefix_cache_dir_bytes"),
];

impl<Kind: Expects> Builder<Kind> {
    /// Limits the memory that the cache may grow to. The default is three quarters of what is available
    /// after loading. Requests that do not fit together take turns.
    pub fn with_max_cache_bytes(mut self, bytes: u64) -> Self {
        self.config.cache.max_bytes = Some(bytes);
        self
    }

    /// Chooses what keys and values are kept as.
    pub fn with_cache_type(mut self, kind: PagedCacheType) -> Self {
        self.config.cache.cache_type = kind;
        self
    }

    /// Shares prompts' prefixes in whole blocks of this many tokens: 16, the default, or a multiple of it.
    pub fn with_block_size(mut self, tokens: usize) -> Self {
        self.config.cache.block_size = Some(tokens);
        self
    }

    /// Caps the prefix cache at about this many finished requests. `None` turns prefix caching off.
    ///
    /// Without this call only its bytes limit it, and short prompts that were used once are evicted first.
    pub fn with_prefix_cache_n(mut self, sequences: Option<usize>) -> Self {
        self.config.cache.max_cached_sequences = Some(sequences.unwrap_or(0));
        self
    }

    /// Also keeps the cache of prompts of over 256 tokens in this folder, so that it outlasts the process.
    ///
    /// Models and processes can share a folder. The first load reads the weights through once more, to tell models apart.
    pub fn with_prefix_cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.config.cache.disk_folder = Some(folder.into());
        self
    }

    /// Limits the size of the prefix cache's folder. The default is 8 GiB, and what was used longest ago is deleted first.
    pub fn with_prefix_cache_dir_bytes(mut self, bytes: u64) -> Self {
        self.config.cache.max_disk_bytes = Some(bytes);
        self
    }
}

impl EngineConfig {
    pub(super) fn validate_cache(&self) -> Result<()> {
        let CacheConfig { block_size, max_cached_sequences, disk_folder, max_disk_bytes, .. } = &self.cache;
        let is_whole_blocks = block_size.is_none_or(|size| size > 0 && size.is_multiple_of(KV_BLOCK_SIZE));
        refuse_if(!is_whole_blocks, "block_size", format_args!("it must be a multiple of {KV_BLOCK_SIZE}"))?;
        refuse_if(
            disk_folder.is_some() && *max_cached_sequences == Some(0),
            "prefix_cache_dir",
            "prefix caching is turned off",
        )?;
        refuse_if(
            max_disk_bytes.is_some() && disk_folder.is_none(),
            "prefix_cache_dir_size",
            "it needs `prefix_cache_dir`",
        )
    }
}
