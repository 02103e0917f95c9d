//! The process group: point-to-point messages and collectives, over a one-way ring of links.
//!
//! A message is a small header, encoded as one line of JSON, followed by any number of little-endian floats.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::heartbeat::{self, GRACE_PERIOD, StopReason};
use super::link::{Links, MAX_FRAME_BYTES, RingLinks, poll_until};
use super::spawn_error;

/// One rank's connection to the others. Once any rank has failed, every operation returns its error.
pub struct ProcessGroup {
    pub rank: usize,
    pub world_size: usize,
    ring: Mutex<RingLinks>,
    /// Set once, by this rank or by its heartbeat thread.
    stop_reason: Arc<OnceLock<StopReason>>,
    heartbeat_thread: Option<JoinHandle<()>>,
    finalize: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl ProcessGroup {
    /// Starts the heartbeat thread. The rank fails if `caller` is cancelled.
    pub(super) fn start(links: Links, caller: Reporter) -> Result<Self> {
        let Links { rank, world_size, ring, heartbeats, finalize } = links;
        let stop_reason = Arc::new(OnceLock::new());
        let shared_reason = Arc::clone(&stop_reason);
        let heartbeat_thread = thread::Builder::new()
            .name("hanzo-heartbeat".into())
            .spawn(move || heartbeat::run(rank, heartbeats, &shared_reason, &caller))
            .map_err(spawn_error)?;
        Ok(Self {
            rank,
            world_size,
            ring: Mutex::new(ring),
            stop_reason,
            heartbeat_thread: Some(heartbeat_thread),
            finalize: Mutex::new(finalize),
        })
    }

    /// Fails if the cluster has stopped.
    pub fn check(&self) -> Result<()> {
        match self.stop_reason.get() {
            None => Ok(()),
            Some(StopReason::Shutdown) => Err(Error::Cluster("its leader has stopped".into())),
            Some(StopReason::Failed(reason)) => Err(Error::Cluster(reason.clone())),
        }
    }

    /// Whether the leader has shut the cluster down cleanly.
    pub fn has_shut_down(&self) -> bool {
        self.stop_reason.get() == Some(&StopReason::Shutdown)
    }

    /// Tells the other ranks that there is no more work.
    pub fn shut_down(&self) {
        self.stop(StopReason::Shutdown);
    }

    /// Tells the other ranks why this one cannot go on.
    pub fn fail(&self, reason: impl Display) {
        self.stop(StopReason::Failed(format!("on rank {}, {reason}", self.rank)));
    }

    /// Records `reason`, unless there is an earlier one, and wakes the heartbeat thread to pass it on.
    fn stop(&self, reason: StopReason) {
        let _ = self.stop_reason.set(reason);
        if let Some(handle) = &self.heartbeat_thread {
            handle.thread().unpark();
        }
    }

    /// Sends a message to the next rank.
    pub fn send(&self, header: &impl Serialize, values: &[f32]) -> Result<()> {
        self.send_frame(Some(&encode(header, values)?))
    }

    /// Waits for a message from the previous rank.
    pub fn receive<Header: DeserializeOwned>(&self) -> Result<(Header, Vec<f32>)> {
        decode(&self.receive_frame()?)
    }

    /// A follower's half of a broadcast: receives the leader's message, and passes it on unless this rank is the last.
    pub fn receive_and_forward<Header: DeserializeOwned>(&self) -> Result<(Header, Vec<f32>)> {
        let frame = self.receive_frame()?;
        let is_last = self.rank + 1 == self.world_size;
        self.send_frame(if is_last { None } else { Some(&frame) })?;
        decode(&frame)
    }

    /// Returns every rank's `value`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let frames = self.all_gather_frames(encode(value, &[])?, || ())?;
        frames.iter().map(|frame| decode(frame).map(|(value, _)| value)).collect()
    }

    /// Returns every rank's `values`, in rank order.
    pub(super) fn all_gather_floats(&self, values: &[f32]) -> Result<Vec<Vec<f32>>> {
        let frames = self.all_gather_frames(to_bytes(values).collect(), || ())?;
        Ok(frames.iter().map(|frame| to_floats(frame).collect()).collect())
    }

