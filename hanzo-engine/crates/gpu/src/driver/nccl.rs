//! Finds NCCL, which sums tensors among NVIDIA GPUs.
//!
//! NCCL's run-time packages ship only `libnccl.so.2`, a name that cudarc does not try. It does try
//! `libnccl.so`. So the build script makes an empty library of that name, which depends on `libnccl.so.2`.
//! Once that alias is loaded, cudarc finds it by its name, and finds NCCL's functions through it.

use std::sync::OnceLock;

/// NCCL's version as `[major, minor, patch]`, or `None` if it is not installed. The first call loads it.
pub fn nccl_version() -> Option<[u32; 3]> {
    static VERSION: OnceLock<Option<[u32; 3]>> = OnceLock::new();
    *VERSION.get_or_init(|| {
        #[cfg(target_os = "linux")]
        load_alias();
        // SAFETY: this opens NCCL and closes it again. That runs only the library's own initializers, which
        // have no preconditions.
        if !unsafe { cudarc::nccl::sys::is_culib_present() } {
            return None;
        }
        let code = cudarc::nccl::result::get_nccl_version().ok()? as u32;
        Some([code / 10_000, code / 100 % 100, code % 100])
    })
}

/// Loads the alias from memory. That fails if there is no `libnccl.so.2`.
#[cfg(target_os = "linux")]
fn load_alias() -> Option<()> {
    use std::io::Write;
    use std::os::fd::FromRawFd;

    const ALIAS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libnccl.so"));
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"libnccl.so".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return None;
    }
    // SAFETY: the descriptor has just been opened, and nothing else owns it.
    let mut file = unsafe { std::fs::File::from_raw_fd(descriptor) };
    file.write_all(ALIAS).ok()?;
    // SAFETY: the alias has no code, so only NCCL's own initializers run, which have no preconditions.
    let library = unsafe { libloading::Library::new(format!("/proc/self/fd/{descriptor}")) }.ok()?;
    // The loader knows the library by that path from now on, so the descriptor must never name another file.
    std::mem::forget((library, file));
    Some(())
}
