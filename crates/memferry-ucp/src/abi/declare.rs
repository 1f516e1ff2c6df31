//! Macros that declare a C item, and also list the facts about it that `tests/layouts.rs` checks.

pub(crate) type Facts = Vec<Fact>;

/// A C expression, and the value that it must have under UCX's headers.
pub(crate) struct Fact {
    /// The C name that the expression depends on. Older headers may lack it, and the fact is then skipped.
    pub(crate) needs: &'static str,
    pub(crate) expression: String,
    pub(crate) value: i128,
}

/// Declares constants, grouped by their Rust type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        pub(crate) fn constants() -> Facts {
            vec![$($(Fact { needs: stringify!($name), expression: stringify!($name).into(), value: $name as i128 },)*)*]
        }
    };
}

/// The facts about one field's offset and size.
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

/// Declares structs whose layout is the same in every release.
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

/// Declares structs that start with a field mask. Each field names the bit that selects it.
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
                Field { place, is_selected: self.mask() & 1 << $bit != 0 }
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

pub(super) use {constants, field_facts, masked, plain};
