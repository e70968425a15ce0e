//! Keeps this process's variables, which may be secrets, out of `/proc` and out of core dumps.

use std::ffi::{CStr, c_char};
use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Moves the variables to the heap, and wipes the memory that `/proc/PID/environ` and `ps e` show.
/// `PATH` stays there, as it does in a supervisor.
///
/// The first call must come before the process has a second thread.
#[allow(unsafe_code)]
pub(crate) fn hide() {
    unsafe extern "C" {
        static environ: *mut *mut c_char;
    }
    static HIDDEN: Once = Once::new();
    HIDDEN.call_once(|| {
        // Linux ignores a limit of 0 if it pipes dumps to a program, but takes 1 to mean none at all.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(1), ..getrlimit(Resource::Core) });
        // SAFETY: No other thread reads the list, which ends in a null pointer. Its entries are the
        // writable C strings that the process started with, and each gets a copy that is never freed.
        unsafe {
            let mut entry = environ;
            while !entry.is_null() && !(*entry).is_null() {
                let (original, text) = (*entry, CStr::from_ptr(*entry));
                if !text.to_bytes().starts_with(b"PATH=") {
                    let len = text.count_bytes();
                    *entry = text.to_owned().into_raw();
                    original.write_bytes(0, len);
                }
                entry = entry.add(1);
            }
        }
    });
}
