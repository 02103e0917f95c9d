//! Transposes sixteen stored rows into a panel, with vector instructions.
//!
//! Until a matrix has been repacked, each of its matmuls does this, so it must keep up with the memory. All
//! of it rests on [`transpose`], which gives each row a lane. The fields of sixteen blocks are then unpacked
//! at once, with the shifts and masks that [`QuantBlock`](crate::QuantBlock) applies to one.

use bytemuck::{cast, cast_slice_mut, pod_read_unaligned};

use super::layout::{Layout, Unit, move_field};
use crate::microkernel::PANEL;
use crate::quant::{BlockFormat, Codes, GroupScales, MAX_BLOCK, MAX_GROUPS, Plane};
use crate::simd::{Quarter, Simd, enable};

/// The bytes of each row that one [`transpose`] takes.
const WINDOW: usize = size_of::<Quarter>();
const LINE: usize = 64;
/// How far ahead each row is prefetched. The processor's own prefetcher cannot follow sixteen short rows.
const PREFETCH_BYTES: usize = 1024;

/// The stored bytes of a panel's rows, all of one length.
pub(super) type Rows<'a> = [&'a [u8]; PANEL];

/// Fills a panel of quantized blocks. `next` is only prefetched.
pub(super) fn blocks<S: Simd, Q: BlockFormat>(s: S, rows: &Rows, next: &Rows, panel: &mut [u8]) {
    let panel = cast_slice_mut::<_, Unit>(panel);
    enable!(s, {
        let mut prefetcher = Prefetcher::new(rows, next);
        let mut lanes = BlockLanes::new(s);
        for (index, packed) in panel.chunks_exact_mut(Layout::<Q>::UNITS).enumerate() {
            let start = index * Q::SCHEME.bytes;
            prefetcher.advance(s, start);
            lanes.read::<Q>(s, &narrow(rows, start, Q::SCHEME.bytes));
            Layout::<Q>::put(s, &lanes, packed);
        }
    });
}

/// Fills a panel of floats, whose elements have two or four bytes. `next` is only prefetched.
pub(super) fn floats<S: Simd>(s: S, element_bytes: usize, rows: &Rows, next: &Rows, panel: &mut [u8]) {
    let (whole_lines, rest) = panel.split_at_mut(rows[0].len() / LINE * LINE * PANEL);
    let whole_lines = cast_slice_mut::<_, [[Unit; 2]; LINE / 4]>(whole_lines);
    enable!(s, {
        let mut prefetcher = Prefetcher::new(rows, next);
        for (index, columns) in whole_lines.iter_mut().enumerate() {
            prefetcher.advance(s, index * LINE);
            let lines = narrow(rows, index * LINE, LINE);
            for (window, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let words = transpose(s, &lines, window * WINDOW);
                for at in 0..4 {
                    columns[at] = if element_bytes == 4 {
                        cast(words[at])
                    } else {
                        [s.low_halves(words[at]), s.low_halves(s.shift_right(words[at], 16))]
                    };
                }
            }
        }
    });
    let start = whole_lines.len() * LINE;
    for (index, element) in rest.chunks_exact_mut(element_bytes).enumerate() {
        let column = index / PANEL;
        element.copy_from_slice(&rows[index % PANEL][start + column * element_bytes..][..element_bytes]);
    }
}

/// The bytes `start..start + len` of each row.
#[inline(always)]
fn narrow<'a>(rows: &Rows<'a>, start: usize, len: usize) -> Rows<'a> {
    let mut parts = *rows;
    for part in &mut parts {
        *part = &part[start..start + len];
    }
    parts
}

/// Reads four words of each row from offset `at` on. Vector `i` has each row's word `i`, in the row's lane.
#[inline(always)]
fn transpose<S: Simd>(s: S, rows: &Rows, at: usize) -> [S::Int; 4] {
    let mut joined = [s.splat_int(0); 4];
    for first in 0..4 {
        let mut quarters = [[0; 4]; 4];
        for quarter in 0..4 {
            quarters[quarter] = pod_read_unaligned(&rows[4 * quarter + first][at..at + WINDOW]);
        }
        joined[first] = s.join(quarters);
    }
    let even_rows = s.zip(joined[0], joined[2]);
    let odd_rows = s.zip(joined[1], joined[3]);
    let [first, second] = s.zip(even_rows[0], odd_rows[0]);
    let [third, fourth] = s.zip(even_rows[1], odd_rows[1]);
    [first, second, third, fourth]
}

