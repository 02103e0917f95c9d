//! Reads the cores from Apple's `sysctl`, which groups them in *performance levels* from the fastest down. There is no
//! affinity mask.

use std::ffi::{CString, c_char, c_int, c_void};

use super::{Core, EFFICIENCY, PERFORMANCE};

unsafe extern "C" {
    fn sysctlbyname(
        name: *const c_char,
        value: *mut c_void,
        len: *mut usize,
        new_value: *mut c_void,
        new_len: usize,
    ) -> c_int;
}

pub(super) fn allowed_cores() -> Option<Vec<Core>> {
    let mut cores = Vec::new();
    for level in 0..read_number("hw.nperflevels")? {
        // An M5 Pro's first level is its "Super" cores, and its second is performance cores too.
        let name = read(&format!("hw.perflevel{level}.name")).unwrap_or_default();
        let capacity = if level == 0 || name.starts_with(b"Performance") { PERFORMANCE } else { EFFICIENCY };
        let count = read_number(&format!("hw.perflevel{level}.physicalcpu"))?;
        cores.extend((0..count).map(|_| Core { capacity }));
    }
    Some(cores)
}

fn read_number(name: &str) -> Option<u32> {
    Some(u32::from_ne_bytes(read(name)?.try_into().ok()?))
}

fn read(name: &str) -> Option<Vec<u8>> {
    let name = CString::new(name).ok()?;
    let mut value = vec![0_u8; 64];
    let mut len = value.len();
    // SAFETY: `name` ends with a NUL, and the call writes at most `len` bytes, which is the length of `value`. With a
    // null new value it changes no setting.
    let status =
        unsafe { sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) };
    value.truncate(len);
    (status == 0).then_some(value)
}
