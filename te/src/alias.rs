//! Aliases: what an operator gives when it has nothing to do, such as a cast to the same dtype or a padding of 0.
//!
//! An alias is the same stage as its original, so it costs nothing and schedules never see it. Only
//! [`grad`](crate::grad()) tells the two apart, as it would if the operator had made a stage:
//!
//! ```text
//! a = cast(x, f32)        an alias, if `x` holds f32
//! y = a + x               the gradient is 1 with respect to `a`, and 2 with respect to `x`
//! ```

use std::sync::Arc;

use crate::Tensor;

/// One link of a chain of aliases. Its address is its identity.
pub(crate) struct Alias {
    /// The link before this link, for an alias of an alias.
    original: Option<Arc<Alias>>,
}

/// Tells tensors apart as `==` does, and tells their aliases apart too. A key is valid while its tensor lives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct AliasKey {
    stage_id: u64,
    output: usize,
    alias: Option<*const Alias>,
}

impl Tensor {
    /// The same stage, as a tensor that has a gradient of its own.
    #[doc(hidden)]
    pub fn alias(&self) -> Tensor {
        let mut alias = self.clone();
        alias.alias = Some(Arc::new(Alias { original: self.alias.clone() }));
        alias
    }

    /// The tensor at the start of the chain of aliases, which is this tensor if it is not an alias.
    pub(crate) fn original(&self) -> Tensor {
        let mut original = self.clone();
        original.alias = None;
        original
    }

    pub(crate) fn alias_key(&self) -> AliasKey {
        AliasKey { stage_id: self.stage().id, output: self.output(), alias: self.alias.as_ref().map(Arc::as_ptr) }
    }

    /// Whether a gradient that reaches this tensor reaches `other` too. The two must have the same original.
    pub(crate) fn passes_through(&self, other: &Tensor) -> bool {
        let Some(wanted) = &other.alias else { return true };
        let mut chain = std::iter::successors(self.alias.as_ref(), |alias| alias.original.as_ref());
        chain.any(|alias| Arc::ptr_eq(alias, wanted))
    }
}

/// A long chain would overflow the stack if each link dropped the link before it.
impl Drop for Alias {
    fn drop(&mut self) {
        let mut next = self.original.take();
        while let Some(mut alias) = next.and_then(Arc::into_inner) {
            next = alias.original.take();
        }
    }
}
