//! Finds what another module has already made from the same arrays, so that a weight is copied or packed only once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tenweft_abi::Result;

use crate::array::Identity;
use crate::{Location, NdArray};

/// Holds nothing alive: what was made goes with the last module that uses it.
static MADE: Mutex<BTreeMap<Key, Weak<Made>>> = Mutex::new(BTreeMap::new());

fn registry() -> MutexGuard<'static, BTreeMap<Key, Weak<Made>>> {
    MADE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Everything that decides some arrays' values and place.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    recipe: String,
    location: String,
    /// The addresses of the sources' identities.
    sources: Vec<usize>,
}

/// Arrays that were made from others, and are never written again.
pub(crate) struct Made {
    pub arrays: Vec<NdArray>,
    /// Its key, and the identities that keep the addresses in the key from being used again.
    entry: Option<(Key, Vec<Identity>)>,
}

impl Made {
    pub fn unshared(arrays: Vec<NdArray>) -> Arc<Self> {
        Arc::new(Self { arrays, entry: None })
    }

    /// What `recipe` has made of `sources` at `location`, or else what `make` makes now.
    pub fn find_or(
        recipe: String,
        sources: &[&NdArray],
        location: Location,
        make: impl FnOnce() -> Result<Vec<NdArray>>,
    ) -> Result<Arc<Self>> {
        let Some(identities) = sources.iter().map(|source| source.identity()).collect::<Option<Vec<_>>>() else {
            return make().map(Self::unshared);
        };
        let sources = identities.iter().map(|identity| identity.as_ptr().addr()).collect();
        let key = Key { recipe, location: location.to_string(), sources };
        let found = registry().get(&key).and_then(Weak::upgrade);
        if let Some(made) = found {
            return Ok(made);
        }
        let made = Arc::new(Self { arrays: make()?, entry: Some((key.clone(), identities)) });
        registry().insert(key, Arc::downgrade(&made));
        Ok(made)
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        let Some((key, _)) = &self.entry else { return };
        let mut registry = registry();
        // Another thread may have made the same arrays since.
        if registry.get(key).is_some_and(|made| made.strong_count() == 0) {
            registry.remove(key);
        }
    }
}
