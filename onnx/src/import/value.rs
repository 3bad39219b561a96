//! What a name in a graph stands for.

use tenweft_abi::{DType, Result, bail};
use tenweft_te::{Expr, Tensor, compute_dyn, constant};
use tenweft_topi::operators as topi;

use crate::file::{ElementType, StoredArray};

#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Tensor),
    /// Integers of four bits, each widened to a byte. Only operators that widen their input anyway take these.
    Nibbles(Tensor),
    /// A list whose length is known when the model is imported.
    Sequence(Vec<Tensor>),
    /// An input that is left out, or an optional without an element.
    Absent,
}

impl Value {
    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Nibbles(_) => bail!("the types int4 and uint4 are supported only in `DequantizeLinear` and `Cast`"),
            Self::Sequence(_) => bail!("it is a sequence, and must be a tensor"),
            Self::Absent => bail!("it is missing"),
        }
    }

    /// The value of an `array` whose data is in the tensor `stored`.
    pub(super) fn of_stored(array: &StoredArray, stored: Tensor) -> Result<Self> {
        if !array.element_type.is_nibble() {
            return Ok(Self::Tensor(stored));
        }
        let nibbles = compute_dyn(stored.name(), &array.shape, |index| {
            let position = index.iter().zip(&array.shape).fold(Expr::from(0), |outer, (&i, &size)| outer * size + i);
            let nibble = stored.at(&position / 2) >> (position % 2 * 4).cast(DType::U8) & 15;
            if array.element_type == ElementType::INT4 { (nibble ^ 8).cast(DType::I8) - 8 } else { nibble }
        })?;
        Ok(Self::Nibbles(nibbles))
    }

    /// The same value, with a constant of one element written into the code that reads it.
    pub fn inlined(self) -> Result<Self> {
        if let Self::Tensor(tensor) = &self
            && let Some(values) = tensor.stage().values()
            && values.shape().iter().all(|&size| size == 1)
        {
            return Ok(Self::Tensor(topi::full(tensor.shape(), Expr::literal(values.get(0)), tensor.dtype())?));
        }
        Ok(self)
    }
}

/// The value of an array that is part of the graph, and no param.
pub(crate) fn constant_of(name: &str, array: &StoredArray) -> Result<Value> {
    Value::of_stored(array, constant(array.data()?.read()?)?.named(name))
}
