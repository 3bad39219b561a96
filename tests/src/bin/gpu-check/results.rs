//! Compares a GPU's results with a peer's or with the CPU's.

use tenweft::prelude::*;

pub fn element_count(array: &NdArray) -> usize {
    array.shape().iter().product()
}

/// `‖got - want‖ / ‖want‖`.
fn relative_error(got: &NdArray, want: &NdArray) -> Result<f64> {
    let got_values = got.host()?;
    let want_values = want.host()?;
    let mut squared_error = 0.0;
    let mut squared_norm = 0.0;
    for position in 0..element_count(want) {
        let wanted = want_values.get(position).to_f64();
        squared_error += (got_values.get(position).to_f64() - wanted).powi(2);
        squared_norm += wanted * wanted;
    }
    Ok(if squared_error == 0.0 { 0.0 } else { (squared_error / squared_norm).sqrt() })
}

/// An error unless each result is right to `tolerance` of its norm.
pub fn check(got: &[NdArray], want: &[NdArray], tolerance: f64) -> Result<()> {
    for (got, want) in got.iter().zip(want) {
        if got.shape() != want.shape() {
            return Err(Error::invalid(format!("a result is {got:?}, and not {want:?}")));
        }
        let error = relative_error(got, want)?;
        if error.is_nan() || error > tolerance {
            return Err(Error::invalid(format!("a result is wrong by {error:.1e} of its norm")));
        }
    }
    Ok(())
}
