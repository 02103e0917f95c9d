//! Memory for weights and caches, and a way for threads to share an output.
//!
//! Large buffers are anonymous mappings rather than heap allocations, so they cost nothing until they are
//! written and go straight back to the operating system when dropped.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;

/// Growable storage for numbered entries of one size: KV blocks, or recurrent state slots.
pub trait EntryStorage {
    /// The size of one entry.
    fn entry_bytes(&self) -> usize;

    /// Makes entries `0..count` usable. Existing entries never move.
    fn grow(&mut self, count: usize) -> io::Result<()>;

    /// Calls `visit` with each contiguous part of an entry's memory, always in the same order.
    fn for_each_part(&mut self, number: u32, visit: impl FnMut(&mut [u8]));
}

/// Zeroed, page-aligned bytes that take no memory until they are written.
pub(crate) struct Buffer {
    map: MmapMut,
    /// The part of the mapping that is the buffer. The rest is padding for alignment to a huge page.
    used: Range<usize>,
}

impl Buffer {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self { map: MmapMut::map_anon(bytes)?, used: 0..bytes })
    }

    /// A buffer for weights, which are written once and then streamed many times. On Linux it asks for
    /// transparent huge pages, which save TLB misses.
    pub(crate) fn with_huge_pages(bytes: usize) -> io::Result<Self> {
        if bytes < HUGE_PAGE || cfg!(not(target_os = "linux")) {
            return Self::new(bytes);
        }
        let map = MmapMut::map_anon(bytes + HUGE_PAGE)?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // The advice is only a hint, so its failure is ignored. It covers only whole huge pages, since a
        // partly used one would waste memory.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes - bytes % HUGE_PAGE);
        Ok(Self { map, used: start..start + bytes })
    }

    #[inline(always)]
    pub(crate) fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[self.used.clone()])
    }

    #[inline(always)]
    pub(crate) fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[self.used.clone()])
    }
}

/// A [`Buffer`] that is filled from its start, while other threads read the part that has been filled.
pub(crate) struct AppendBuffer {
    map: MmapRaw,
    used: Range<usize>,
    /// The number of bytes that have been filled, which are never written again.
    len: AtomicUsize,
    appending: Mutex<()>,
}

impl AppendBuffer {
    pub(crate) fn with_huge_pages(capacity: usize) -> io::Result<Self> {
        let Buffer { map, used } = Buffer::with_huge_pages(capacity)?;
        Ok(Self { map: map.into(), used, len: AtomicUsize::new(0), appending: Mutex::new(()) })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.used.len()
    }

    /// The part that has been filled.
    #[inline(always)]
    pub(crate) fn as_slice(&self) -> &[u8] {
        let len = self.len.load(Ordering::Acquire);
        // SAFETY: `append` keeps `len` within the capacity, so these bytes are inside the mapping, which lives
        // as long as `self`. It wrote them before it released this `len`, and never writes them again.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.used.start), len) }
    }

    /// Has `write` fill the next `count` bytes. Panics if they do not fit.
    pub(crate) fn append(&self, count: usize, write: impl FnOnce(&mut [u8])) {
        let _turn = self.appending.lock().unwrap_or_else(PoisonError::into_inner);
        let len = self.len.load(Ordering::Relaxed);
        assert!(count <= self.capacity() - len);
        // SAFETY: the assertion keeps these bytes inside the mapping, which is writable and initialized.
        // Readers see only the bytes before them, and the lock keeps out any other writer.
        write(unsafe {
            std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.used.start + len), count)
        });
        self.len.store(len + count, Ordering::Release);
    }
}

/// A mutable slice from which several threads take disjoint parts.
///
/// Tasks often write interleaved parts of an output, such as some columns of every row, which `split_at_mut`
/// cannot express.
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared reference gives access to the elements only through `part`, whose callers guarantee that
// parts that are alive together never overlap. Each element is thus used by one thread at a time, for which
// `T: Send` is enough.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// Elements `start..start + len`. Panics if they are out of bounds.
    ///
    /// # Safety
    ///
    /// While the result is alive, no other result of this method that overlaps it may be alive, on any
    /// thread.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the assertion keeps the range inside the slice given to `new`, which is aligned,
        // initialized and mutably borrowed for as long as `self` lives. The caller guarantees that no other
        // live reference overlaps the range.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
