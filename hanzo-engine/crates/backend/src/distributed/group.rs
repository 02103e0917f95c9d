//! The operations that all ranks take part in.

use std::fmt::Display;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::{Links, MAX_FRAME_BYTES, Neighbours, wait_for};
use super::watch::{FAREWELL, Verdict, watch};

/// One rank's view of its cluster. Once any rank has failed, every operation does.
pub struct ProcessGroup {
    pub rank: usize,
    pub world_size: usize,
    ring: Mutex<Neighbours>,
    verdict: Arc<OnceLock<Verdict>>,
    watcher: Option<JoinHandle<()>>,
    finish: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl ProcessGroup {
    pub(super) fn start(Links { rank, size, ring, pulses, finish }: Links, caller: Reporter) -> Result<Self> {
        let verdict = Arc::new(OnceLock::new());
        let shared = Arc::clone(&verdict);
        let watcher = thread::Builder::new()
            .name("hanzo-pulse".into())
            .spawn(move || watch(rank, pulses, &shared, &caller))
            .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            rank,
            world_size: size,
            ring: ring.into(),
            verdict,
            watcher: Some(watcher),
            finish: finish.into(),
        })
    }

    pub fn check(&self) -> Result<()> {
        match self.verdict.get() {
            None => Ok(()),
            Some(Verdict::Ended) => Err(Error::Cluster("its leader has stopped".into())),
            Some(Verdict::Failed(reason)) => Err(Error::Cluster(reason.clone())),
        }
    }

    /// Whether the leader has finished, with nothing gone wrong.
    pub fn has_shut_down(&self) -> bool {
        self.verdict.get() == Some(&Verdict::Ended)
    }

    /// Lets the other ranks go.
    pub fn shut_down(&self) {
        self.settle(Verdict::Ended);
    }

    /// Tells the other ranks why this one cannot go on.
    pub fn fail(&self, reason: impl Display) {
        self.settle(Verdict::Failed(format!("on rank {}, {reason}", self.rank)));
    }

    fn settle(&self, verdict: Verdict) {
        let _ = self.verdict.set(verdict);
        self.watcher.iter().for_each(|watcher| watcher.thread().unpark());
    }

    /// Gives a message to the next rank: something small, and any number of floats.
    pub fn send(&self, head: &impl Serialize, values: &[f32]) -> Result<()> {
        self.pass(Some(&encode(head, values)?), false, || ()).map(drop)
    }

    pub fn receive<Head: DeserializeOwned>(&self) -> Result<(Head, Vec<f32>)> {
        decode(&self.pass(None, true, || ())?)
    }

    /// Receives what the leader sent, and passes it on to the ranks that have not had it.
    pub fn receive_and_forward<Head: DeserializeOwned>(&self) -> Result<(Head, Vec<f32>)> {
        let frame = self.pass(None, true, || ())?;
        self.pass((self.rank + 1 < self.world_size).then_some(&frame[..]), false, || ())?;
        decode(&frame)
    }

    /// Every rank's value, in order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        self.gather_frames(encode(own, &[])?, || ())?.iter().map(|frame| Ok(decode(frame)?.0)).collect()
    }

    /// Every rank's values, in order.
    pub fn all_gather_floats(&self, own: &[f32]) -> Result<Vec<Vec<f32>>> {
        let frames = self.gather_frames(bytes_of(own).collect(), || ())?;
        Ok(frames.iter().map(|frame| floats_of(frame).collect()).collect())
    }

    /// They are added in the order of the ranks, so that all get the same bits, whatever else is in the step.
    /// `meanwhile` is called again and again while it waits.
    pub fn all_reduce(&self, mut values: Vec<f32>, meanwhile: impl FnMut()) -> Result<Vec<f32>> {
        let frames = self.gather_frames(bytes_of(&values).collect(), meanwhile)?;
        if frames.iter().any(|frame| frame.len() != size_of_val(&values[..])) {
            return Err(out_of_step("a sum's parts differ in size"));
        }
        values.fill(0.0);
        for frame in &frames {
            values.iter_mut().zip(floats_of(frame)).for_each(|(sum, part)| *sum += part);
        }
        Ok(values)
    }

    fn gather_frames(&self, own: Vec<u8>, mut meanwhile: impl FnMut()) -> Result<Vec<Vec<u8>>> {
        let mut frames = vec![own];
        for latest in 0..self.world_size - 1 {
            frames.push(self.pass(Some(&frames[latest]), true, &mut meanwhile)?);
        }
        frames.reverse();
        frames.rotate_right((self.rank + 1) % self.world_size);
        Ok(frames)
    }

    /// Sends and receives at once, since ranks that all sent first would wait for each other.
    fn pass(&self, frame: Option<&[u8]>, receives: bool, mut meanwhile: impl FnMut()) -> Result<Vec<u8>> {
        let Neighbours { previous, next } = &mut *self.ring.lock().unwrap_or_else(PoisonError::into_inner);
        frame.into_iter().for_each(|frame| next.send(frame));
        let mut received = (!receives).then(Vec::new);
        wait_for(|| {
            self.check()?;
            let has_left = next.flush().map_err(|error| self.explain(&error))?;
            if received.is_none() {
                received = previous.receive(MAX_FRAME_BYTES).map_err(|error| self.explain(&error))?;
            }
            if has_left && received.is_none() {
                meanwhile();
            }
            Ok(received.take_if(|_| has_left))
        })
    }

    /// A broken link is seldom the cause, which its rank or the leader will soon give.
    fn explain(&self, error: &std::io::Error) -> Error {
        let started = Instant::now();
        let verdict = wait_for(|| {
            if started.elapsed() > FAREWELL {
                self.fail(format_args!("a link broke: {error}"));
            }
            self.check().map(|()| None::<std::convert::Infallible>)
        });
        let Err(error) = verdict;
        error
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.fail("the model was dropped");
        if let Some(watcher) = self.watcher.take() {
            let _ = watcher.join();
        }
        let finish = self.finish.get_mut().ok().and_then(Option::take);
        if let Some(finish) = finish.filter(|_| self.has_shut_down()) {
            finish();
        }
    }
}

fn out_of_step(fault: impl Display) -> Error {
    Error::Cluster(format!("its ranks are out of step: {fault}"))
}

fn bytes_of(values: &[f32]) -> impl Iterator<Item = u8> {
    values.iter().flat_map(|value| value.to_le_bytes())
}

fn floats_of(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// A line of JSON, and then the floats.
fn encode(head: &impl Serialize, values: &[f32]) -> Result<Vec<u8>> {
    let mut frame = serde_json::to_vec(head).map_err(out_of_step)?;
    frame.push(b'\n');
    frame.extend(bytes_of(values));
    Ok(frame)
}

fn decode<Head: DeserializeOwned>(frame: &[u8]) -> Result<(Head, Vec<f32>)> {
    let mut parts = frame.splitn(2, |&byte| byte == b'\n');
    let head = serde_json::from_slice(parts.next().unwrap_or_default()).map_err(out_of_step)?;
    Ok((head, parts.flat_map(floats_of).collect()))
}
