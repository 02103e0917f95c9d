//! A panel's weights in the form that the dot-product instructions take, unpacked on demand or ahead of time.

use std::marker::PhantomData;

use crate::matrix::activations::{Input, SLAB};
use crate::matrix::layout::{Layout, QUADS, RUN, Unit};
use crate::microkernel::tile_panels;
use crate::quant::{BlockFormat, Codebook, MAX_GROUPS};
use crate::simd::{Simd, unroll};

const CACHE_LINE: usize = 64;
/// How far ahead of the kernels each panel is prefetched. At half of this, a step of four tokens is a fifth slower.
const PREFETCH_BYTES: usize = 8 << 10;
/// The most tiles that share the prefetching of a slab. It is a power of two.
const PREFETCHING_TILES: usize = 4;

/// One block of a panel. Each vector has a lane for each row.
pub(super) trait Operands<S: Simd> {
    /// The levels that multiply word number `word` of a run's activations.
    fn levels(&self, s: S, run: usize, word: usize) -> S::Int;
    /// Whether each two words' levels have been through [`Simd::zip_lanes`]. That is so only where the processor
    /// has the int8 matrix multiplication.
    fn is_zipped(&self, s: S) -> bool;
    /// The integer scale of a group.
    fn group_scale(&self, s: S, group: usize) -> S::Int;
    /// The integer minimums of two groups.
    fn group_mins(&self, s: S, pair: usize) -> S::Int;
    /// The scale of the block.
    fn scale(&self, s: S) -> S::Float;
    /// The scale of its minimums, negated if they are to be subtracted.
    fn min_scale(&self, s: S) -> S::Float;
    /// Prefetches a run's share of a later block. A whole block at once would stall on the miss queue.
    fn prefetch(&self, s: S, run: usize);
}

/// A block that is unpacked from the panel on demand.
pub(super) struct Packed<'a, Q> {
    units: &'a [Unit],
    codebook: &'a Codebook,
    format: PhantomData<Q>,
}

impl<'a, Q: BlockFormat> Packed<'a, Q> {
    #[inline(always)]
    pub fn new(units: &'a [Unit], codebook: &'a Codebook) -> Self {
        Self { units: &units[..Layout::<Q>::UNITS], codebook, format: PhantomData }
    }
}

impl<S: Simd, Q: BlockFormat> Operands<S> for Packed<'_, Q> {
    #[inline(always)]
    fn levels(&self, s: S, run: usize, word: usize) -> S::Int {
        let quad = if Input::<S, Q>::WIDENED { word / 2 } else { word };
        let mut codes = Layout::<Q>::codes(s, self.units, run, quad);
        if const { Q::SCHEME.has_codebook() } {
            codes = s.look_up(bytemuck::cast(self.codebook.levels), codes);
        }
        if Input::<S, Q>::WIDENED {
            return s.extend_byte(codes, word % 2);
        }
        if Input::<S, Q>::OFFSET { s.xor(codes, s.splat_int(0x8080_8080)) } else { codes }
    }

    #[inline(always)]
    fn is_zipped(&self, _: S) -> bool {
        false
    }

    #[inline(always)]
    fn group_scale(&self, s: S, group: usize) -> S::Int {
        Layout::<Q>::group_scale(s, self.units, group)
    }

    #[inline(always)]
    fn group_mins(&self, s: S, pair: usize) -> S::Int {
        Layout::<Q>::group_mins(s, self.units, pair)
    }

    #[inline(always)]
    fn scale(&self, s: S) -> S::Float {
        let scale = Layout::<Q>::scales(s, self.units);
        if const { Q::SCHEME.has_codebook() } { s.mul(scale, s.splat(self.codebook.unit)) } else { scale }
    }

    #[inline(always)]
    fn min_scale(&self, s: S) -> S::Float {
        let scale = Layout::<Q>::min_scales(s, self.units);
        if Q::SCHEME.groups() == 1 { scale } else { s.mul(scale, s.splat(-1.0)) }
    }

    #[inline(always)]
    fn prefetch(&self, s: S, run: usize) {
        prefetch_run::<S, Q>(
            s,
            self.units.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES),
            run,
            CACHE_LINE,
        );
    }
}

