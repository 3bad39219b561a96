//! A hash that is long enough for equal hashes to be trusted.

use std::hash::Hasher;

/// Takes values through [`Hash`](std::hash::Hash), and gives 256 bits.
///
/// It gathers the bytes first, since BLAKE3 is slow on the short pieces that derived hashes write.
#[derive(Default)]
pub(super) struct Digest(Vec<u8>);

impl Digest {
    pub fn finalize(&self) -> blake3::Hash {
        blake3::hash(&self.0)
    }
}

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("`finalize` gives all 256 bits")
    }
}
