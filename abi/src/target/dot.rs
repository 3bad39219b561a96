//! The table of the instructions with which CPUs multiply narrow numbers.
//!
//! All of them work on *words*: 32 bits that hold two or four *parts*, the first of them in the lowest bits. They multiply the
//! parts of two words pair by pair, and add the products to a sum:
//!
//! ```text
//! sum + left.0 * right.0 + left.1 * right.1 + left.2 * right.2 + left.3 * right.3
//! ```
//!
//! A [`Dot`] says what the parts are, and has a meaning on every CPU. A row of the table says that some CPUs have an instruction for
//! it. So a new instruction is a row here, and a routine in `codegen-c/src/support/dots.h`.

use half::bf16;

use super::{CpuFeature, Target};
use crate::{DType, Scalar};

/// What the parts of two words are, and how their products are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dot {
    /// Two `bf16` by two `bf16`, into an `f32`. A subnormal number counts as 0, and a subnormal sum becomes 0.
    Bf16,
    /// Two `i16` by two `i16`, into an `i32`.
    I16,
    /// Four `u8` by four `i8`, into an `i32`.
    U8I8,
    /// Four `i8` by four `u8`, into an `i32`.
    I8U8,
    /// Four `i8` by four `i8`, into an `i32`.
    I8I8,
    /// Four `u8` by four `i8`, into a word of two `i16`, each of which takes two products. The sum of those two saturates.
    U8I8Halves,
}

/// One instruction for a [`Dot`].
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct DotInstruction {
    /// The name in the processor's manual.
    pub name: &'static str,
    /// What the instruction computes.
    pub dot: Dot,
    /// What a CPU must have.
    pub feature: CpuFeature,
    /// Whether it multiplies tiles of 16 by 16 words. Otherwise it computes one sum in each lane of a vector.
    pub is_for_tiles: bool,
}

#[rustfmt::skip]
static TABLE: [DotInstruction; 12] = [
    DotInstruction { name: "tdpbf16ps",  dot: Dot::Bf16,       feature: CpuFeature::Amx,        is_for_tiles: true },
    DotInstruction { name: "tdpbusd",    dot: Dot::U8I8,       feature: CpuFeature::Amx,        is_for_tiles: true },
    DotInstruction { name: "tdpbsud",    dot: Dot::I8U8,       feature: CpuFeature::Amx,        is_for_tiles: true },
    DotInstruction { name: "tdpbssd",    dot: Dot::I8I8,       feature: CpuFeature::Amx,        is_for_tiles: true },
    DotInstruction { name: "vdpbf16ps",  dot: Dot::Bf16,       feature: CpuFeature::Avx512Bf16, is_for_tiles: false },
    DotInstruction { name: "vpdpbusd",   dot: Dot::U8I8,       feature: CpuFeature::Avx512Vnni, is_for_tiles: false },
    DotInstruction { name: "vpdpwssd",   dot: Dot::I16,        feature: CpuFeature::Avx512Vnni, is_for_tiles: false },
    DotInstruction { name: "vpdpbusd",   dot: Dot::U8I8,       feature: CpuFeature::AvxVnni,    is_for_tiles: false },
    DotInstruction { name: "vpdpwssd",   dot: Dot::I16,        feature: CpuFeature::AvxVnni,    is_for_tiles: false },
    DotInstruction { name: "vpmaddwd",   dot: Dot::I16,        feature: CpuFeature::Avx2,       is_for_tiles: false },
    DotInstruction { name: "vpmaddubsw", dot: Dot::U8I8Halves, feature: CpuFeature::Avx2,       is_for_tiles: false },
    DotInstruction { name: "sdot",       dot: Dot::I8I8,       feature: CpuFeature::NeonDot,    is_for_tiles: false },
];

#[doc(hidden)]
impl Target {
    /// The rows of the table that this target has.
    pub fn dot_instructions(&self) -> impl Iterator<Item = &'static DotInstruction> {
        TABLE.iter().filter(|instruction| self.instructions.has(instruction.feature))
    }

    /// Whether one instruction computes `dot` for each lane of a vector.
    pub fn has_vector_dot(&self, dot: Dot) -> bool {
        self.dot_instructions().any(|instruction| instruction.dot == dot && !instruction.is_for_tiles)
    }

    /// Whether one instruction computes `dot` for whole tiles.
    pub fn has_tile_dot(&self, dot: Dot) -> bool {
        self.dot_instructions().any(|instruction| instruction.dot == dot && instruction.is_for_tiles)
    }
}