    /// Sums `values` over all ranks, calling `while_waiting` repeatedly as it waits for them.
    ///
    /// This is an all-gather and a local sum in rank order, and not a reduce-scatter. Every rank thus gets the same
    /// bits, and they do not depend on what else is in the batch.
    pub fn all_reduce(&self, mut values: Vec<f32>, while_waiting: impl FnMut()) -> Result<Vec<f32>> {
        let frames = self.all_gather_frames(to_bytes(&values).collect(), while_waiting)?;
        if frames.iter().any(|frame| frame.len() != size_of_val(&values[..])) {
            return Err(out_of_step("the inputs of an all-reduce differ in size"));
        }
        values.fill(0.0);
        for frame in &frames {
            for (sum, value) in values.iter_mut().zip(to_floats(frame)) {
                *sum += value;
            }
        }
        Ok(values)
    }

    /// Ring all-gather: in each of `world_size - 1` rounds, a rank passes on the frame that it received last.
    fn all_gather_frames(&self, frame: Vec<u8>, mut while_waiting: impl FnMut()) -> Result<Vec<Vec<u8>>> {
        let mut frames = vec![frame];
        for round in 0..self.world_size - 1 {
            frames.push(self.exchange(Some(&frames[round]), true, &mut while_waiting)?);
        }
        // The frames came from `rank`, `rank - 1` and so on round the ring. Put rank 0's first.
        frames.reverse();
        frames.rotate_right((self.rank + 1) % self.world_size);
        Ok(frames)
    }

    fn send_frame(&self, frame: Option<&[u8]>) -> Result<()> {
        self.exchange(frame, false, || ())?;
        Ok(())
    }

    fn receive_frame(&self) -> Result<Vec<u8>> {
        self.exchange(None, true, || ())
    }

    /// Sends `outgoing`, if there is one, and receives a frame if `receives`. Otherwise the result is empty.
    ///
    /// The two make progress together, since a ring in which every rank finished sending first would deadlock.
    fn exchange(
        &self,
        outgoing: Option<&[u8]>,
        receives: bool,
        mut while_waiting: impl FnMut(),
    ) -> Result<Vec<u8>> {
        let RingLinks { previous, next } = &mut *self.ring.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(frame) = outgoing {
            next.send(frame);
        }
        let mut incoming = if receives { None } else { Some(Vec::new()) };
        poll_until(|| {
            self.check()?;
            let is_sent = next.flush().map_err(|error| self.root_cause(&error))?;
            if incoming.is_none() {
                incoming = previous.receive(MAX_FRAME_BYTES).map_err(|error| self.root_cause(&error))?;
            }
            if !is_sent {
                return Ok(None);
            }
            if incoming.is_none() {
                while_waiting();
            }
            Ok(incoming.take())
        })
    }

    /// A link usually breaks because some rank has failed. This waits briefly for that rank's reason to arrive by
    /// heartbeat, and blames `link_error` only if none does.
    fn root_cause(&self, link_error: &std::io::Error) -> Error {
        let started = Instant::now();
        let Err(error) = poll_until::<Infallible, Error>(|| {
            if started.elapsed() > GRACE_PERIOD {
                self.fail(format_args!("a link broke: {link_error}"));
            }
            self.check()?;
            Ok(None)
        });
        error
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // This does nothing if the cluster has already stopped.
        self.fail("the model was dropped");
        if let Some(handle) = self.heartbeat_thread.take() {
            let _ = handle.join();
        }
        if self.has_shut_down()
            && let Some(finalize) = self.finalize.get_mut().ok().and_then(Option::take)
        {
            finalize();
        }
    }
}

fn out_of_step(reason: impl Display) -> Error {
    Error::Cluster(format!("its ranks are out of step: {reason}"))
}

fn to_bytes(values: &[f32]) -> impl Iterator<Item = u8> {
    values.iter().flat_map(|value| value.to_le_bytes())
}

fn to_floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

fn encode(header: &impl Serialize, values: &[f32]) -> Result<Vec<u8>> {
    let mut frame = serde_json::to_vec(header).map_err(out_of_step)?;
    frame.push(b'\n');
    frame.extend(to_bytes(values));
    Ok(frame)
}

fn decode<Header: DeserializeOwned>(frame: &[u8]) -> Result<(Header, Vec<f32>)> {
    let mut parts = frame.splitn(2, |&byte| byte == b'\n');
    let header = serde_json::from_slice(parts.next().unwrap_or_default()).map_err(out_of_step)?;
    let values = to_floats(parts.next().unwrap_or_default()).collect();
    Ok((header, values))
}
