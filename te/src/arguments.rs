//! The forms in which shapes and indices can be written.

use crate::{Expr, IndexVar, Size};

macro_rules! list_argument {
    ($(#[$doc:meta])* $trait:ident::$method:ident -> $item:ty; alone: $($single:ty),+) => {
        $(#[$doc])*
        ///
        /// Only tenweft implements it.
        pub trait $trait {
            /// One item for each dimension.
            #[doc(hidden)]
            fn $method(self) -> Vec<$item>;
        }

        $(impl $trait for $single {
            fn $method(self) -> Vec<$item> { vec![self.into()] }
        })+

        list_argument!(@lists $trait $method $item;
            [] &[T], [] Vec<T>, [] &Vec<T>, [const N: usize] [T; N], [const N: usize] &[T; N]);
        list_argument!(@tuples $trait $method $item; A B C D E F G H);
    };
    (@lists $trait:ident $method:ident $item:ty; $([$($generics:tt)*] $list:ty),+) => {$(
        impl<T: Clone + Into<$item>, $($generics)*> $trait for $list {
            fn $method(self) -> Vec<$item> { self.iter().cloned().map(T::into).collect() }
        }
    )+};
    (@tuples $trait:ident $method:ident $item:ty;) => {
        impl $trait for () {
            fn $method(self) -> Vec<$item> { Vec::new() }
        }
    };
    (@tuples $trait:ident $method:ident $item:ty; $first:ident $($rest:ident)*) => {
        impl<$first: Into<$item>, $($rest: Into<$item>),*> $trait for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            fn $method(self) -> Vec<$item> {
                let ($first, $($rest),*) = self;
                vec![$first.into(), $($rest.into()),*]
            }
        }
        list_argument!(@tuples $trait $method $item; $($rest)*);
    };
}

list_argument! {
    /// A shape: a tuple, array or slice of numbers and [`Size`]s, one of those alone, or `()` for rank 0.
    IntoShape::into_shape -> Size; alone: usize, i32, i64, Size, &Size
}

list_argument! {
    /// The indices of an element: a tuple, array or slice of expressions, one alone, or `()` for rank 0.
    IntoIndices::into_indices -> Expr; alone: usize, i32, i64, Size, &Size, IndexVar, Expr, &Expr
}
