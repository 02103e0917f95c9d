//! Divides the memory for the cache among its kinds of entry, and fits the context to that.

use hanzo_engine_kernels::PAGE_TOKENS;

use super::placement::Placement;
use super::{Options, Runner};
use crate::monitor::Size;
use crate::step::Shares;
use crate::{Device, Error, Result};

/// A running sequence needs one slot, and another to go on from a snapshot. The others are for guesses and snapshots.
const STATES_PER_SEQUENCE: [usize; 2] = [2, 12];
/// Unless a context is asked for, it is shortened so that this many long sequences can have their windows.
const WINDOWS_AT_ONCE: usize = 4;
/// Unless the prefix cache is capped by count, snapshots and window pages have room for this many finished sequences
/// at their largest. The rest of the memory goes to pages.
const FINISHED_SEQUENCES: usize = 16;

/// What the longest sequence needs by itself.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub context_length: usize,
    pub window_pages: usize,
}

/// The most entries that the cache may have: as many as were asked for, or as the fullest device has room for.
pub(super) fn capacity(
    options: &Options,
    placement: &Placement,
    runner: &Runner,
    draft: Option<&Runner>,
    needs: Needs,
) -> Result<Shares> {
    let numbered = u32::MAX as usize / PAGE_TOKENS;
    let limits = draft.into_iter().chain([runner]).map(|runner| runner.cache.capacity);
    let mut capacity = limits
        .fold(Shares { pages: numbered, window_pages: numbered, states: numbered }, |a, b| {
            a.combine(b, usize::min)
        });
    let drafts =
        draft.into_iter().flat_map(|draft| &draft.cache.entry_bytes).map(|bytes| (&placement.outer, bytes));
    let layers: Vec<_> = placement.devices.iter().zip(&runner.cache.entry_bytes).chain(drafts).collect();
    let total = runner.entry_bytes_with(draft);
    let asked = options.cache_bytes.map(|bytes| divide(bytes, total, needs, options));
    for &(device, room) in &placement.rooms {
        let own = Shares::sum(layers.iter().filter(|(own, _)| **own == device).map(|(_, bytes)| **bytes));
        let fitting = divide(room, own, needs, options);
        if device != Device::Cpu && asked.is_some_and(|asked| asked.memory(own) > room) {
            let share = room as f64 / asked.unwrap_or(fitting).memory(own) as f64;
            let most = Size((options.cache_bytes.unwrap_or(0) as f64 * share) as u64);
            return Err(Error::OutOfMemory(format!(
                "{device} has room for a cache of {most}; ask for no more"
            )));
        }
        capacity = capacity.combine(asked.unwrap_or(fitting), usize::min);
    }
    Ok(capacity)
}

/// How many entries fit in `memory`, when each takes `bytes`. There is no limit to those that take nothing.
fn divide(memory: u64, bytes: Shares, needs: Needs, options: &Options) -> Shares {
    let memory = usize::try_from(memory).unwrap_or(usize::MAX);
    let finished =
        if options.cached_sequences == usize::MAX { FINISHED_SEQUENCES } else { options.cached_sequences };
    let sequences = options.max_sequences.saturating_add(finished);
    let fitting = |memory: usize, bytes: usize| memory.checked_div(bytes).unwrap_or(usize::MAX);
    let [least, most] = STATES_PER_SEQUENCE;
    let states = match bytes.states {
        0 => usize::MAX,
        _ => fitting(memory / 2, bytes.states).clamp(least, sequences.saturating_mul(most)),
    };
    let left = memory.saturating_sub(states.saturating_mul(bytes.states));
    let mut window_pages = usize::MAX;
    if bytes.window_pages > 0 {
        let whole_context = needs.context_length.div_ceil(PAGE_TOKENS).saturating_mul(bytes.pages);
        let least = needs.window_pages * if options.context_length.is_some() { 1 } else { WINDOWS_AT_ONCE };
        let most = needs.window_pages.saturating_mul(sequences).saturating_mul(2);
        let spare = fitting(left.saturating_sub(whole_context), bytes.window_pages);
        // A short sequence has as many of one kind of page as of the other.
        window_pages = spare.min(most).max(least).min(fitting(left, bytes.pages + bytes.window_pages));
    }
    Shares { pages: fitting(left - window_pages * bytes.window_pages, bytes.pages), window_pages, states }
}

/// One sequence must fit in the cache by itself, or preemption could never make room for it.
pub(super) fn fit_context(
    options: &Options,
    capacity: Shares,
    entry_bytes: Shares,
    needs: Needs,
) -> Result<usize> {
    let has_windows = entry_bytes.window_pages == 0 || capacity.window_pages >= needs.window_pages;
    let pages = if has_windows { capacity.pages } else { capacity.pages.min(capacity.window_pages) };
    let has_states = entry_bytes.states == 0 || capacity.states >= STATES_PER_SEQUENCE[0];
    let (wanted, tokens) = (needs.context_length, if has_states { pages * PAGE_TOKENS } else { 0 });
    if wanted > tokens {
        let size = Size(options.cache_bytes.unwrap_or(capacity.memory(entry_bytes)));
        let shortfall = format!("a cache of {size} holds {tokens} tokens, not a context of {wanted}");
        if options.context_length.is_some() || tokens == 0 {
            return Err(Error::OutOfMemory(format!(
                "{shortfall}; ask for a shorter context or allow a larger cache"
            )));
        }
        options.monitor.warn(format_args!("{shortfall}, so the context is shortened"));
    }
    Ok(wanted.min(tokens))
}
