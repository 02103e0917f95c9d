//! Loads a model across a cluster, and runs the ranks that follow.

mod agree;
mod steps;

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

pub(super) use agree::{Seat, agree_on_cache};
pub(super) use steps::announce;

use super::load::{Loaded, download, load_share};
use super::{Options, Runner, Speculation};
use crate::backend::{gpu, session};
use crate::cluster::Group;
use crate::error::contain;
use crate::nn::{Pass, select};
use crate::{Cluster, Device, Error, Result, Split, machine};

/// The leader's hold on the other ranks. Dropping it lets them go.
pub(super) struct Followers {
    group: Arc<Group>,
    /// Of those in this process.
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Followers {
    fn drop(&mut self) {
        self.group.end();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

pub(super) fn lead(options: &Options, cluster: &Cluster) -> Result<Loaded> {
    if !cluster.is_leader() {
        return Err(Error::argument("cluster", "only rank 0 builds the model, and the others follow it"));
    }
    if cluster.local_ranks() > 1 {
        download(options)?;
    }
    let mut seats = take_seats(options, cluster)?.into_iter();
    let Some((own, seat)) = seats.next().filter(|(_, seat)| seat.group.size > 1) else {
        return load_share(options, None);
    };
    let mut followers = Followers { group: Arc::clone(&seat.group), threads: Vec::new() };
    let loaded = reporting(&seat.group, || {
        for (mut options, seat) in seats {
            options.monitor.caller = None;
            let thread = thread::Builder::new().name("hanzo-rank".into()).stack_size(machine::STACK_BYTES);
            // The leader hears of any failure.
            let thread = thread.spawn(move || drop(serve(&options, &seat)));
            followers
                .threads
                .push(thread.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?);
        }
        load_share(&own, Some(&seat))
    });
    loaded.map(|mut loaded| {
        loaded.runner.followers = Some(followers);
        loaded
    })
}

/// Computes this process's share until the leader drops the model.
pub(crate) fn follow(options: &Options) -> Result<()> {
    options.validate()?;
    let cluster = options.cluster.as_ref().filter(|cluster| !cluster.is_leader());
    let cluster =
        cluster.ok_or_else(|| Error::argument("cluster", "only its ranks other than 0 can follow"))?;
    take_seats(options, cluster)?.iter().try_for_each(|(options, seat)| serve(options, seat))
}

fn serve(options: &Options, seat: &Seat) -> Result<()> {
    let options =
        Options { draft_model: None, gamma: None, speculation: Speculation::Off, ..options.clone() };
    let outcome = reporting(&seat.group, || {
        let mut runner = load_share(&options, Some(seat))?.runner;
        loop {
            session(runner.backends.uses_gpu, || runner.follow_step(&seat.group))?;
        }
    });
    if seat.group.has_ended() { Ok(()) } else { outcome }
}

/// The other ranks would wait for ever for one that had left a step or a load.
pub(super) fn reporting<T>(group: &Group, work: impl FnOnce() -> Result<T>) -> Result<T> {
    contain(Error::Internal, work).inspect_err(|error| group.fail(error))
}

/// Joins the cluster, and gives each of this process's ranks its own device or threads.
fn take_seats(options: &Options, cluster: &Cluster) -> Result<Vec<(Options, Seat)>> {
    let count = cluster.local_ranks();
    let first = match options.device {
        Device::Auto if count > 1 => gpu::choose(&options.monitor).unwrap_or(Device::Cpu),
        device => device,
    };
    let nccl_devices: Option<Range<usize>> = match first {
        Device::Cuda(first) if cfg!(feature = "nccl") && count > 1 => {
            Some(first..first.saturating_add(count))
        }
        _ => None,
    };
    let is_slow = count > 1 && first != Device::Cpu && nccl_devices.is_none();
    let split = cluster.split.unwrap_or(if is_slow { Split::Layers } else { Split::Tensor });
    let nccl_devices = nccl_devices.filter(|_| split == Split::Tensor);
    let seat = |(index, group): (usize, Group)| {
        let mut own = options.clone();
        if count > 1 {
            own.threads = Some((options.threads.unwrap_or_else(machine::default_threads) / count).max(1));
            own.device = match first {
                Device::Cuda(first) => Device::Cuda(first.saturating_add(index)),
                Device::Wgpu(first) => Device::Wgpu(first.saturating_add(index)),
                shared => shared,
            };
            own.gpu_layers = nccl_devices.as_ref().map(|_| usize::MAX);
            if first == Device::Cpu {
                let available = options.available_memory.or_else(machine::available_memory);
                own.available_memory = available.map(|bytes| bytes / count as u64);
            }
        }
        (own, Seat { group: Arc::new(group), split, nccl_devices: nccl_devices.clone() })
    };
    Ok(cluster.join(&options.monitor)?.into_iter().enumerate().map(seat).collect())
}

impl Runner {
    pub fn group(&self) -> Option<Arc<Group>> {
        self.backends.rank.as_ref().map(|rank| Arc::clone(&rank.group))
    }

    fn follow_step(&mut self, group: &Group) -> Result<()> {
        let (step, images) = steps::receive(group, &*self.backends.outer)?;
        self.check_files()?;
        self.grow_cache(step.counts)?;
        let mut pass = Pass::new(&self.backends, &step, &mut self.cache, images);
        let hidden = self.model.stack.hidden(&step.output_rows(), &mut pass)?;
        let predicting = hidden.filter(|_| !self.model.head_share.is_whole());
        let predicting =
            predicting.and_then(|hidden| select(hidden, &step.outputs_that(false), pass.backend));
        predicting.map_or(Ok(()), |hidden| self.model.logits(hidden, pass.backend).map(drop))
    }
}