/// Prefetches a panel's rows ahead of their reader, and goes on into the rows of the next panel.
struct Prefetcher<'a> {
    rows: &'a Rows<'a>,
    next: &'a Rows<'a>,
    distance: usize,
    /// The reader's offset at which the next line of each row is to be prefetched.
    due: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    fn new(rows: &'a Rows, next: &'a Rows) -> Self {
        Self { rows, next, distance: PREFETCH_BYTES.min(rows[0].len()), due: 0 }
    }

    #[inline(always)]
    fn advance<S: Simd>(&mut self, s: S, offset: usize) {
        while self.due <= offset {
            let ahead = self.due + self.distance;
            let (rows, at) = match ahead.checked_sub(self.rows[0].len()) {
                None => (self.rows, ahead),
                Some(beyond) => (self.next, beyond),
            };
            for row in rows {
                s.prefetch(row.as_ptr().wrapping_add(at));
            }
            self.due += LINE;
        }
    }
}

/// One block from each of sixteen rows, with its fields unpacked. Each lane belongs to one row.
pub(super) struct BlockLanes<S: Simd> {
    /// In the low half of each lane, as is `min_scale`.
    pub scale: S::Int,
    pub min_scale: S::Int,
    /// A byte for each group. Minimums that are stored in these bytes' high nibbles stay there.
    pub group_scales: [S::Int; MAX_GROUPS / 4],
    pub group_mins: [S::Int; MAX_GROUPS / 4],
    /// A byte for each code.
    pub quads: [S::Int; MAX_BLOCK / 4],
}

impl<S: Simd> BlockLanes<S> {
    #[inline(always)]
    fn new(s: S) -> Self {
        let zero = s.splat_int(0);
        Self {
            scale: zero,
            min_scale: zero,
            group_scales: [zero; _],
            group_mins: [zero; _],
            quads: [zero; _],
        }
    }

    #[inline(always)]
    fn read<Q: BlockFormat>(&mut self, s: S, blocks: &Rows) {
        let q = Q::SCHEME;
        self.scale = read_half::<S, Q>(s, blocks, q.scale_at);
        if matches!(q.codes, Codes::Fp4) {
            self.scale = s.and(self.scale, s.splat_int(0xff));
        }
        if let Some(at) = q.min_scale_at {
            self.min_scale = read_half::<S, Q>(s, blocks, at);
        }
        if const { Q::SCHEME.groups() > 1 } {
            self.read_group_scales::<Q>(s, blocks);
        }
        if const { matches!(Q::SCHEME.codes, Codes::Digits(_)) } {
            return self.read_digits::<Q>(s, blocks);
        }
        self.read_plane::<Q>(s, blocks, q.planes[0], 0);
        if const { Q::SCHEME.planes.len() > 1 } {
            self.read_plane::<Q>(s, blocks, q.planes[1], q.planes[0].bits);
        }
    }

    #[inline(always)]
    fn read_group_scales<Q: BlockFormat>(&mut self, s: S, blocks: &Rows) {
        match Q::SCHEME.group_scales {
            GroupScales::None => {}
            GroupScales::Bytes { at } | GroupScales::Nibbles { at } => {
                self.group_scales = read_words::<S, Q>(s, blocks, at);
            }
            GroupScales::SixBit { at } => {
                let words = read_words::<S, Q>(s, blocks, at);
                for index in 0..4 {
                    let low = move_field(s, words[index % 2], 4, index / 2, 0);
                    self.group_scales[index] = minus_32(s, s.xor(low, move_field(s, words[2], 2, index, 4)));
                }
            }
            GroupScales::SixBitWithMins { at } => {
                let words = read_words::<S, Q>(s, blocks, at);
                for (index, values) in [&mut self.group_scales, &mut self.group_mins].into_iter().enumerate()
                {
                    values[0] = move_field(s, words[index], 6, 0, 0);
                    values[1] =
                        s.xor(move_field(s, words[2], 4, index, 0), move_field(s, words[index], 2, 3, 4));
                }
            }
            GroupScales::SixBitPairs { at } => {
                let highs = read_half::<S, Q>(s, blocks, at);
                let lows = read_words::<S, Q>(s, blocks, at + 2)[0];
                for index in 0..4 {
                    let low = spread_to_halves(s, s.shift_right(lows, 8 * index), 4);
                    let high = spread_to_halves(s, s.shift_right(highs, 4 * index), 2);
                    let scales = s.xor(low, s.shift_left(high, 4));
                    self.group_scales[index] = minus_32(s, s.xor(scales, s.shift_left(scales, 8)));
                }
            }
        }
    }