/// Prefetches as many addresses as a run has cache lines. They are `step` bytes apart, and those of the block's
/// first run begin at `start`.
#[inline(always)]
fn prefetch_run<S: Simd, Q: BlockFormat>(s: S, start: *const u8, run: usize, step: usize) {
    let lines = (Layout::<Q>::UNITS * size_of::<Unit>()).div_ceil(CACHE_LINE * Layout::<Q>::RUNS);
    for line in run * lines..(run + 1) * lines {
        s.prefetch(start.wrapping_add(line * step));
    }
}

/// The blocks of one slab of a panel, unpacked ahead of time.
pub(super) struct UnpackedSlab<S: Simd, Q> {
    levels: [S::Int; SLAB / 2],
    group_scales: [S::Int; MAX_GROUPS],
    group_mins: [S::Int; MAX_GROUPS / 2],
    scales: [S::Float; SLAB / RUN],
    min_scales: [S::Float; SLAB / RUN],
    blocks: usize,
    /// The slab to prefetch while this one is used. It may lie outside the matrix.
    later_slab: *const u8,
    /// How many of the first tiles prefetch it, each an equal part, so that memory is busy all the while.
    prefetching_tiles: usize,
    format: PhantomData<Q>,
}

impl<S: Simd, Q> Clone for UnpackedSlab<S, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, Q> Copy for UnpackedSlab<S, Q> {}

impl<S: Simd, Q: BlockFormat> UnpackedSlab<S, Q> {
    /// The length of a whole slab in a panel.
    pub const UNITS: usize = Input::<S, Q>::SLAB_BLOCKS * Layout::<Q>::UNITS;
    const PREFETCH_SLABS: usize = PREFETCH_BYTES.div_ceil(Self::UNITS * size_of::<Unit>());
    const QUAD_WORDS: usize = Input::<S, Q>::RUN_WORDS / QUADS;
    const RUN_WORDS: usize = Layout::<Q>::RUN_QUADS * Self::QUAD_WORDS;
    const BLOCK_WORDS: usize = Q::SCHEME.block / 4 * Self::QUAD_WORDS;

    /// An empty slab, which will be multiplied by `tiles` tiles of tokens.
    #[inline(always)]
    pub fn new(s: S, tiles: usize) -> Self {
        let (int, float) = (s.splat_int(0), s.splat(0.0));
        Self {
            levels: [int; _],
            group_scales: [int; _],
            group_mins: [int; _],
            scales: [float; _],
            min_scales: [float; _],
            blocks: 0,
            later_slab: std::ptr::null(),
            prefetching_tiles: PREFETCHING_TILES.min(1 << tiles.ilog2()),
            format: PhantomData,
        }
    }

