//! The factors of a multiplication, each as what is stored and how that is decoded.

use tenweft_abi::DType;

use crate::code::{Code, Kind, Value};
use crate::op::Op;

/// One factor of a multiplication. `R` describes a read, as in [`Code`], so this serves stages and loop nests alike.
#[derive(Debug, PartialEq, Eq)]
pub enum Factor<'a, R> {
    /// An element, as it is stored.
    Stored(&'a R),
    /// An element that is cast once, as an `f16` is before it is multiplied in `f32`. An `f32` that is rounded to TF32 counts too.
    Cast {
        /// The stored element.
        read: &'a R,
        /// The dtype in which the element is stored.
        from: DType,
    },
    /// Any other formula of stored elements, such as a quantized weight times its block's scale.
    Formula {
        /// The stored elements, in the order of the code.
        reads: Vec<&'a R>,
        /// The node that gives the decoded factor.
        value: Value,
    },
}

impl<'a, R> Factor<'a, R> {
    /// The two factors, if `product` is a multiplication or a multiply-add in `code`.
    pub fn pair(code: &'a Code<R>, product: Value) -> Option<[Self; 2]> {
        let Kind::Apply(Op::Mul | Op::Fma, operands) = &code.nodes[product.0].kind else { return None };
        Some([Self::of(code, operands[0]), Self::of(code, operands[1])])
    }

    /// The two stored elements and their dtypes, if `product` multiplies two elements that one cast each decodes.
    pub fn cast_pair(code: &'a Code<R>, product: Value) -> Option<[(&'a R, DType); 2]> {
        let [first, second] = Self::pair(code, product)?;
        Some([first.as_cast()?, second.as_cast()?])
    }

    fn of(code: &'a Code<R>, value: Value) -> Self {
        let kind = &code.nodes[value.0].kind;
        if let Kind::Read(read) = kind {
            return Self::Stored(read);
        }
        if let Kind::Apply(Op::Cast | Op::Tf32, operands) = kind {
            let source = &code.nodes[operands[0].0];
            if let Kind::Read(read) = &source.kind {
                return Self::Cast { read, from: source.dtype };
            }
        }
        Self::Formula { reads: reads_behind(code, value), value }
    }

    /// The stored element and its dtype, if one cast decodes it. That is the only decoding that matrix instructions do themselves.
    pub fn as_cast(&self) -> Option<(&'a R, DType)> {
        match *self {
            Self::Cast { read, from } => Some((read, from)),
            _ => None,
        }
    }
}

impl<R> Code<R> {
    /// Whether the code multiplies two elements, perhaps after casting them, and does nothing else.
    ///
    /// Casts keep a 0, so such a product has a factor of 0 wherever one of the elements is 0.
    pub fn multiplies_two_elements(&self) -> bool {
        let Some((last, factors)) = self.nodes.split_last() else { return false };
        matches!(last.kind, Kind::Apply(Op::Mul, _))
            && factors.iter().all(|node| matches!(node.kind, Kind::Read(_) | Kind::Apply(Op::Cast | Op::Tf32, _)))
    }
}

/// The reads that `value` is computed from.
fn reads_behind<R>(code: &Code<R>, value: Value) -> Vec<&R> {
    let mut is_needed = vec![false; value.0 + 1];
    is_needed[value.0] = true;
    let mut reads = Vec::new();
    for position in (0..=value.0).rev() {
        if !is_needed[position] {
            continue;
        }
        let node = &code.nodes[position];
        for operand in node.operands() {
            is_needed[operand.0] = true;
        }
        if let Kind::Read(read) | Kind::Lookup(read, _) = &node.kind {
            reads.push(read);
        }
    }
    reads.reverse();
    reads
}
