//! The checks that come before each launch, since the kernels themselves index without any.
//!
//! They take the lengths of buffers in words, and the indices that are about to be uploaded, so none waits for the
//! GPU. A failure is a bug in the caller, and panics as an index beyond a slice does.

use hanzo_engine_cpu::{MatrixSource, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE, LatentReads, StateSegment};

/// Kernels index in 32 bits. This leaves room for the spare units at the end of a launch.
const MAX_WORDS: usize = 1 << 31;
/// A sequence's positions, and a window, are below this, so their sums fit in 32 bits.
pub(crate) const MAX_POSITIONS: usize = 1 << 30;

macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        assert!($condition, "refused before reaching the GPU: {}", format_args!($($reason)+))
    };
}

/// A product that overflows is larger than any buffer, and so fails the check that it is for.
fn product(factors: &[usize]) -> usize {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor))
}

/// The buffer called `name` has exactly this shape.
fn has_shape(name: &str, len: usize, shape: &[usize]) {
    require!(len == product(shape), "{name} must be {shape:?}, but there are {len} values");
}

/// The number of rows of `width` in the buffer called `name`, which has no part of a row.
pub(crate) fn rows(name: &str, len: usize, width: usize) -> usize {
    require!(
        width > 0 && len.is_multiple_of(width),
        "{name} must be rows of {width}, but there are {len} values"
    );
    len / width
}

/// Like [`rows`], where there must be at least one.
fn some_rows(name: &str, len: usize, width: usize) -> usize {
    require!(len > 0, "there are no {name}");
    rows(name, len, width)
}

/// Each of the indices of something called `name` is below `count`.
pub(crate) fn indices(name: &str, indices: impl IntoIterator<Item = u32>, count: usize) {
    if let Some(highest) = indices.into_iter().max() {
        require!((highest as usize) < count, "{name} {highest} is out of range, as there are {count}");
    }
}

/// A buffer of this length can be indexed by a kernel.
pub(crate) fn addressable(len: usize) {
    require!(len <= MAX_WORDS, "a buffer of {len} words is too large for 32-bit indices");
}

/// `len` words from `start` are inside a buffer of `whole`.
pub(crate) fn part(whole: usize, start: usize, len: usize) {
    require!(
        start <= whole && len <= whole - start,
        "{len} words from {start} are outside a buffer of {whole}"
    );
}

pub(crate) fn overwrite(buffer: usize, words: usize) {
    has_shape("the new words", words, &[buffer]);
}

pub(crate) fn growth(old: usize, new: usize) {
    addressable(new);
    require!(old <= new, "a cache of {old} words cannot shrink to {new}");
}

/// Each span has a page for every position up to its end. Returns the highest of those pages.
pub(crate) fn spans(spans: &[AttentionSpan]) -> Option<u32> {
    let highest_page = |span: &AttentionSpan| {
        let end = span.start.saturating_add(span.len);
        let listed = span.block_table.len();
        require!(
            end <= MAX_POSITIONS && end.div_ceil(KV_BLOCK_SIZE) <= listed,
            "a span ends at position {end}, beyond its {listed} pages"
        );
        span.block_table[..end.div_ceil(KV_BLOCK_SIZE)].iter().copied().max()
    };
    spans.iter().filter_map(highest_page).max()
}

/// There is a key and a value of `[heads, dim]` for each token.
pub(crate) fn cache_write(tokens: usize, [heads, dim]: [usize; 2], keys: usize, values: usize) {
    has_shape("the keys", keys, &[tokens, heads, dim]);
    has_shape("the values", values, &[tokens, heads, dim]);
}

/// Returns the number of query heads for each of the cache's `heads`.
pub(crate) fn attention(
    tokens: usize,
    [heads, dim]: [usize; 2],
    queries: usize,
    sinks: Option<usize>,
    window: Option<usize>,
) -> usize {
    require!(tokens > 0, "the spans have no tokens");
    require!(window != Some(0), "the window is empty");
    let group = some_rows("queries", queries, product(&[tokens, heads, dim]));
    if let Some(sinks) = sinks {
        has_shape("the sinks", sinks, &[heads * group]);
    }
    group
}

