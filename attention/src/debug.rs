//! `Debug` for the types that hold a device's own, which a derive would require to have it too.

/// Shows just the named fields. The generic parameters come first, in brackets.
macro_rules! debug_fields {
    ([$($generics:tt)*] $name:ident<$($argument:tt),*>: $($field:ident),*) => {
        impl<$($generics)*> std::fmt::Debug for $name<$($argument),*> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut shown = f.debug_struct(stringify!($name));
                shown$(.field(stringify!($field), &self.$field))*.finish_non_exhaustive()
            }
        }
    };
}
