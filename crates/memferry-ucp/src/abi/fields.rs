//! Access to the structs that start with a field mask.
//!
//! Such a struct grows from release to release, so the program's may be shorter than ours. It must never be copied or
//! borrowed whole. [`Fields`] touches a field only if the mask selects it.

use std::ffi::c_void;

/// A pointer to one of the program's masked structs. Null stands for a struct that selects no field.
#[repr(transparent)]
pub(crate) struct Fields<T>(pub(super) *mut T);

impl<T> Fields<T> {
    pub(crate) const NONE: Self = Self(std::ptr::null_mut());

    /// # Safety
    ///
    /// The pointer must be null, or point to a struct that has every field that its mask selects. The struct must
    /// outlive the result.
    pub(crate) unsafe fn at(pointer: *const c_void) -> Self {
        Self(pointer.cast_mut().cast())
    }
}

/// One field of a masked struct.
pub(crate) struct Field<T> {
    /// Valid only if the mask selects the field.
    pub(super) place: *mut T,
    pub(super) is_selected: bool,
}

impl<T: Copy> Field<T> {
    pub(crate) fn is_selected(&self) -> bool {
        self.is_selected
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<T> {
        // SAFETY: the mask selects the field, so the program's struct has it, and the program fills in its inputs.
        self.is_selected().then(|| unsafe { self.place.read() })
    }

    pub(crate) fn set(&self, value: T) {
        if self.is_selected() {
            // SAFETY: the mask selects the field, so the program's struct has it and the program wants it written.
            unsafe { self.place.write(value) };
        }
    }
}
