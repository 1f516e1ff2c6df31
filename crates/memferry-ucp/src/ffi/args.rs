//! Wrappers for the pointers that C passes. Each type states what UCP's contract guarantees about its pointer.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::ops::Deref;

use crate::abi::{Field, UCP_ENTITY_NAME_MAX};

/// A pointer to one of our objects that the program holds and has not destroyed, or null.
#[repr(transparent)]
pub(crate) struct Handle<T>(*const T);

impl<T> Handle<T> {
    /// # Safety
    ///
    /// The pointer must be null, or point to a `T` that stays alive while the handle is used.
    #[inline]
    pub(crate) unsafe fn at(pointer: *const c_void) -> Self {
        Self(pointer.cast())
    }

    pub(crate) fn pointer(self) -> *mut c_void {
        self.0.cast_mut().cast()
    }

    /// Moves an object to the heap for the program, which owns it until [`into_box`](Self::into_box).
    pub(crate) fn boxed(object: T) -> Self {
        Self(Box::into_raw(Box::new(object)))
    }

    /// Takes the object back from the program. Returns `None` for a null handle.
    ///
    /// # Safety
    ///
    /// The handle must be null or come from [`boxed`](Self::boxed), and no copy of it may be used again.
    pub(crate) unsafe fn into_box(self) -> Option<Box<T>> {
        // SAFETY: the caller guarantees that `boxed` made the pointer, and that this is its last use.
        (!self.0.is_null()).then(|| unsafe { Box::from_raw(self.0.cast_mut()) })
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: a handle that is not null points to a live object.
        unsafe { self.0.as_ref() }
    }
}

/// Panics on a null handle, which the guard of the exported function turns into an error.
impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.get().expect("the program passed a null handle")
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// An output argument, or null if the program does not want the result.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    /// # Safety
    ///
    /// The pointer must be null, or stay writable for as long as the result is used.
    pub(crate) unsafe fn at(pointer: *mut c_void) -> Self {
        Self(pointer.cast())
    }

    #[inline]
    pub(crate) fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: an `Out` that is not null is writable.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

/// A C string that the program owns, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct CText(*const c_char);

impl CText {
    pub(crate) fn get(&self) -> Option<Cow<'_, str>> {
        // SAFETY: a `CText` that is not null points to a terminated string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

/// Copies the `name` field of a parameter struct. Returns `None` if the field is null or not selected.
pub(crate) fn read_name(field: Field<*const c_char>) -> Option<String> {
    CText(field.get()?).get().map(Cow::into_owned)
}

/// Makes the `name` field of an attribute struct, truncating text that does not fit.
pub(crate) fn entity_name(text: &str) -> [c_char; UCP_ENTITY_NAME_MAX] {
    let mut bytes = text.bytes().take(UCP_ENTITY_NAME_MAX - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// An open `FILE` that the program owns.
#[repr(transparent)]
pub(crate) struct CFile(*mut libc::FILE);

impl CFile {
    pub(crate) fn print(&self, text: &str) {
        // SAFETY: the file is open, and the text has that length.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
    }
}