/// There are `width` values for each of `rows`, which are in a latent cache of `pages`.
pub(crate) fn latent_write(pages: usize, width: usize, rows: &[u32], values: usize) {
    has_shape("the values", values, &[rows.len(), width]);
    indices("cache row", rows.iter().copied(), pages * KV_BLOCK_SIZE);
}

/// Each token reads at least one row, and all are in a latent cache of `pages`. Returns the queries of each token.
fn latent_reads(pages: usize, width: usize, reads: &LatentReads, queries: usize) -> usize {
    let listed = reads.rows.len();
    for own in &reads.tokens {
        require!(!own.is_empty() && own.end <= listed, "a token reads {own:?} of a list of {listed} rows");
    }
    indices("cache row", reads.rows.iter().copied(), pages * KV_BLOCK_SIZE);
    some_rows("queries", queries, product(&[reads.tokens.len(), width]))
}

/// Returns the number of heads.
pub(crate) fn latent_attention(
    pages: usize,
    width: usize,
    reads: &LatentReads,
    queries: usize,
    value_len: usize,
) -> usize {
    require!((1..=width).contains(&value_len), "a value of {value_len} is not part of a row of {width}");
    latent_reads(pages, width, reads, queries)
}

/// Returns the number of heads.
pub(crate) fn latent_ranking(
    pages: usize,
    width: usize,
    reads: &LatentReads,
    queries: usize,
    weights: usize,
) -> usize {
    let heads = latent_reads(pages, width, reads, queries);
    has_shape("the weights", weights, &[reads.tokens.len(), heads]);
    heads
}

/// The legs start and end in the first `slots` slots. Returns the number of their tokens.
fn legs(legs: &[StateSegment], slots: usize) -> usize {
    indices("slot", legs.iter().flat_map(|leg| leg.from.into_iter().chain([leg.to])), slots);
    legs.iter().fold(0, |tokens, leg| tokens.saturating_add(leg.len))
}

/// The taps are a slot's rows and two more. Returns the number of channels, and of rows in a slot.
pub(crate) fn convolution(
    slots: usize,
    slot_len: usize,
    all: &[StateSegment],
    x: usize,
    taps: usize,
) -> [usize; 2] {
    let channels = taps.saturating_sub(slot_len) / 2;
    require!(
        channels > 0 && taps == slot_len + 2 * channels && slot_len.is_multiple_of(channels),
        "{taps} taps do not suit slots of {slot_len} values"
    );
    has_shape("the inputs", x, &[legs(all, slots), channels]);
    [channels, slot_len / channels]
}

/// Each input has a row for each of the legs' tokens, and a slot holds a state of this shape.
pub(crate) fn recurrence(
    slots: usize,
    slot_len: usize,
    all: &[StateSegment],
    shape: Recurrence,
    update: RecurrenceInputs<usize>,
) {
    let Recurrence { heads, key_heads, key_dim, value_dim, .. } = shape;
    require!(
        heads > 0 && heads.is_multiple_of(key_heads),
        "{heads} heads cannot be shared among {key_heads} key heads"
    );
    // A slot may be larger, since the CPU's kernels pad theirs.
    let state_len = product(&[heads, key_dim, value_dim]);
    require!(
        (1..=slot_len).contains(&state_len),
        "a state of {state_len} values cannot be in a slot of {slot_len}"
    );
    let tokens = legs(all, slots);
    let [queries, keys, values] = update.qkv;
    has_shape("the queries", queries, &[tokens, key_heads, key_dim]);
    has_shape("the keys", keys, &[tokens, key_heads, key_dim]);
    has_shape("the values", values, &[tokens, heads, value_dim]);
    has_shape("the steps", update.time_steps, &[tokens, heads]);
    if let Some(strengths) = update.betas {
        has_shape("the strengths", strengths, &[tokens, heads]);
    }
    has_shape("the constants", update.head_params, &[heads, 3]);
}

