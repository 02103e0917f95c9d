//! Matrices that are multiplied straight from the rows of a memory-mapped file.
//!
//! Each task then transposes its own panels into a [`PanelScratch`], which gives the same bits as repacking.
//! That lets a model start before any of it has been repacked, and run though it is larger than the memory.
//!
//! A matrix that is to be repacked waits in its [`Cpu`]'s queue, and [`Cpu::repack_slice`] moves it into memory
//! a few megabytes at a time. Matmuls use each slice as soon as it is there, and the file's pages are given
//! back, so no weight is resident twice.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use super::source::MappedRows;
use super::{MappedBytes, panels};
use crate::Cpu;
use crate::buffer::AppendBuffer;
use crate::microkernel::PANEL;
use crate::simd::Isa;

/// A slice takes a millisecond or two, and gives each thread huge pages of its own to fault in.
const SLICE_BYTES_PER_THREAD: usize = 4 << 20;
/// A slice is resident twice while it is repacked.
const MAX_SLICE_BYTES: usize = 64 << 20;

/// The sum of [`MappedStack::bytes_to_repack`] over the process.
static BYTES_TO_REPACK: AtomicUsize = AtomicUsize::new(0);

/// The memory that all the matrices of this process have yet to take, as they are repacked. The system still
/// counts it as available.
pub fn memory_reserved_for_repacking() -> usize {
    BYTES_TO_REPACK.load(Ordering::Relaxed)
}

/// What becomes of a matrix whose rows are in a memory-mapped file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residency {
    /// [`Cpu::repack_slice`] moves it into memory.
    RepackedLater,
    /// It stays in the file, and the system decides how much of it is in memory.
    Offloaded,
}

/// A stack of matrices, whose panels are numbered from the first matrix to the last.
pub(super) struct MappedStack {
    isa: Isa,
    panel_bytes: usize,
    panels_per_matrix: usize,
    /// Emptied once all is repacked, which lets the files go.
    matrices: RwLock<Vec<MappedRows>>,
    /// The leading panels that have been repacked. It has no capacity if the stack is offloaded.
    repacked: AppendBuffer,
}

impl MappedStack {
    pub fn new(isa: Isa, matrices: Vec<MappedRows>, residency: Residency) -> io::Result<Self> {
        let first = matrices[0].source();
        let panel_bytes = first.dtype.packed_bytes(PANEL, first.columns);
        let panels_per_matrix = first.rows().div_ceil(PANEL);
        let capacity = match residency {
            Residency::RepackedLater => matrices.len() * panels_per_matrix * panel_bytes,
            Residency::Offloaded => 0,
        };
        let repacked = AppendBuffer::with_huge_pages(capacity)?;
        BYTES_TO_REPACK.fetch_add(capacity, Ordering::Relaxed);
        Ok(Self { isa, panel_bytes, panels_per_matrix, matrices: RwLock::new(matrices), repacked })
    }

    /// The leading panels that have been repacked.
    #[inline]
    pub fn repacked(&self) -> &[u8] {
        self.repacked.as_slice()
    }

    /// A range of panels. Unless all of them have been repacked, they are transposed into `scratch`.
    #[inline]
    pub fn panels<'a>(&'a self, panels: Range<usize>, scratch: &'a mut PanelScratch) -> &'a [u8] {
        match self.repacked().get(panels.start * self.panel_bytes..panels.end * self.panel_bytes) {
            Some(repacked) => repacked,
            None => self.panels_from_file(panels, scratch),
        }
    }

    fn panels_from_file<'a>(&'a self, panels: Range<usize>, scratch: &'a mut PanelScratch) -> &'a [u8] {
        let matrices = self.matrices();
        if matrices.is_empty() {
            // Another thread has just finished the repacking.
            return &self.repacked()[panels.start * self.panel_bytes..panels.end * self.panel_bytes];
        }
        let packed = scratch.bytes(panels.len() * self.panel_bytes);
        for (number, panel) in panels.zip(packed.chunks_exact_mut(self.panel_bytes)) {
            self.pack(&matrices, number, panel);
        }
        packed
    }

    fn pack(&self, matrices: &[MappedRows], number: usize, panel: &mut [u8]) {
        let source = matrices[number / self.panels_per_matrix].source();
        panels::pack(self.isa, source, number % self.panels_per_matrix, source.dtype, panel);
    }

    /// Has the system start to read these matrices from the disk, if the stack is offloaded.
    pub fn read_ahead(&self, indices: &[u32]) {
        if self.repacked.capacity() > 0 {
            return;
        }
        let matrices = self.matrices();
        for &index in BTreeSet::from_iter(indices) {
            let matrix = &matrices[index as usize];
            matrix.span(0..matrix.source().rows()).read_ahead();
        }
    }

    fn bytes_to_repack(&self) -> usize {
        self.repacked.capacity() - self.repacked().len()
    }

    /// Repacks the next panels on all threads. Only one thread may call this at a time.
    fn repack_slice(&self, cpu: &Cpu) {
        let slice_bytes = MAX_SLICE_BYTES.min(SLICE_BYTES_PER_THREAD * cpu.pool.threads());
        let len = slice_bytes.next_multiple_of(self.panel_bytes).min(self.bytes_to_repack());
        let first = self.repacked().len() / self.panel_bytes;
        let matrices = self.matrices();
        self.repacked.append(len, |slice| {
            cpu.pool.for_chunks(slice, self.panel_bytes, |index, panel| {
                self.pack(&matrices, first + index, panel)
            });
        });
        BYTES_TO_REPACK.fetch_sub(len, Ordering::Relaxed);
        self.release(&matrices, first..first + len / self.panel_bytes);
        drop(matrices);
        if self.bytes_to_repack() == 0 {
            self.matrices.write().unwrap_or_else(PoisonError::into_inner).clear();
        }
    }