    /// Unpacks slab number `index` of a panel.
    #[inline(always)]
    pub fn fill(&mut self, s: S, panel: &[Unit], index: usize, codebook: &Codebook) {
        let start = index * Self::UNITS;
        let slab = &panel[start..panel.len().min(start + Self::UNITS)];
        // After this panel's last slab comes the first slab of the panel in the same place of the next tile.
        let slabs = panel.len().div_ceil(Self::UNITS);
        let later = index + Self::PREFETCH_SLABS;
        let offset = later / slabs * tile_panels::<S>() * panel.len() + later % slabs * Self::UNITS;
        self.later_slab = panel.as_ptr().wrapping_add(offset).cast();

        let runs = Layout::<Q>::RUNS;
        let pairs = Layout::<Q>::GROUP_PAIRS;
        self.blocks = slab.len() / Layout::<Q>::UNITS;
        for (block, units) in slab.chunks_exact(Layout::<Q>::UNITS).enumerate() {
            let packed = Packed::<Q>::new(units, codebook);
            let levels = &mut self.levels[block * Self::BLOCK_WORDS..][..Self::BLOCK_WORDS];
            for run in 0..runs {
                unroll!(quad < Layout::<Q>::RUN_QUADS => {
                    for word in quad * Self::QUAD_WORDS..(quad + 1) * Self::QUAD_WORDS {
                        levels[run * Self::RUN_WORDS + word] = packed.levels(s, run, word);
                    }
                });
            }
            unroll!(quad < Layout::<Q>::LAST_QUADS => {
                levels[runs * Self::RUN_WORDS + quad] = packed.levels(s, runs, quad);
            });
            if Self::is_zipped(s) {
                for pair in levels.as_chunks_mut().0 {
                    *pair = s.zip_lanes(*pair);
                }
            }
            for group in 0..2 * pairs {
                self.group_scales[block * 2 * pairs + group] = packed.group_scale(s, group);
            }
            self.scales[block] = packed.scale(s);
            if Q::SCHEME.has_min() {
                self.min_scales[block] = packed.min_scale(s);
                for pair in 0..pairs {
                    self.group_mins[block * pairs + pair] = packed.group_mins(s, pair);
                }
            }
        }
    }

    #[inline(always)]
    fn is_zipped(s: S) -> bool {
        S::MAY_HAVE_INT8_MATMUL && !Q::SCHEME.is_ternary() && s.has_int8_matmul()
    }

    /// The number of blocks, which is less than usual in a panel's last slab.
    #[inline(always)]
    pub fn blocks(&self) -> usize {
        // The bound lets the compiler drop the checks on indices.
        self.blocks.min(Input::<S, Q>::SLAB_BLOCKS)
    }

    /// One block, as tile number `tile` sees it.
    #[inline(always)]
    pub fn block(&self, block: usize, tile: usize) -> Unpacked<'_, S, Q> {
        Unpacked { slab: self, block, tile }
    }
}

/// One block of an [`UnpackedSlab`].
pub(super) struct Unpacked<'a, S: Simd, Q> {
    slab: &'a UnpackedSlab<S, Q>,
    block: usize,
    tile: usize,
}

impl<S: Simd, Q> Clone for Unpacked<'_, S, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, Q> Copy for Unpacked<'_, S, Q> {}

impl<S: Simd, Q: BlockFormat> Operands<S> for Unpacked<'_, S, Q> {
    #[inline(always)]
    fn levels(&self, _: S, run: usize, word: usize) -> S::Int {
        let start = self.block * UnpackedSlab::<S, Q>::BLOCK_WORDS + run * UnpackedSlab::<S, Q>::RUN_WORDS;
        self.slab.levels[start + word]
    }

    #[inline(always)]
    fn is_zipped(&self, s: S) -> bool {
        UnpackedSlab::<S, Q>::is_zipped(s)
    }

    #[inline(always)]
    fn group_scale(&self, _: S, group: usize) -> S::Int {
        self.slab.group_scales[self.block * Q::SCHEME.groups() + group]
    }

    #[inline(always)]
    fn group_mins(&self, _: S, pair: usize) -> S::Int {
        self.slab.group_mins[self.block * Layout::<Q>::GROUP_PAIRS + pair]
    }

    #[inline(always)]
    fn scale(&self, _: S) -> S::Float {
        self.slab.scales[self.block]
    }

    #[inline(always)]
    fn min_scale(&self, _: S) -> S::Float {
        self.slab.min_scales[self.block]
    }

    #[inline(always)]
    fn prefetch(&self, s: S, run: usize) {
        let tiles = self.slab.prefetching_tiles;
        if self.tile < tiles {
            let blocks_before = self.tile * Input::<S, Q>::SLAB_BLOCKS + self.block;
            let offset = (blocks_before * Layout::<Q>::UNITS * size_of::<Unit>()) >> tiles.trailing_zeros();
            prefetch_run::<S, Q>(
                s,
                self.slab.later_slab.wrapping_add(offset),
                run,
                CACHE_LINE >> tiles.trailing_zeros(),
            );
        }
    }
}
