//! The layouts and constants of UCP, under their C names. `tests/layouts.rs` checks them against the headers.
//!
//! A struct with a mask grows from release to release, so the program's may be shorter than ours. It is only ever
//! reached through [`Fields`], which touches a field only if the mask selects it.

#![allow(non_camel_case_types, dead_code, reason = "it mirrors C, and the test of layouts uses all of it")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

/// The program's struct, or null for one that selects nothing.
#[repr(transparent)]
pub(crate) struct Fields<T>(*mut T);

impl<T> Fields<T> {
    pub(crate) const NONE: Self = Self(std::ptr::null_mut());

    /// # Safety
    ///
    /// The pointer must be null, or to a struct that has every field that its mask selects, while this is used.
    pub(crate) unsafe fn at(pointer: *const c_void) -> Self {
        Self(pointer.cast_mut().cast())
    }
}

/// A field, which is null unless it was selected.
pub(crate) struct Field<T>(*mut T);

impl<T: Copy> Field<T> {
    pub(crate) fn is_selected(&self) -> bool {
        !self.0.is_null()
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<T> {
        // SAFETY: the program has the field, and has filled it in, since it is one of its inputs.
        self.is_selected().then(|| unsafe { self.0.read() })
    }

    pub(crate) fn set(&self, value: T) {
        if self.is_selected() {
            // SAFETY: the program has the field, and asks for it to be filled in.
            unsafe { self.0.write(value) };
        }
    }
}

/// What the headers must say, as C expressions with their values.
pub(crate) type Facts = Vec<Fact>;

pub(crate) struct Fact {
    /// A name that older headers may lack.
    pub(crate) needs: &'static str,
    pub(crate) expression: String,
    pub(crate) value: i128,
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        pub(crate) fn constants() -> Facts {
            vec![$($(Fact { needs: stringify!($name), expression: stringify!($name).into(), value: $name as i128 },)*)*]
        }
    };
}

macro_rules! field_facts {
    ($needs:expr, $name:ident, $field:ident, $type:ty) => {{
        let (name, field) = (stringify!($name), stringify!($field));
        [
            (format!("offsetof({name}, {field})"), std::mem::offset_of!($name, $field)),
            (format!("sizeof((({name} *)0)->{field})"), size_of::<$type>()),
        ]
        .map(|(expression, value)| Fact { needs: $needs, expression, value: value as i128 })
    }};
}

/// Structs that never change.
macro_rules! plain {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)]
        #[derive(Clone, Copy)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type),*
        })*

        pub(crate) fn plain_structs() -> Facts {
            let mut facts = Facts::new();
            $(let (needs, value) = (stringify!($name), size_of::<$name>() as i128);
            facts.push(Fact { needs, expression: format!("sizeof({needs})"), value });
            $(facts.extend(field_facts!(needs, $name, $field, $type));)*)*
            facts
        }
    };
}

/// Structs that start with a mask. Each field names the bit that selects it.
macro_rules! masked {
    ($($name:ident ($mask:ident: $mask_type:ty) { $($field:ident: $type:ty = $selector:ident @ $bit:literal),* $(,)? })*) => {
        $(#[repr(C)]
        pub(crate) struct $name {
            $mask: $mask_type,
            $($field: $type),*
        }

        impl Fields<$name> {
            #[inline]
            pub(crate) fn mask(&self) -> $mask_type {
                // SAFETY: every release's struct starts with the mask.
                if self.0.is_null() { 0 } else { unsafe { (*self.0).$mask } }
            }

            $(#[inline]
            pub(crate) fn $field(&self) -> Field<$type> {
                let place = self.0.wrapping_byte_add(std::mem::offset_of!($name, $field)).cast();
                Field(if self.mask() & 1 << $bit == 0 { std::ptr::null_mut() } else { place })
            })*
        })*

        pub(crate) fn masked_structs() -> Facts {
            let mut facts = Facts::new();
            $(facts.extend(field_facts!(stringify!($name), $name, $mask, $mask_type));
            $(let needs = stringify!($selector);
            facts.push(Fact { needs, expression: needs.into(), value: 1 << $bit });
            facts.extend(field_facts!(needs, $name, $field, $type));)*)*
            facts
        }
    };
}

mod constants;
mod structs;

pub(crate) use self::constants::*;
pub(crate) use self::structs::*;
