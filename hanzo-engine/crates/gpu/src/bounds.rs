//! The checks that come before each launch, since the kernels themselves index without any.
//!
//! Most are named after the operation that they guard. A parameter that is named after a buffer is that
//! buffer's length in words. The checks see only lengths and the indices that are about to be uploaded, so
//! none waits for the GPU. A failure is a bug in the caller, and panics as an index beyond a slice does.

use hanzo_engine_cpu::{MatrixSource, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE, LatentReads, Router};

/// The longest buffer. Kernels index in 32 bits, and this leaves room for the spare units at the end of a
/// launch.
const MAX_WORDS: usize = 1 << 31;
/// The limit on a position and on a window, which keeps their sums within 32 bits.
pub(crate) const MAX_POSITIONS: usize = 1 << 30;

macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        assert!($condition, "refused before reaching the GPU: {}", format_args!($($reason)+))
    };
}

/// Multiplies sizes, saturating. A product that overflows is larger than any buffer, and so fails its check.
fn product(factors: &[usize]) -> usize {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor))
}

/// Checks that the buffer called `name` has exactly this shape.
fn has_shape(name: &str, len: usize, shape: &[usize]) {
    require!(len == product(shape), "{name} must be {shape:?}, but there are {len} values");
}

/// Checks that the buffer called `name` is whole rows of `width`, and returns their number.
pub(crate) fn rows(name: &str, len: usize, width: usize) -> usize {
    require!(
        width > 0 && len.is_multiple_of(width),
        "{name} must be rows of {width}, but there are {len} values"
    );
    len / width
}

/// Like [`rows`], and checks that there is at least one.
fn some_rows(name: &str, len: usize, width: usize) -> usize {
    require!(len > 0, "there are no {name}");
    rows(name, len, width)
}

/// Checks that every index is below `count`. `name` says what they index.
pub(crate) fn indices(name: &str, indices: impl IntoIterator<Item = u32>, count: usize) {
    if let Some(highest) = indices.into_iter().max() {
        require!((highest as usize) < count, "{name} {highest} is out of range, as there are {count}");
    }
}

/// Checks that a kernel can index a buffer of this length.
pub(crate) fn addressable(len: usize) {
    require!(len <= MAX_WORDS, "a buffer of {len} words is too large for 32-bit indices");
}

/// Checks that `len` words from `start` are inside a buffer of `whole` words.
pub(crate) fn slice(whole: usize, start: usize, len: usize) {
    require!(
        start <= whole && len <= whole - start,
        "{len} words from {start} are outside a buffer of {whole}"
    );
}

/// Checks that the new contents are as long as the buffer.
pub(crate) fn overwrite(buffer: usize, words: usize) {
    has_shape("the new words", words, &[buffer]);
}

/// Checks that a buffer can grow from `old` words to `new`.
pub(crate) fn growth(old: usize, new: usize) {
    addressable(new);
    require!(old <= new, "a cache of {old} words cannot shrink to {new}");
}

/// Checks that each span's block table covers every position up to its end. Returns the highest of those
/// blocks.
pub(crate) fn spans(spans: &[AttentionSpan]) -> Option<u32> {
    let highest_block = |span: &AttentionSpan| {
        let end = span.start.saturating_add(span.len);
        let listed = span.block_table.len();
        require!(
            end <= MAX_POSITIONS && end.div_ceil(KV_BLOCK_SIZE) <= listed,
            "a span ends at position {end}, beyond its {listed} KV blocks"
        );
        span.block_table[..end.div_ceil(KV_BLOCK_SIZE)].iter().copied().max()
    };
    spans.iter().filter_map(highest_block).max()
}

/// Checks that there is a key and a value of `[kv_heads, head_dim]` for each token.
pub(crate) fn write_kv_cache(tokens: usize, [kv_heads, head_dim]: [usize; 2], keys: usize, values: usize) {
    has_shape("the keys", keys, &[tokens, kv_heads, head_dim]);
    has_shape("the values", values, &[tokens, kv_heads, head_dim]);
}

/// Checks the queries, the sinks and the window. Returns the number of query heads for each KV head.
pub(crate) fn paged_attention(
    tokens: usize,
    [kv_heads, head_dim]: [usize; 2],
    queries: usize,
    sinks: Option<usize>,
    window: Option<usize>,
) -> usize {
    require!(tokens > 0, "the spans have no tokens");
    require!(window != Some(0), "the window is empty");
    let group = some_rows("queries", queries, product(&[tokens, kv_heads, head_dim]));
    if let Some(sinks) = sinks {
        has_shape("the sinks", sinks, &[kv_heads * group]);
    }
    group
}

