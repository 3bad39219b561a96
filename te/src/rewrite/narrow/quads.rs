//! Multiplies a weight's [quads](super::panels) by integers of the other operand, with the dots that a CPU has.

use tenweft_abi::{DType, Dot};

use super::IntegerDots;
use super::operand::Operand;
use super::panels::{GROUP, Levels, Matrix, QUAD};
use super::stages::Stages;
use crate::Tensor;
use crate::code::{Builder, Value};
use crate::index::{Index, Int};
use crate::op::Op;
use crate::rewrite::code::code;
use crate::stage::Read;

/// The bytes of a word that are the low bytes of its halves.
const LOW_BYTES: Int = 0x00ff_00ff;
/// The top bit of each byte.
const TOP_BITS: Int = 0x8080_8080;
/// A word with 1 in each half.
const EACH_HALF: Int = 0x0001_0001;

/// How a quad is multiplied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// By one dot with a word of four `i8`.
    Bytes(Dot),
    /// By one dot into halves, which are widened after so many quads, before they can overflow.
    Halves { quads: usize },
    /// By two dots with words of two `i16`. One takes the quad's even bytes, and one its odd bytes.
    Pairs,
}

impl Method {
    /// The fastest way to multiply levels of up to `most` by `i8`.
    pub fn for_bytes(dots: IntegerDots, most: Int) -> Self {
        // The greatest magnitude comes of -128, and so is that of a negative sum.
        let most_of_quad = 2 * most.max(1) * -Int::from(i8::MIN);
        match dots {
            IntegerDots::MixedBytes => Self::Bytes(Dot::U8I8),
            IntegerDots::SignedBytes => Self::Bytes(Dot::I8I8),
            IntegerDots::Halves => match -Int::from(i16::MIN) / most_of_quad {
                0 => Self::Pairs,
                quads => Self::Halves { quads: quads as usize },
            },
        }
    }

    /// What is taken from levels of up to `most` before they are multiplied, so that they fit the dot's parts.
    pub fn bias(self, most: Int) -> Int {
        if self == Self::Bytes(Dot::I8I8) && most > i8::MAX.into() { -Int::from(i8::MIN) } else { 0 }
    }

    /// The other operand's words for each quad.
    fn words(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }
}

/// A weight's levels, and the words of the other operand that go with them.
pub(super) struct Quads<'a> {
    matrix: &'a Matrix<'a>,
    levels: &'a Levels,
    method: Method,
    /// The other operand's axes without its depth, then the words for one quad, and then the quads.
    words: Tensor,
}

impl<'a> Quads<'a> {
    /// `integers` stands for the matrix's input. Its values fit the parts of `method`.
    pub fn new(
        stages: &mut Stages,
        matrix: &'a Matrix<'a>,
        levels: &'a Levels,
        integers: &Operand,
        method: Method,
    ) -> Self {
        let mut shape = integers.without_depth(&integers.extents);
        let others = Index::axes(shape.len());
        let [word, quad] = [0, 1].map(|number| Index::axis(others.len() + number));
        shape.extend([method.words().into(), matrix.group_count() * (GROUP / QUAD)]);
        let to_word = if method == Method::Pairs { word * levels.order.quarter() } else { 0.into() };
        let body = code(|builder| {
            let part = |byte: usize| {
                integers.add_element(
                    builder,
                    &others,
                    levels.order.position(&quad, byte) + &to_word,
                    &integers.padded_length(GROUP),
                )
            };
            let parts: Vec<Value> = (0..QUAD).step_by(method.words()).map(part).collect();
            builder.word(&parts)
        });
        Self { matrix, levels, method, words: stages.layout(&format!("{}_words", integers.name), shape, body) }
    }

    /// Adds to `sum` the products of some quads, whose `numbers` count from `first`. See [`Levels::add_quad`].
    pub fn add_products(
        &self,
        builder: &mut Builder<Read>,
        first: &Index,
        numbers: std::ops::Range<usize>,
        mut sum: Value,
    ) -> Value {
        let dot = |builder: &mut Builder<Read>, dot: Dot, operands: [Value; 3]| {
            builder.apply(Op::Dot(dot), dot.sum_dtype(), &operands)
        };
        let no_halves = builder.number(DType::U32, 0);
        let mut halves = no_halves;
        for number in numbers.clone() {
            let quad = self.levels.add_quad(builder, self.matrix, first, number);
            let word = self.add_word(builder, 0, first + number);
            match self.method {
                Method::Bytes(bytes) => {
                    let flipped = if self.method.bias(self.levels.most) == 0 { 0 } else { TOP_BITS };
                    let quad = builder.with_number(Op::Xor, quad, flipped);
                    sum = dot(builder, bytes, [quad, word, sum]);
                }
                Method::Halves { quads } => {
                    halves = dot(builder, Dot::U8I8Halves, [quad, word, halves]);
                    if (number + 1 - numbers.start).is_multiple_of(quads) || number + 1 == numbers.end {
                        let ones = builder.number(DType::U32, EACH_HALF);
                        sum = dot(builder, Dot::I16, [halves, ones, sum]);
                        halves = no_halves;
                    }
                }
                Method::Pairs => {
                    let even_bytes = builder.with_number(Op::And, quad, LOW_BYTES);
                    sum = dot(builder, Dot::I16, [even_bytes, word, sum]);
                    let odd_bytes = builder.apply(Op::OddBytes, DType::U32, &[quad]);
                    let second_word = self.add_word(builder, 1, first + number);
                    sum = dot(builder, Dot::I16, [odd_bytes, second_word, sum]);
                }
            }
        }
        sum
    }

    fn add_word(&self, builder: &mut Builder<Read>, word: usize, quad: Index) -> Value {
        let input = self.matrix.input;
        builder.element(&self.words, [input.without_depth(&input.indices), vec![word.into(), quad]].concat())
    }
}
