//! The dtypes in which a product multiplies, sums and gives its result, where the user chooses the last.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{Expr, Tensor};

/// The dtypes of a product. Without an `out_dtype`, its operands promote as usual, and nothing is cast.
#[derive(Clone, Copy)]
pub(crate) struct ProductDtype {
    of_sum: Option<DType>,
    of_result: Option<DType>,
}

impl ProductDtype {
    /// `operands` includes any bias.
    pub fn new(operator: &str, operands: &[&Tensor], out_dtype: Option<DType>) -> Result<Self> {
        let Some(out_dtype) = out_dtype else { return Ok(Self { of_sum: None, of_result: None }) };
        ensure!(out_dtype != DType::Bool, "{operator}: out_dtype cannot be bool");
        let mut of_sum = out_dtype;
        // Integers wrap, so a sum in the result's own dtype is as right as any wider sum.
        for operand in operands.iter().filter(|operand| operand.dtype().is_float()) {
            ensure!(out_dtype.is_float(), "{operator}: {operand} holds floats, so out_dtype cannot be {out_dtype}");
            of_sum = of_sum.promote(operand.dtype());
        }
        Ok(Self { of_sum: Some(of_sum.arithmetic()), of_result: Some(out_dtype) })
    }

    /// An element of an operand, in the dtype of the sum.
    pub fn widen(self, element: Expr) -> Expr {
        cast_if_any(element, self.of_sum)
    }

    /// A finished sum, in the dtype of the result.
    pub fn finish(self, sum: Expr) -> Expr {
        cast_if_any(sum, self.of_result)
    }
}

fn cast_if_any(value: Expr, dtype: Option<DType>) -> Expr {
    match dtype {
        Some(dtype) => value.cast(dtype),
        None => value,
    }
}