    /// Reads a plane into the bits of the codes from `shift` up, keeping those below.
    #[inline(always)]
    fn read_plane<Q: BlockFormat>(&mut self, s: S, blocks: &Rows, plane: Plane, shift: usize) {
        let Plane { at, bits, span } = plane;
        let word_count = Q::SCHEME.block * bits / 32;
        let fields = 8 / bits;
        let span_words = span.div_ceil(4);
        for window in 0..word_count.div_ceil(4) {
            let words = read_words::<S, Q>(s, blocks, at + window * WINDOW);
            for within in 0..word_count.min(4) {
                let word = 4 * window + within;
                for field in 0..fields {
                    let codes = if span == 1 {
                        s.shift_left(
                            spread_to_bytes(s, s.shift_right(words[within], 4 * bits * field), bits),
                            shift,
                        )
                    } else {
                        move_field(s, words[within], bits, field, shift)
                    };
                    let quad = &mut self.quads
                        [(word / span_words * fields + field) * span_words + word % span_words];
                    *quad = if shift == 0 { codes } else { s.xor(*quad, codes) };
                }
            }
        }
    }

    /// Reads codes that are stored in base 3. A byte is a fraction, so tripling it brings the next digit to the
    /// front.
    #[inline(always)]
    fn read_digits<Q: BlockFormat>(&mut self, s: S, blocks: &Rows) {
        let Codes::Digits(parts) = Q::SCHEME.codes else { return };
        let mut at = 0;
        let mut first_quad = 0;
        for &(len, places) in parts {
            let words = read_words::<S, Q>(s, blocks, at);
            let more_words = if len > WINDOW { read_words::<S, Q>(s, blocks, at + WINDOW) } else { words };
            let word_count = len.div_ceil(4);
            let quad_count = len * places / 4;
            for word in 0..word_count {
                let mut fractions = if word < 4 { words[word] } else { more_words[word - 4] };
                if len == 2 {
                    // A quad is then two neighbouring places of both bytes.
                    let both = s.and(fractions, s.splat_int(0xffff));
                    fractions = s.xor(both, s.shift_left(s.triple_bytes(both), 16));
                }
                fractions = s.xor(fractions, s.splat_int(0x8080_8080));
                for step in 0..quad_count / word_count {
                    self.quads[first_quad + step * word_count + word] = s.thirds(fractions);
                    fractions = s.triple_bytes(fractions);
                    if len == 2 {
                        fractions = s.triple_bytes(fractions);
                    }
                }
            }
            at += len;
            first_quad += quad_count;
        }
    }
}

/// [`transpose`] at any offset at which a block has a whole word. Words past the block's end are unspecified.
#[inline(always)]
fn read_words<S: Simd, Q: BlockFormat>(s: S, blocks: &Rows, at: usize) -> [S::Int; 4] {
    let words_past_end = (at + WINDOW).saturating_sub(Q::SCHEME.bytes).div_ceil(4);
    let words = transpose(s, blocks, at - 4 * words_past_end);
    let mut wanted = words;
    for index in 0..4 {
        wanted[index] = words[(index + words_past_end) % 4];
    }
    wanted
}

/// The two bytes at offset `at` of each block, in the low half of its lane. The high half is unspecified.
#[inline(always)]
fn read_half<S: Simd, Q: BlockFormat>(s: S, blocks: &Rows, at: usize) -> S::Int {
    let word_at = at.min(Q::SCHEME.bytes - 4);
    s.shift_right(read_words::<S, Q>(s, blocks, word_at)[0], 8 * (at - word_at))
}

/// Gives each of a lane's first two fields of `bits` bits a half of its own.
#[inline(always)]
fn spread_to_halves<S: Simd>(s: S, fields: S::Int, bits: usize) -> S::Int {
    let both = s.and(fields, s.splat_int((1 << (2 * bits)) - 1));
    s.and(s.xor(both, s.shift_left(both, 16 - bits)), s.splat_int(((1 << bits) - 1) * 0x0001_0001))
}

/// Gives each of a lane's first four fields of one or two `bits` a byte of its own.
#[inline(always)]
fn spread_to_bytes<S: Simd>(s: S, fields: S::Int, bits: usize) -> S::Int {
    let pairs = spread_to_halves(s, fields, 2 * bits);
    s.and(s.xor(pairs, s.shift_left(pairs, 8 - bits)), s.splat_int(((1 << bits) - 1) * 0x0101_0101))
}

/// Takes 32 off each byte, which is below 64. Adding 96 carries into no other byte.
#[inline(always)]
fn minus_32<S: Simd>(s: S, bytes: S::Int) -> S::Int {
    s.xor(s.add_int(bytes, s.splat_int(0x6060_6060)), s.splat_int(0x8080_8080))
}
