//! What each rank brings to a meeting. All ranks get back the maximum of each word.

use bytemuck::{Pod, Zeroable};

/// A hash by which ranks compare texts.
pub(super) fn hash(text: &str) -> i64 {
    i64::from_le_bytes(*blake3::hash(text.as_bytes()).as_bytes().first_chunk().unwrap_or(&[0; 8]))
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Ballot {
    /// The hash of the rank's note.
    hash: i64,
    /// The complement of that hash. Its maximum tells the hashes' minimum.
    complement: i64,
    /// 1 more than the rank's number in the world if the rank is leaving the job, and else 0.
    leaver: i64,
    /// 1 if the rank is not leaving.
    is_staying: i64,
}

// SAFETY: the struct is four `i64`s, with no padding.
unsafe impl Zeroable for Ballot {}
// SAFETY: as above.
unsafe impl Pod for Ballot {}

impl Ballot {
    pub fn staying(note: &str) -> Self {
        let hash = hash(note);
        Self { hash, complement: !hash, leaver: 0, is_staying: 1 }
    }

    pub fn leaving(rank: usize) -> Self {
        Self { leaver: rank as i64 + 1, ..Self::default() }
    }

    pub fn words(&self) -> &[i64] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }

    pub fn words_mut(&mut self) -> &mut [i64] {
        bytemuck::cast_slice_mut(std::slice::from_mut(self))
    }

    pub fn from_words(words: &[i64]) -> Self {
        bytemuck::cast_slice(words)[0]
    }

    /// Of the maximum of all ballots: a rank that is leaving, if any is.
    pub fn leaver(&self) -> Option<i64> {
        if self.leaver > 0 { Some(self.leaver - 1) } else { None }
    }

    /// Of the maximum of all ballots: whether any rank is not leaving.
    pub fn is_anyone_staying(&self) -> bool {
        self.is_staying > 0
    }

    /// Of the maximum of all ballots: whether all ranks brought the same note.
    pub fn is_unanimous(&self) -> bool {
        self.hash == !self.complement
    }
}