/// Returns the number of runs of the weight's length.
pub(crate) fn norm(x: usize, addend: Option<usize>, weight: usize, bias: Option<usize>) -> usize {
    if let Some(addend) = addend {
        has_shape("the addend", addend, &[x]);
    }
    if let Some(bias) = bias {
        has_shape("the bias", bias, &[weight]);
    }
    rows("inputs", x, weight)
}

/// `heads` and `norms` are of the queries and of the keys. Returns the number of tokens, and of each one's heads.
pub(crate) fn rotation(
    heads: [usize; 2],
    norms: [Option<usize>; 2],
    angles: usize,
    turned: usize,
    head_dim: usize,
) -> (usize, [usize; 2]) {
    require!(
        turned.is_multiple_of(2) && turned <= head_dim,
        "{turned} values of a head of {head_dim} cannot be rotated"
    );
    require!(norms[0].is_some() == norms[1].is_some(), "only one of the queries and the keys has a norm");
    for weight in norms.into_iter().flatten() {
        has_shape("a head's norm", weight, &[head_dim]);
    }
    let tokens = some_rows("angles", angles, turned);
    (tokens, heads.map(|len| some_rows("heads", len, product(&[tokens, head_dim]))))
}

/// There is a factor for each input, if there are any.
pub(crate) fn factors(x: usize, factors: Option<usize>) {
    if let Some(factors) = factors {
        has_shape("the factors", factors, &[x]);
    }
}

/// There is a weight for each row, and the rows are whole groups of `count`. Returns their width.
pub(crate) fn mixture(x: usize, weights: usize, count: usize) -> usize {
    some_rows("weights", weights, count);
    require!(x > 0 && x.is_multiple_of(weights), "{x} values are not a row for each of {weights} weights");
    x / weights
}

/// Returns the number of blocks.
pub(crate) fn hadamard(x: usize, signs: usize, block: usize) -> usize {
    require!(block.is_power_of_two(), "a block of {block} is not a power of two");
    some_rows("signs", signs, block) * rows("inputs", x, signs)
}

/// Matrices that run as one kernel have rows of one length, which are whole blocks of `block_len`.
pub(crate) fn merged(matrices: &[MatrixSource], block_len: usize) {
    let columns = matrices.first().map_or(0, |matrix| matrix.columns);
    some_rows("columns", columns, block_len);
    require!(matrices.iter().all(|matrix| matrix.columns == columns), "the matrices differ in their columns");
}

/// The matrices of a stack have the same number of rows too.
pub(crate) fn stack(matrices: &[MatrixSource]) {
    let is_even = matrices.windows(2).all(|pair| pair[0].rows() == pair[1].rows());
    require!(is_even, "the matrices of a stack differ in their rows");
}

/// Each token has an equal share of the choices, which are among `experts`. Returns the number of tokens.
pub(crate) fn choices(x: usize, columns: usize, choices: &[u32], experts: usize) -> usize {
    let tokens = some_rows("inputs", x, columns);
    let count = choices.len();
    require!(
        count > 0 && count.is_multiple_of(tokens),
        "{count} choices cannot be shared among {tokens} tokens"
    );
    indices("expert", choices.iter().copied(), experts);
    tokens
}

/// The uploaded copy of `rows` is as long as they are, and they are among a matrix's `count`.
pub(crate) fn gather(rows: &[u32], uploaded: usize, count: usize) {
    has_shape("the uploaded rows", uploaded, &[rows.len()]);
    indices("row", rows.iter().copied(), count);
}

/// A buffer that starts at this byte can be read four words at a time.
pub(crate) fn vector_aligned(offset: u64) {
    require!(offset.is_multiple_of(16), "a buffer that starts at byte {offset} cannot be read as vectors");
}

/// A recorded launch has the sizes of its table built in.
pub(crate) fn same_layout<T: PartialEq + std::fmt::Debug>(recorded: T, new: T) {
    require!(recorded == new, "a step was recorded for {recorded:?}, and cannot take {new:?}");
}