/// Checks that there is a list, and that each is inside the rows. A list may be empty.
pub(crate) fn row_lists(reads: &LatentReads) {
    require!(!reads.tokens.is_empty(), "there are no lists of rows");
    let listed = reads.rows.len();
    addressable(listed);
    for range in &reads.tokens {
        require!(range.start <= range.end && range.end <= listed, "a token reads {range:?} of {listed} rows");
    }
}

/// Checks that there are `width` values for each list.
pub(crate) fn write_latents(lists: usize, width: usize, values: usize) {
    has_shape("the values", values, &[lists, width]);
}

/// Checks that each token reads something, and that a value is part of a row. Returns the number of heads.
pub(crate) fn latent_attention(
    tokens: usize,
    has_empty_list: bool,
    width: usize,
    queries: usize,
    value_len: usize,
) -> usize {
    require!(!has_empty_list, "a token reads no rows");
    latent_value(width, value_len);
    some_rows("queries", queries, product(&[tokens, width]))
}

/// Checks that a value is part of a latent row.
pub(crate) fn latent_value(width: usize, value_len: usize) {
    require!((1..=width).contains(&value_len), "a value of {value_len} is not part of a row of {width}");
}

/// Checks that something is to be kept, and that each query has a weight. Returns the number of heads.
pub(crate) fn select_rows(
    tokens: usize,
    width: usize,
    [queries, weights]: [usize; 2],
    top_k: usize,
    group_size: usize,
) -> usize {
    require!(
        top_k > 0 && (1..=MAX_POSITIONS).contains(&group_size),
        "{top_k} groups of {group_size} rows cannot be kept"
    );
    let heads = some_rows("queries", queries, product(&[tokens, width]));
    has_shape("the weights", weights, &[tokens, heads]);
    heads
}

/// Checks that each query has an output and a log-sum. Returns the number of heads.
pub(crate) fn extend_attention(
    tokens: usize,
    width: usize,
    [queries, output, log_sums]: [usize; 3],
) -> usize {
    let heads = some_rows("log-sums", log_sums, tokens);
    has_shape("the queries", queries, &[log_sums, width]);
    has_shape("the output", output, &[log_sums, width]);
    heads
}

/// Checks that a cube has a unit for each stream, and that the logits are whole tokens'. Returns the number of tokens.
pub(crate) fn stream_weights(logits: usize, streams: usize, units: usize) -> usize {
    require!((1..=units).contains(&streams), "{streams} streams cannot be mixed");
    some_rows("logits", logits, (2 + streams) * streams)
}

/// Checks that the taps have two more rows than a slot. Returns the number of channels, and of rows in a
/// slot.
pub(crate) fn causal_conv1d(slot_len: usize, tokens: usize, x: usize, taps: usize) -> [usize; 2] {
    let channels = taps.saturating_sub(slot_len) / 2;
    require!(
        channels > 0 && taps == slot_len + 2 * channels && slot_len.is_multiple_of(channels),
        "{taps} taps do not suit slots of {slot_len} values"
    );
    has_shape("the inputs", x, &[tokens, channels]);
    [channels, slot_len / channels]
}

/// Checks that each input has a row for each of the segments' tokens, and that a slot holds a state of this
/// shape.
pub(crate) fn recurrent_scan(
    slot_len: usize,
    tokens: usize,
    shape: Recurrence,
    inputs: RecurrenceInputs<usize>,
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
    let [queries, keys, values] = inputs.qkv;
    has_shape("the queries", queries, &[tokens, key_heads, key_dim]);
    has_shape("the keys", keys, &[tokens, key_heads, key_dim]);
    has_shape("the values", values, &[tokens, heads, value_dim]);
    has_shape("the time steps", inputs.time_steps, &[tokens, heads]);
    if let Some(betas) = inputs.betas {
        has_shape("the betas", betas, &[tokens, heads]);
    }
    has_shape("the head parameters", inputs.head_params, &[heads, 3]);
}

/// Checks the lengths of a norm's buffers. Returns the number of rows.
pub(crate) fn norm(x: usize, addend: Option<usize>, weight: usize, bias: Option<usize>) -> usize {
    if let Some(addend) = addend {
        has_shape("the addend", addend, &[x]);
    }
    if let Some(bias) = bias {
        has_shape("the bias", bias, &[weight]);
    }
    rows("inputs", x, weight)
}

