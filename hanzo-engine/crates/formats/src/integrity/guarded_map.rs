//! A file mapping that reads as zeros, instead of killing the process, once its file has been truncated.
//!
//! On Unix, touching a mapped page beyond the end of its file raises SIGBUS, and `cp new.uqff model.uqff` starts by
//! truncating. So the first [`GuardedMap`] installs a SIGBUS handler. For an address inside a guarded map, the handler
//! maps zeros over that whole map and sets a flag. The step then runs to its end, and the engine sees the flag and
//! discards the result. Any other SIGBUS goes to the handler that the host had installed.
//!
//! Windows does not let a mapped file be truncated, so it needs no handler.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

/// The head of the list of all regions. The list only grows, so that a signal handler can walk it without a lock.
static REGIONS: OnceLock<Box<Region>> = OnceLock::new();

/// The addresses of one map, past or present.
#[derive(Debug)]
struct Region {
    #[cfg_attr(not(unix), expect(dead_code))]
    addresses: Range<usize>,
    /// Cleared before the addresses are unmapped.
    is_live: AtomicBool,
    has_faulted: AtomicBool,
    next: OnceLock<Box<Region>>,
}

#[derive(Debug)]
pub(crate) struct GuardedMap {
    map: Arc<Mmap>,
    region: &'static Region,
}

impl GuardedMap {
    /// `map` must start at the beginning of its file, so that it is aligned to a page.
    pub fn new(map: Mmap) -> Self {
        #[cfg(unix)]
        handler::install();
        let start = map.as_ptr().addr();
        Self { region: register(start..start + map.len()), map: Arc::new(map) }
    }

    /// The map. Clones of it are guarded for as long as `self` lives.
    pub fn map(&self) -> &Arc<Mmap> {
        &self.map
    }

    /// Whether a page could not be read, after which the whole map holds zeros.
    pub fn has_faulted(&self) -> bool {
        self.region.has_faulted.load(Ordering::SeqCst)
    }
}

impl Drop for GuardedMap {
    fn drop(&mut self) {
        self.region.is_live.store(false, Ordering::SeqCst);
    }
}

/// Appends a live region to the list.
fn register(addresses: Range<usize>) -> &'static Region {
    let mut region = Box::new(Region {
        addresses,
        is_live: AtomicBool::new(true),
        has_faulted: AtomicBool::new(false),
        next: OnceLock::new(),
    });
    let mut link = &REGIONS;
    while let Err(rejected) = link.set(region) {
        region = rejected;
        link = &link.wait().next;
    }
    link.wait()
}

#[cfg(unix)]
mod handler {
    use std::ffi::{c_int, c_void};
    use std::sync::atomic::Ordering;
    use std::sync::{Once, OnceLock};
    use std::{mem, ptr};

    use super::{REGIONS, Region};

    type SimpleHandler = extern "C" fn(c_int);
    type InfoHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

    /// What the host did on SIGBUS. It is set before our handler is installed.
    static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

    pub(super) fn install() {
        static INSTALL: Once = Once::new();
        // SAFETY: all zeros are a valid `sigaction`, with an empty mask, and both calls get pointers that are valid
        // or null. `on_sigbus` has the signature that `SA_SIGINFO` requires, and neither locks nor allocates.
        INSTALL.call_once(|| unsafe {
            let mut previous: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
            PREVIOUS_ACTION.get_or_init(|| previous);

            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_sigbus as InfoHandler as libc::sighandler_t;
            // Rust's report of a stack overflow, and Go's runtime, need the alternate stack.
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
        });
    }

    extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: a handler that is installed with `SA_SIGINFO` gets a valid `siginfo_t`.
        let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
        // A signal that a process sent has a code of zero or less, and no address.
        if code > 0
            && let Some(region) = live_region_at(address)
            && replace_with_zeros(region)
        {
            // Returning repeats the read that faulted.
            return;
        }
        forward(signal, info, context);
    }

    fn live_region_at(address: usize) -> Option<&'static Region> {
        let regions = std::iter::successors(REGIONS.get(), |region| region.next.get());
        regions
            .map(|region| &**region)
            .find(|region| region.addresses.contains(&address) && region.is_live.load(Ordering::SeqCst))
    }

    /// Returns whether it succeeded.
    fn replace_with_zeros(region: &Region) -> bool {
        // The flag is set first, so that no thread can read zeros and then find it clear.
        region.has_faulted.store(true, Ordering::SeqCst);
        let start = ptr::without_provenance_mut(region.addresses.start);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the addresses are exactly those of a read-only map of ours, and start on a page. That map cannot be
        // unmapped meanwhile, because the interrupted thread is reading from it and so borrows it. Its owner later
        // unmaps the same addresses, whatever backs them. `mmap` is a plain system call, which takes no lock.
        let outcome = unsafe { libc::mmap(start, region.addresses.len(), libc::PROT_READ, flags, -1, 0) };
        outcome != libc::MAP_FAILED
    }

    /// Does what would have happened without our handler.
    fn forward(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        let Some(previous) = PREVIOUS_ACTION.get() else { return };
        match previous.sa_sigaction {
            // SAFETY: `previous` is an action that the system gave, and both calls are allowed in a signal handler.
            // The raised signal is delivered, with that action, when this handler returns.
            libc::SIG_DFL | libc::SIG_IGN => unsafe {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            },
            // SAFETY: with `SA_SIGINFO`, the value is the address of a function that takes these three arguments.
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => unsafe {
                mem::transmute::<libc::sighandler_t, InfoHandler>(handler)(signal, info, context);
            },
            // SAFETY: without `SA_SIGINFO`, the value is the address of a function that takes only the signal.
            handler => unsafe { mem::transmute::<libc::sighandler_t, SimpleHandler>(handler)(signal) },
        }
    }
}
