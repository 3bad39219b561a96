//! The forms in which shapes and indices can be written.
//!
//! Each of `(n, 3)`, `[2, 3]`, `&sizes`, `n` and `()` is a shape. Tuples let one list mix numbers with sizes.

use crate::{Expr, IndexVar, Size};

/// Defines a trait that converts to `Vec<$element>`. It is implemented for each `alone` type, for arrays, slices and
/// vectors, and for tuples of up to eight values.
macro_rules! list_argument {
    ($(#[$doc:meta])* $trait:ident::$method:ident -> $element:ty; alone: $($single:ty),+) => {
        $(#[$doc])*
        ///
        /// Only tenweft implements this trait.
        pub trait $trait {
            /// The list, with one value for each dimension.
            #[doc(hidden)]
            fn $method(self) -> Vec<$element>;
        }

        $(impl $trait for $single {
            fn $method(self) -> Vec<$element> { vec![self.into()] }
        })+

        list_argument!(@lists $trait $method $element;
            [] &[T], [] Vec<T>, [] &Vec<T>, [const N: usize] [T; N], [const N: usize] &[T; N]);
        list_argument!(@tuples $trait $method $element; A B C D E F G H);
    };
    (@lists $trait:ident $method:ident $element:ty; $([$($generics:tt)*] $list:ty),+) => {$(
        impl<T: Clone + Into<$element>, $($generics)*> $trait for $list {
            fn $method(self) -> Vec<$element> { self.iter().cloned().map(T::into).collect() }
        }
    )+};
    (@tuples $trait:ident $method:ident $element:ty;) => {
        impl $trait for () {
            fn $method(self) -> Vec<$element> { Vec::new() }
        }
    };
    (@tuples $trait:ident $method:ident $element:ty; $first:ident $($rest:ident)*) => {
        impl<$first: Into<$element>, $($rest: Into<$element>),*> $trait for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            fn $method(self) -> Vec<$element> {
                let ($first, $($rest),*) = self;
                vec![$first.into(), $($rest.into()),*]
            }
        }
        list_argument!(@tuples $trait $method $element; $($rest)*);
    };
}

list_argument! {
    /// A shape: a tuple, array or slice of numbers and [`Size`]s, a single number or size, or `()` for rank 0.
    IntoShape::into_shape -> Size; alone: usize, i32, i64, Size, &Size
}

list_argument! {
    /// The indices of an element: a tuple, array or slice of expressions, a single expression, or `()` for rank 0.
    IntoIndices::into_indices -> Expr; alone: usize, i32, i64, Size, &Size, IndexVar, Expr, &Expr
}
