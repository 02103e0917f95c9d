//! Memory that comes straight from the operating system, and goes straight back when dropped.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Numbered entries of one size: pages of positions, or recurrent states.
pub trait EntryStorage {
    /// The memory that one takes.
    fn entry_bytes(&self) -> usize;

    /// Makes entries `0..count` usable. Existing ones never move.
    fn grow(&mut self, count: usize) -> io::Result<()>;

    /// Calls `visit` with each part of an entry's memory.
    fn for_each_part(&mut self, number: u32, visit: impl FnMut(&mut [u8]));
}

/// Zeroed, page-aligned bytes that take no memory until they are written.
pub(crate) struct Buffer {
    map: MmapMut,
    used: Range<usize>,
}

impl Buffer {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self { map: MmapMut::map_anon(bytes)?, used: 0..bytes })
    }

    /// A buffer that will be filled and then read from end to end many times.
    pub(crate) fn with_huge_pages(bytes: usize) -> io::Result<Self> {
        if bytes < HUGE_PAGE || cfg!(not(target_os = "linux")) {
            return Self::new(bytes);
        }
        let map = MmapMut::map_anon(bytes + HUGE_PAGE)?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Only a hint, and only for whole pages: a partly used one would be wasted memory.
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

/// A slice whose interleaved parts are written by several threads.
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers promise that no two threads get the same element.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps this one may be alive.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies inside the borrowed slice, and the caller keeps it exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
