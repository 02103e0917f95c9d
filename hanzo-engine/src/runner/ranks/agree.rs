//! What ranks settle as they load: that they have one model, who has which layers, and the size of the cache.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::Rank;
use crate::cluster::Group;
use crate::runner::Options;
use crate::runner::open::Opened;
use crate::step::Shares;
use crate::weights::WeightBytes;
use crate::{Error, Result, Split};

/// A rank that has joined its cluster, and has loaded nothing.
pub(in crate::runner) struct Seat {
    pub group: Arc<Group>,
    pub split: Split,
    pub nccl_devices: Option<Range<usize>>,
}

impl Seat {
    /// Checks the model against the other ranks', and cuts `weights` down to this one's share.
    pub fn agree(&self, opened: &Opened, options: &Options, weights: &mut WeightBytes) -> Result<Arc<Rank>> {
        if opened.setup.reading.is_some() {
            return Err(Error::argument("cluster", "only a model that generates text can be divided"));
        }
        let facts = [
            ("model's files", opened.identity.glance()?),
            ("config or quantization", opened.fingerprint(options)?),
            ("split", format!("{:?}", self.split)),
        ];
        let all = self.group.gather(&facts.clone().map(|(_, fact)| fact))?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some((name, _)) =
                (0..facts.len()).find(|&at| theirs[at] != all[0][at]).map(|at| &facts[at])
            {
                let remedy = "give every rank the same model and options";
                return Err(Error::Cluster(format!("ranks 0 and {rank} differ in the {name}; {remedy}")));
            }
        }

        let (count, place, size) = (weights.layers.len(), self.group.rank, self.group.size);
        let (layers, parts) = match self.split {
            Split::Tensor => (0..count, size as u64),
            Split::Layers if count >= size => (count * place / size..count * (place + 1) / size, 1),
            Split::Layers => {
                return Err(Error::argument("split", format!("{size} ranks cannot share {count} layers")));
            }
        };
        for (layer, bytes) in
            weights.layers.iter_mut().enumerate().chain(weights.mappable.iter_mut().enumerate())
        {
            *bytes = if layers.contains(&layer) { *bytes / parts } else { 0 };
        }
        let (group, split, nccl_devices) = (Arc::clone(&self.group), self.split, self.nccl_devices.clone());
        Ok(Arc::new(Rank {
            group,
            split,
            layers,
            nccl_devices,
            whole_blocks: 0.into(),
            openers: Default::default(),
        }))
    }
}

/// The entries that every rank has room for, and the memory that each takes in all of them.
pub(in crate::runner) fn agree_on_cache(
    group: &Group,
    capacity: Shares,
    entry_bytes: Shares,
) -> Result<(Shares, Shares)> {
    let all = group.gather(&(capacity, entry_bytes))?;
    let least = all.iter().fold(capacity, |least, (theirs, _)| least.combine(*theirs, usize::min));
    Ok((least, Shares::sum(all.into_iter().map(|(_, bytes)| bytes))))
}