/// Checks the buffers of RoPE, where `heads` and `norms` are each of the queries and then of the keys.
/// Returns the number of tokens, and the numbers of query heads and of KV heads.
pub(crate) fn rope(
    heads: [usize; 2],
    norms: [Option<usize>; 2],
    angles: usize,
    rotary_dim: usize,
    head_dim: usize,
) -> (usize, [usize; 2]) {
    require!(
        rotary_dim.is_multiple_of(2) && rotary_dim <= head_dim,
        "{rotary_dim} values of a head of {head_dim} cannot be rotated"
    );
    require!(norms[0].is_some() == norms[1].is_some(), "only one of the queries and the keys has a norm");
    for weight in norms.into_iter().flatten() {
        has_shape("a head's norm", weight, &[head_dim]);
    }
    let tokens = some_rows("angles", angles, rotary_dim);
    (tokens, heads.map(|len| some_rows("heads", len, product(&[tokens, head_dim]))))
}

/// Checks that there is a factor for each input, if there are any.
pub(crate) fn factors(x: usize, factors: Option<usize>) {
    if let Some(factors) = factors {
        has_shape("the factors", factors, &[x]);
    }
}

/// Checks that there is a weight for each row, and that the rows are whole groups of `count`. Returns the
/// width of a row.
pub(crate) fn weighted_sum(x: usize, weights: usize, count: usize) -> usize {
    some_rows("weights", weights, count);
    require!(x > 0 && x.is_multiple_of(weights), "{x} values are not a row for each of {weights} weights");
    x / weights
}

/// Checks that the inputs are whole rows, and the rows whole blocks. Returns the number of blocks.
pub(crate) fn hadamard(x: usize, signs: usize, block: usize) -> usize {
    require!(block.is_power_of_two(), "a block of {block} is not a power of two");
    some_rows("signs", signs, block) * rows("inputs", x, signs)
}

/// Checks that matrices that run as one kernel have rows of one length, which are whole blocks of
/// `block_len`.
pub(crate) fn fused_matrices(matrices: &[MatrixSource], block_len: usize) {
    let columns = matrices.first().map_or(0, |matrix| matrix.columns);
    some_rows("columns", columns, block_len);
    require!(matrices.iter().all(|matrix| matrix.columns == columns), "the matrices differ in their columns");
}

/// Checks that all the experts have the same number of rows.
pub(crate) fn experts(matrices: &[MatrixSource]) {
    let are_equal = matrices.windows(2).all(|pair| pair[0].rows() == pair[1].rows());
    require!(are_equal, "the experts differ in their rows");
}

/// Checks that each token has the same number of routes.
pub(crate) fn grouped_gemm(x: usize, columns: usize, routes: usize) {
    let tokens = some_rows("inputs", x, columns);
    require!(
        routes > 0 && routes.is_multiple_of(tokens),
        "{routes} choices cannot be shared among {tokens} tokens"
    );
}

/// Checks that a router can choose its experts, and has two parameters for each. Returns the number of tokens.
pub(crate) fn route(logits: usize, parameters: usize, router: &Router) -> usize {
    let Router { num_experts: experts, top_k, num_groups: groups, .. } = *router;
    require!((1..=experts).contains(&top_k), "{top_k} of {experts} experts cannot be chosen");
    some_rows("experts", experts, groups);
    has_shape("the router's parameters", parameters, &[2, experts]);
    some_rows("logits", logits, experts)
}

/// Checks that each token has been given `top_k` experts.
pub(crate) fn given_experts(experts: usize, tokens: usize, top_k: usize) {
    has_shape("the given experts", experts, &[tokens, top_k]);
}

/// Checks that the logits are as many as their edits were laid out for.
pub(crate) fn select_top_k(logits: usize, rows: usize, vocab_size: usize) {
    some_rows("logits", logits, vocab_size);
    has_shape("the logits", logits, &[rows, vocab_size]);
}

/// Checks that each row of logits has a row of edits.
pub(crate) fn edit_logits(edits: usize, rows: usize, row_words: usize) {
    has_shape("the edits", edits, &[rows, row_words]);
}

/// Checks that the uploaded copy of `rows` is as long as they are, and that all are below `count`.
pub(crate) fn gather_rows(rows: &[u32], uploaded: usize, count: usize) {
    has_shape("the uploaded rows", uploaded, &[rows.len()]);
    indices("row", rows.iter().copied(), count);
}

/// Checks that a step's new input has the sizes that are built into a CUDA graph.
pub(crate) fn same_layout<T: PartialEq + std::fmt::Debug>(captured: T, new: T) {
    require!(captured == new, "a CUDA graph was captured for {captured:?}, and cannot take {new:?}");
}