impl Dot {
    /// Those that give a whole sum.
    const WHOLE: [Self; 5] = [Self::Bf16, Self::I16, Self::U8I8, Self::I8U8, Self::I8I8];

    /// The dot that multiplies parts of these dtypes into a whole sum.
    pub fn of(left: DType, right: DType) -> Option<Self> {
        Self::WHOLE.into_iter().find(|dot| dot.part_dtypes() == [left, right])
    }

    /// The name in generated source.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The dtypes of the parts of the left word and of the right word.
    pub fn part_dtypes(self) -> [DType; 2] {
        match self {
            Self::Bf16 => [DType::BF16, DType::BF16],
            Self::I16 => [DType::I16, DType::I16],
            Self::U8I8 | Self::U8I8Halves => [DType::U8, DType::I8],
            Self::I8U8 => [DType::I8, DType::U8],
            Self::I8I8 => [DType::I8, DType::I8],
        }
    }

    /// How many parts a word has.
    pub fn parts(self) -> usize {
        DType::U32.bytes() / self.part_dtypes()[0].bytes()
    }

    /// The dtype of the sum.
    pub fn sum_dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::F32,
            Self::U8I8Halves => DType::U32,
            _ => DType::I32,
        }
    }

    /// The definition: `sum` with the products of the two words added. An integer result is not wrapped yet.
    pub fn apply(self, left: u32, right: u32, sum: Scalar) -> Scalar {
        let [left_dtype, right_dtype] = self.part_dtypes();
        let product =
            |part: usize| part_of(left, left_dtype, part).to_i64() * part_of(right, right_dtype, part).to_i64();
        match self {
            Self::Bf16 => Scalar::Float(add_bf16_products(left, right, sum.to_f64() as f32).into()),
            Self::U8I8Halves => {
                let half = |number: usize| {
                    let pair = (product(2 * number) + product(2 * number + 1)).clamp(i16::MIN.into(), i16::MAX.into());
                    ((sum.to_i64() >> (16 * number)) + pair) & 0xffff
                };
                Scalar::Int(half(0) | half(1) << 16)
            }
            _ => Scalar::Int(sum.to_i64() + (0..self.parts()).map(product).sum::<i64>()),
        }
    }
}

fn part_of(word: u32, dtype: DType, number: usize) -> Scalar {
    Scalar::Int((word >> (8 * dtype.bytes() * number)).into()).cast(dtype)
}

/// `vdpbf16ps` takes the second parts first, and rounds after each product is added.
fn add_bf16_products(left: u32, right: u32, mut sum: f32) -> f32 {
    let flushed = |value: f32| if value.is_subnormal() { 0.0_f32.copysign(value) } else { value };
    for shift in [16, 0] {
        let part = |word: u32| flushed(bf16::from_bits((word >> shift) as u16).to_f32());
        sum = flushed(part(left).mul_add(part(right), flushed(sum)));
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_read_with_their_own_signs() {
        let sum_of = |dot: Dot| dot.apply(0x0102_80ff, 0x8003_ff02, Scalar::Int(10)).to_i64();
        assert_eq!(sum_of(Dot::U8I8), 10 + 255 * 2 - 128 + 2 * 3 - 128);
        assert_eq!(sum_of(Dot::I8U8), 10 - 2 - 128 * 255 + 2 * 3 + 128);
        assert_eq!(sum_of(Dot::I8I8), 10 - 2 + 128 + 2 * 3 - 128);
        assert_eq!(sum_of(Dot::I16), 10 + 32513 * 254 - 258 * 32765);
        assert_eq!(Dot::U8I8Halves.apply(0x0101_ffff, 0xffff_7f7f, Scalar::Int(0x0005_0000)).to_i64(), 0x0003_7fff);
    }

    #[test]
    fn a_subnormal_bf16_counts_as_zero() {
        let (subnormal, two, huge) = (0x0001, 0x4000, 0x7f00);
        assert_eq!(Dot::Bf16.apply(two << 16 | subnormal, two << 16 | huge, Scalar::Float(1.0)).to_f64(), 5.0);
    }

    #[test]
    fn each_target_has_its_own_instructions() {
        let names = |target: &str| -> Vec<&str> {
            target.parse::<Target>().unwrap().dot_instructions().map(|instruction| instruction.name).collect()
        };
        assert_eq!(names("cpu:avx2"), ["vpmaddwd", "vpmaddubsw"]);
        assert_eq!(names("cpu:neon-dot"), ["sdot"]);
        assert_eq!(names("cpu:amx-plain"), names("cpu:amx"));
        assert!(names("cpu:portable").is_empty() && names("cuda").is_empty());
    }
}
