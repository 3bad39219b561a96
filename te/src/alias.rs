//! What an operator gives when it has nothing to do, as a cast to the same dtype or a padding of 0 has.
//!
//! An alias is the same stage as its original, so it costs nothing and schedules never see it. Only
//! [`grad`](crate::grad) tells the two apart: the gradient by an alias counts just the paths that go through it.

use std::sync::Arc;

use crate::Tensor;

/// One link of a chain of aliases. Its address is its identity.
pub(crate) struct Alias {
    /// Set if this is an alias of an alias.
    original: Option<Arc<Alias>>,
}

/// Tells tensors apart as `==` does, and their aliases too. It is valid while the tensor lives.
pub(crate) type AliasKey = (u64, usize, Option<*const Alias>);

impl Tensor {
    /// The same stage, as a tensor that has a gradient of its own.
    #[doc(hidden)]
    pub fn alias(&self) -> Tensor {
        let mut alias = self.clone();
        alias.alias = Some(Arc::new(Alias { original: self.alias.clone() }));
        alias
    }

    /// The tensor that this is an alias of, or else itself.
    pub(crate) fn original(&self) -> Tensor {
        let mut original = self.clone();
        original.alias = None;
        original
    }

    pub(crate) fn alias_key(&self) -> AliasKey {
        (self.stage().id, self.output(), self.alias.as_ref().map(Arc::as_ptr))
    }

    /// Whether a gradient that reaches this tensor reaches `other` too, which must be equal to it.
    pub(crate) fn passes_through(&self, other: &Tensor) -> bool {
        let Some(wanted) = &other.alias else { return true };
        let mut chain = std::iter::successors(self.alias.as_ref(), |alias| alias.original.as_ref());
        chain.any(|alias| Arc::ptr_eq(alias, wanted))
    }
}

/// A long chain would overflow the stack if each link dropped the one before.
impl Drop for Alias {
    fn drop(&mut self) {
        let mut next = self.original.take();
        while let Some(mut alias) = next.and_then(Arc::into_inner) {
            next = alias.original.take();
        }
    }
}
