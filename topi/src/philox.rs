//! Philox4x32-10, which maps a key and a counter to four random words.
//!
//! It is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".

use tenweft_abi::DType;
use tenweft_te::Expr;

const ROUNDS: usize = 10;
const MULTIPLIERS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
/// What each round adds to the key.
const KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];

/// The block of four `u32` words for a key and a counter, whose words are cast to `u32`.
pub(crate) fn block(key: [Expr; 2], counter: [Expr; 4]) -> [Expr; 4] {
    let mut key = key.map(|word| word.cast(DType::U32));
    let mut words = counter.map(|word| word.cast(DType::U32));
    for _ in 0..ROUNDS {
        let [a, b, c, d] = words;
        words = [
            c.mul_high(MULTIPLIERS[1]) ^ (b ^ &key[0]),
            c * MULTIPLIERS[1],
            a.mul_high(MULTIPLIERS[0]) ^ (d ^ &key[1]),
            a * MULTIPLIERS[0],
        ];
        key = [&key[0] + KEY_STEPS[0], &key[1] + KEY_STEPS[1]];
    }
    words
}

#[cfg(test)]
mod tests {
    use tenweft_te::compute;
    use tenweft_te::ir::Kind;

    use super::*;

    /// The known answers that come with the authors' library, Random123.
    #[test]
    fn blocks_are_the_published_ones() {
        let answers: [([u32; 2], [u32; 4], [u32; 4]); 3] = [
            ([0; 2], [0; 4], [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]),
            ([u32::MAX; 2], [u32::MAX; 4], [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]),
            (
                [0xa4093822, 0x299f31d0],
                [0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344],
                [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1],
            ),
        ];
        for (key, counter, expected) in answers {
            for (word, expected) in block(key.map(Expr::from), counter.map(Expr::from)).into_iter().zip(expected) {
                // Defining a tensor folds all the rounds into one constant.
                let tensor = compute("word", (), |[]| word).unwrap();
                let Kind::Constant(value) = tensor.stage().form.bodies()[0].nodes[0].kind else { panic!("not folded") };
                assert_eq!(value.to_i64(), i64::from(expected));
            }
        }
    }
}
