//! The C interface that `bridge.h` declares and documents. Every pointer must be valid for the call.

mod grammar;
mod python;
mod template;
mod tokenizer;

use std::ffi::c_void;
use std::panic::{catch_unwind, AssertUnwindSafe};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    data: *const u8,
    size: usize,
}

/// Unlike `from_raw_parts`, takes the null pointer of an empty C++ range.
unsafe fn slice<'a, T>(data: *const T, size: usize) -> &'a [T] {
    if size == 0 {
        &[]
    } else {
        std::slice::from_raw_parts(data, size)
    }
}

impl Bytes {
    unsafe fn get<'a>(self) -> &'a [u8] {
        slice(self.data, self.size)
    }

    unsafe fn text<'a>(self) -> std::borrow::Cow<'a, str> {
        String::from_utf8_lossy(self.get())
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Output {
    context: *mut c_void,
    write: extern "C" fn(*mut c_void, Bytes),
}

impl Output {
    fn write(self, bytes: &[u8]) {
        (self.write)(self.context, Bytes { data: bytes.as_ptr(), size: bytes.len() });
    }

    /// Runs `work`, and writes the cause if it fails or panics.
    fn guard<T>(self, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let cause = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => error.to_string(),
            Err(panic) => match panic.downcast::<String>() {
                Ok(message) => *message,
                Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"internal error").to_string(),
            },
        };
        self.write(cause.as_bytes());
        None
    }

    fn reply<T: AsRef<[u8]>>(self, work: impl FnOnce() -> Result<T>) -> bool {
        self.guard(work).map(|bytes| self.write(bytes.as_ref())).is_some()
    }

    fn create<T>(self, work: impl FnOnce() -> Result<T>) -> Option<Box<T>> {
        self.guard(work).map(Box::new)
    }
}

/// For calls that have no way to report a cause.
fn or_on_panic<T>(fallback: T, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(fallback)
}