    /// Gives back the pages of the files that a range of panels came from.
    fn release(&self, matrices: &[MappedRows], panels: Range<usize>) {
        for index in panels.start / self.panels_per_matrix..panels.end.div_ceil(self.panels_per_matrix) {
            let first_panel = index * self.panels_per_matrix;
            let start = panels.start.saturating_sub(first_panel) * PANEL;
            let end = ((panels.end - first_panel) * PANEL).min(matrices[index].source().rows());
            matrices[index].span(start..end).release();
        }
    }

    fn matrices(&self) -> RwLockReadGuard<'_, Vec<MappedRows>> {
        self.matrices.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for MappedStack {
    fn drop(&mut self) {
        BYTES_TO_REPACK.fetch_sub(self.bytes_to_repack(), Ordering::Relaxed);
    }
}

/// The stacks that are still to be repacked, in the order in which they were loaded.
#[derive(Default)]
pub(crate) struct RepackQueue(Mutex<VecDeque<Arc<MappedStack>>>);

impl RepackQueue {
    pub(super) fn push(&self, stack: Arc<MappedStack>) {
        self.lock().push_back(stack);
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<MappedStack>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cpu {
    /// Repacks a few megabytes of the matrices that [`load`](Self::load) left for later, on all threads.
    pub fn repack_slice(&self) {
        let mut queue = self.repack_queue.lock();
        let Some(stack) = queue.front() else { return };
        stack.repack_slice(self);
        if stack.bytes_to_repack() == 0 {
            queue.pop_front();
        }
    }

    /// How much [`repack_slice`](Self::repack_slice) has left to do.
    pub fn bytes_to_repack(&self) -> usize {
        self.repack_queue.lock().iter().map(|stack| stack.bytes_to_repack()).sum()
    }
}

// These only advise the system, so a failure is ignored.
impl MappedBytes {
    /// Stops counting the pages against this process. They stay in the system's page cache.
    fn release(&self) {
        #[cfg(unix)]
        {
            /// A page fault maps its neighbours too, even released ones, up to an aligned range of this size.
            const FAULT_BYTES: usize = 2 << 20;
            let start = self.bytes.start - self.bytes.start % FAULT_BYTES;
            let len = self.bytes.end.next_multiple_of(FAULT_BYTES).min(self.map.len()) - start;
            // SAFETY: the range is inside the map, which is of a file and is read-only. So a page that is
            // dropped here holds the same bytes when it is next read, and no reference sees a change.
            let _ =
                unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
        }
        #[cfg(windows)]
        windows::release(&self.map[self.bytes.clone()]);
    }

    /// Queues reads of all the pages that are not in memory. Page faults would wait for a few at a time.
    fn read_ahead(&self) {
        #[cfg(unix)]
        {
            /// Linux cuts each piece of advice to the disk's read-ahead window, which is seldom smaller.
            const ADVICE_BYTES: usize = 128 << 10;
            for start in self.bytes.clone().step_by(ADVICE_BYTES) {
                let len = ADVICE_BYTES.min(self.bytes.end - start);
                let _ = self.map.advise_range(memmap2::Advice::WillNeed, start, len);
            }
        }
        #[cfg(windows)]
        windows::read_ahead(&self.map[self.bytes.clone()]);
    }
}

/// Windows's counterparts of `madvise`, which `memmap2` does not offer.
#[cfg(windows)]
mod windows {
    use std::ffi::c_void;

    /// A `WIN32_MEMORY_RANGE_ENTRY`.
    #[repr(C)]
    struct MemoryRange {
        start: *const u8,
        len: usize,
    }

    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GetCurrentProcess() -> *mut c_void;
        fn PrefetchVirtualMemory(
            process: *mut c_void,
            count: usize,
            ranges: *const MemoryRange,
            flags: u32,
        ) -> i32;
        fn VirtualUnlock(start: *const u8, len: usize) -> i32;
    }

    /// Unlocking pages that are not locked takes them out of the working set.
    pub(super) fn release(bytes: &[u8]) {
        // SAFETY: the range is mapped, since it is borrowed, and the call changes none of its contents.
        unsafe { VirtualUnlock(bytes.as_ptr(), bytes.len()) };
    }

    pub(super) fn read_ahead(bytes: &[u8]) {
        let range = MemoryRange { start: bytes.as_ptr(), len: bytes.len() };
        // SAFETY: the handle is this process's own, and the call reads the one entry in `range`. That names
        // memory which is mapped, since it is borrowed, and whose contents the call does not change.
        unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0) };
    }
}

/// Memory for the panels of one task. Each thread uses the same again, so that it is in the cache.
#[derive(Default)]
pub(super) struct PanelScratch(Option<Vec<u32>>);

thread_local! {
    static SPARE_SCRATCH: Cell<Vec<u32>> = const { Cell::new(Vec::new()) };
}

impl PanelScratch {
    /// Bytes that start on a cache line, and hold whatever their last user left.
    fn bytes(&mut self, len: usize) -> &mut [u8] {
        const LINE: usize = 64;
        let words = self.0.get_or_insert_with(|| SPARE_SCRATCH.take());
        words.resize(words.len().max((len + LINE).div_ceil(size_of::<u32>())), 0);
        let bytes = bytemuck::cast_slice_mut::<_, u8>(words);
        let start = bytes.as_ptr().addr().wrapping_neg() % LINE;
        &mut bytes[start..start + len]
    }
}

impl Drop for PanelScratch {
    #[inline]
    fn drop(&mut self) {
        if let Some(words) = self.0.take() {
            SPARE_SCRATCH.set(words);
        }
    }
}
