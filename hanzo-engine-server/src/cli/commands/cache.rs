//! `cache`: the downloaded models.

use anyhow::{Result, bail};
use hanzo_engine::{CachedModel, HubCache};

use super::{note, show};
use crate::cli::values::Bytes;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the downloaded models and their sizes
    List,
    /// Delete downloaded models, after listing them and asking
    Clean {
        /// Hub ids [default: all, even those that other tools downloaded]
        models: Vec<String>,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
}

impl Action {
    pub fn run(self) -> Result<()> {
        let cache = HubCache::default();
        let mut cached = cache.list()?;
        let Self::Clean { models, yes } = self else { return Ok(show(&table(&cache, &cached))?) };
        if let Some(absent) = models.iter().find(|&id| cached.iter().all(|model| model.id != *id)) {
            bail!("`{absent}` is not in {}; `cache list` shows what is", cache.path().display());
        }
        cached.retain(|model| models.is_empty() || models.contains(&model.id));
        show(&table(&cache, &cached))?;
        if cached.is_empty() {
            return Ok(());
        }
        if !yes {
            note("Other tools, such as transformers, share this cache. Delete the models above? [y/N]");
            let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
            if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
                bail!("nothing was deleted; answer y, or give --yes");
            }
        }
        cached.into_iter().try_for_each(CachedModel::delete)?;
        note("Deleted.");
        Ok(())
    }
}

fn table(cache: &HubCache, models: &[CachedModel]) -> String {
    let row = |model: &CachedModel| {
        let state = if model.is_partial { " (partial: `pull` finishes it)" } else { "" };
        format!("{:>10}  {}{state}\n", Bytes(model.bytes), model.id)
    };
    let rows: String = models.iter().map(row).collect();
    let total = Bytes(models.iter().map(|model| model.bytes).sum());
    format!("{rows}{total:>10}  in all, in {}\n", cache.path().display())
}
