//! The small vocabularies of primitives, and how they are spelled in traces.

use std::fmt;
use std::str::FromStr;

use tenweft_abi::{Error, Result, list};

/// Defines an enum that prints as, and parses from, one word for each variant.
macro_rules! vocabulary {
    ($(#[$doc:meta])* $name:ident, $noun:literal { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(word: &str) -> Result<Self> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Error::invalid(format!("`{word}` is not a {}", $noun)).help(format!("use {}", list([$($word),+])))),
                }
            }
        }
    };
}

vocabulary! {
    /// Where a cache is kept.
    Scope, "scope" {
        /// Private to a thread: in registers if it is small and its loops are unrolled.
        Local = "local",
        /// In a GPU block's shared memory, holding what all of its threads need. A CPU stores it as local.
        Shared = "shared",
        /// The copies for all iterations lie side by side, and are made before the kernel starts.
        /// Those of a param are made once, by `Module::bind`.
        Global = "global",
    }
}

vocabulary! {
    /// An axis of a GPU's grid of blocks, or of a block's threads. `x` varies fastest.
    Binding, "binding" {
        /// `blockIdx.x`
        BlockX = "block.x",
        /// `blockIdx.y`
        BlockY = "block.y",
        /// `blockIdx.z`
        BlockZ = "block.z",
        /// `threadIdx.x`
        ThreadX = "thread.x",
        /// `threadIdx.y`
        ThreadY = "thread.y",
        /// `threadIdx.z`
        ThreadZ = "thread.z",
    }
}

impl Binding {
    /// 0 for x, 1 for y, 2 for z.
    pub(crate) fn axis(self) -> usize {
        self as usize % 3
    }

    pub(crate) fn is_thread(self) -> bool {
        matches!(self, Self::ThreadX | Self::ThreadY | Self::ThreadZ)
    }
}
