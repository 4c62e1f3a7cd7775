//! Enums whose variants have names in files and in reports.

/// Declares an enum with `ALL`, `name`, `Display` and `FromStr`. `$key` names it in errors.
macro_rules! named_enum {
    (
        $(#[$doc:meta])*
        pub enum $type:ident as $key:literal {
            $($(#[$variant_doc:meta])* $variant:ident = $name:literal,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $type {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that [`FromStr`](std::str::FromStr) accepts.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = heedful::Error;

            fn from_str(name: &str) -> heedful::Result<Self> {
                Self::ALL.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
                    let (key, known) = ($key, [$($name),*].join(", "));
                    let message = format!("{key} is {name:?}, but must be one of {known}");
                    heedful::Error::Invalid(message)
                })
            }
        }
    };
}
pub(crate) use named_enum;
