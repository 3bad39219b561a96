//! Keys: signed integers that compare as the elements should sort, whatever the elements' dtype.

use tenweft_abi::{DType, Result};
use tenweft_te::{Expr, Tensor, compute};

/// The key of each element of the matrix `rows`. A key is as wide as its element.
pub(super) fn of(rows: &Tensor, descending: bool) -> Result<Tensor> {
    compute("keys", rows.shape(), |[row, i]| {
        let key = rising_key(&rows.at((row, i)));
        // Unlike negation, inverting the bits reverses the order of all integers.
        if descending { !key } else { key }
    })
}

/// A key that no other key exceeds.
pub(super) fn greatest(dtype: DType) -> Expr {
    let bits = 8 * dtype.bytes() as u32;
    Expr::from(i64::MAX >> (i64::BITS - bits)).cast(dtype)
}

fn rising_key(element: &Expr) -> Expr {
    let dtype = element.dtype();
    let signed = dtype.signed();
    if dtype == signed {
        return element.clone();
    }
    if !dtype.is_float() {
        let sign_bit = !greatest(signed);
        return element.cast(signed) ^ sign_bit;
    }
    // A float is a sign and a magnitude, and its magnitudes are ordered as integers are. Both zeros get the key 0.
    let bits = element.bitcast(signed);
    let magnitude = &bits & greatest(signed);
    let key = (-&magnitude).when(bits.less(0), magnitude);
    key.when(element.equal(element), greatest(signed))
}
