//! Finds what another module has already made from the same arrays, so that a weight is copied or packed only once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tenweft_abi::Result;

use crate::array::{Identity, NdArray};
use crate::device::Location;
use crate::os::lock;

/// The registry holds nothing alive: what was made goes with the last module that uses it.
static REGISTRY: Mutex<BTreeMap<Key, Weak<Made>>> = Mutex::new(BTreeMap::new());

/// Everything that decides some arrays' values and place.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    recipe: String,
    location: String,
    /// The addresses of the sources' identities.
    sources: Vec<usize>,
}

/// Arrays that were made from others, and are never written again.
pub(super) struct Made {
    arrays: Vec<NdArray>,
    /// `None` if the arrays are not in the registry.
    key: Option<Key>,
    /// These keep the addresses in the key from being used again.
    _sources: Vec<Identity>,
}

impl Made {
    pub fn unshared(arrays: Vec<NdArray>) -> Arc<Self> {
        Arc::new(Self { arrays, key: None, _sources: Vec::new() })
    }

    /// What `recipe` has made of `sources` at `location`, or else what `make` makes.
    pub fn find_or(
        recipe: String,
        sources: &[&NdArray],
        location: Location,
        make: impl FnOnce() -> Result<Vec<NdArray>>,
    ) -> Result<Arc<Self>> {
        let identities: Option<Vec<Identity>> = sources.iter().map(|source| source.identity()).collect();
        let Some(identities) = identities else { return make().map(Self::unshared) };
        let sources = identities.iter().map(|identity| identity.as_ptr().addr()).collect();
        let key = Key { recipe, location: location.to_string(), sources };
        let found = lock(&REGISTRY).get(&key).and_then(Weak::upgrade);
        if let Some(made) = found {
            return Ok(made);
        }
        let made = Arc::new(Self { arrays: make()?, key: Some(key.clone()), _sources: identities });
        lock(&REGISTRY).insert(key, Arc::downgrade(&made));
        Ok(made)
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        let Some(key) = &self.key else { return };
        let mut registry = lock(&REGISTRY);
        // Another thread may have made the same arrays since.
        if registry.get(key).is_some_and(|made| made.strong_count() == 0) {
            registry.remove(key);
        }
    }
}

/// A module's hold on one of the arrays that were made together.
#[derive(Clone)]
pub(super) struct Kept {
    made: Arc<Made>,
    position: usize,
}

impl Kept {
    pub fn new(made: Arc<Made>, position: usize) -> Self {
        Self { made, position }
    }

    /// The values of `array` at `location`, in memory that nothing can change.
    pub fn of(array: &NdArray, location: Location) -> Result<Self> {
        let made = match array.share() {
            Some(shared) if array.location() == location && !array.is_small_and_mapped() => {
                Made::unshared(vec![shared])
            }
            _ => Made::find_or("a copy".to_owned(), &[array], location, || Ok(vec![array.to_device(location)?]))?,
        };
        Ok(Self::new(made, 0))
    }

    pub fn array(&self) -> &NdArray {
        &self.made.arrays[self.position]
    }
}
