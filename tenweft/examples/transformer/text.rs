//! A text file as tokens, one for each character.

use std::collections::BTreeSet;
use std::path::Path;

use ndarray::Array2;
use tenweft::prelude::*;

pub struct Text {
    /// The distinct characters, in order. A token is a position in this list.
    pub alphabet: Vec<char>,
    /// The start of the text. It is longer than the context.
    pub training: Vec<i32>,
    /// The last tenth of the text, or more if the context needs more.
    pub validation: Vec<i32>,
}

impl Text {
    pub fn read(path: &Path, context: usize) -> Result<Self, String> {
        let file = path.display();
        let bytes = std::fs::read(path).map_err(|error| format!("cannot read {file}: {error}"))?;
        let text = String::from_utf8(bytes).map_err(|error| format!("{file} is not text in UTF-8: {error}"))?;
        if text.is_empty() {
            return Err(format!("{file} is empty"));
        }
        let alphabet = Vec::from_iter(BTreeSet::from_iter(text.chars()));
        let token_of = |character: char| alphabet.partition_point(|&other| other < character) as i32;
        let mut training: Vec<i32> = text.chars().map(token_of).collect();

        // Training and validation each need one sequence, and the character after it.
        let length = training.len();
        let needed = 2 * (context + 1);
        if length < needed {
            return Err(format!("{file} is too short: --context {context} needs {needed} characters, not {length}"));
        }
        let validation = training.split_off(length - (length / 10).max(context + 1));
        Ok(Self { alphabet, training, validation })
    }
}

/// The sequences of `context` tokens at `starts`, and the successor of each of their tokens.
pub fn batch(tokens: &[i32], starts: &[usize], context: usize, device: &Device) -> Result<[NdArray; 2]> {
    let shifted_by = |shift: usize| {
        device.upload(&Array2::from_shape_fn((starts.len(), context), |(row, i)| tokens[starts[row] + i + shift]))
    };
    Ok([shifted_by(0)?, shifted_by(1)?])
}
