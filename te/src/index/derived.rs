//! Derived sizes: names for long expressions of run-time sizes, which each call computes once.
//!
//! Without them, the size after a chain of slices, or after a concatenation of many widths, would be written out in
//! every index that depends on it. With them, a stage of length `a + b + c + ... + z` has the shape
//! `[(a + b + c + ...)#hash]`.
//!
//! A [measured](crate::measure) size is a derived size too, whose definition is its own name.
//!
//! Proofs know only that a derived size is not negative. Whatever else they need is checked at the call.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Atom, Index, Int};
use crate::Tensor;

/// A size with more atoms than this gets a name. A padded and strided window adds about six.
const MAX_WEIGHT: usize = 32;
/// Each minimum doubles the cases that a proof tries. A slice by run-time sizes has up to two.
const MAX_MINIMA: usize = 2;
/// How much of its definition the name of a derived size shows.
const SHOWN_CHARACTERS: usize = 24;

/// A run-time size that is computed from other sizes. Two derived sizes compare by their names alone.
pub struct Derived {
    /// The start of the definition, and a hash of all of it. Equal definitions get equal names.
    pub name: Arc<str>,
    /// The value, in terms of other sizes.
    pub definition: Index,
    /// A number that is greater than the depth of each derived size in the definition.
    pub depth: usize,
    /// The value where each size in the definition is at its hint, if they all have one.
    pub hint: Option<Int>,
    /// The measurements that the value depends on.
    pub measurements: Vec<Tensor>,
}

impl Derived {
    /// Whether the size comes from data, and not from other sizes.
    pub(crate) fn is_measured(&self) -> bool {
        self.definition == Index::size(&self.name)
    }
}

impl Index {
    /// Whether the index is too long to be the size of a stage, which every index into the stage repeats.
    pub(crate) fn needs_name(&self) -> bool {
        self.weight() > MAX_WEIGHT || self.has_many_minima()
    }

    /// Whether the index has more minima and maxima of run-time sizes than proofs can afford.
    pub fn has_many_minima(&self) -> bool {
        let minimum_of_sizes = |atom: &Atom| match atom {
            Atom::Min(options) if options.iter().all(|option| option.vars().is_empty()) => Some(atom.clone()),
            _ => None,
        };
        self.gather(minimum_of_sizes).len() > MAX_MINIMA
    }

    /// A derived size that stands for this index, which must have no variables and never be negative.
    pub(crate) fn abbreviated(&self) -> Index {
        let start: String = self.to_string().chars().take(SHOWN_CHARACTERS).collect();
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(self);
        let name = format!("({}...)#{hash:016x}", start.trim_start_matches('(')).into();
        let depth = self.derived_sizes().iter().map(|size| size.depth + 1).max().unwrap_or(0);
        let measurements = self.measurements();
        Atom::Derived(Arc::new(Derived { name, definition: self.clone(), depth, hint: self.hint(), measurements }))
            .into()
    }

    /// The size that `measurement` gives.
    pub(crate) fn measured(name: &str, measurement: Tensor) -> Index {
        let size = Derived {
            name: name.into(),
            definition: Index::size(name),
            depth: 0,
            hint: None,
            measurements: vec![measurement],
        };
        Atom::Derived(Arc::new(size)).into()
    }

    /// The measurements that the index depends on.
    pub fn measurements(&self) -> Vec<Tensor> {
        let mut found: Vec<Tensor> = Vec::new();
        self.any_atom(&mut |atom| {
            if let Atom::Derived(size) = atom {
                for measurement in &size.measurements {
                    if !found.contains(measurement) {
                        found.push(measurement.clone());
                    }
                }
            }
            false
        });
        found
    }

    /// The value of an index without variables, where `value_of` gives the named and the measured sizes.
    pub fn value_with(&self, value_of: impl Fn(&str) -> Option<Int>) -> Option<Int> {
        let mut all = BTreeSet::new();
        let mut pending = self.derived_sizes();
        while let Some(size) = pending.pop() {
            if !size.is_measured() && all.insert((size.depth, size.clone())) {
                pending.extend(size.definition.derived_sizes());
            }
        }
        let mut values: FxHashMap<Arc<str>, Int> = FxHashMap::default();
        let evaluate = |index: &Index, values: &FxHashMap<Arc<str>, Int>| {
            let known = |name: &str| values.get(name).copied().or_else(|| value_of(name));
            index.substitute_sizes(|name| known(name).map(Index::from)).as_constant()
        };
        for (_, size) in all {
            values.insert(size.name.clone(), evaluate(&size.definition, &values)?);
        }
        evaluate(self, &values)
    }

    /// The derived sizes that occur in the index, but not the sizes in their definitions.
    pub(crate) fn derived_sizes(&self) -> Vec<Arc<Derived>> {
        self.gather(|atom| if let Atom::Derived(size) = atom { Some(size.clone()) } else { None })
    }
}

impl PartialEq for Derived {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Derived {}

impl PartialOrd for Derived {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Derived {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name.cmp(&other.name)
    }
}

impl Hash for Derived {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// A long chain would overflow the stack if each size dropped the size before it.
impl Drop for Derived {
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.definition).derived_sizes();
        while let Some(size) = pending.pop() {
            if let Some(mut size) = Arc::into_inner(size) {
                pending.extend(std::mem::take(&mut size.definition).derived_sizes());
            }
        }
    }
}
