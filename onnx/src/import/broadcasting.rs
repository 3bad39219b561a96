//! Broadcasting with run-time sizes.
//!
//! In ONNX, two sizes broadcast if they are equal or if one is 1, while a kernel must know which it is. Two different
//! expressions are taken to be equal, unless the examples show that one of them is 1. Each call checks the choice.

use tenweft_abi::{Result, list};
use tenweft_te::{Size, Tensor, compute_dyn, same_size};

use super::Node;

impl Node<'_> {
    /// The `tensors`, with sizes that are written either as 1 or alike, along each axis but their last `kept` axes.
    pub fn aligned_before(&self, tensors: &[Tensor], kept: usize) -> Result<Vec<Tensor>> {
        let mut shapes: Vec<Vec<Size>> = tensors.iter().map(|tensor| tensor.shape().to_vec()).collect();
        let mismatch = || format!("`{}`: {} do not broadcast", self.name, list(tensors));
        for from_end in kept..tensors.iter().map(Tensor::rank).max().unwrap_or(0) {
            let sizes = shapes.iter_mut().filter_map(|shape| shape.iter_mut().rev().nth(from_end));
            self.align(sizes.filter(|size| !size.index().is(1)).collect(), &mismatch)?;
        }
        let with_shape = |(tensor, shape): (&Tensor, Vec<Size>)| {
            if tensor.shape() == shape {
                Ok(tensor.clone())
            } else {
                compute_dyn("aligned", shape, |index| tensor.at(index))
            }
        };
        tensors.iter().zip(shapes).map(with_shape).collect()
    }

    pub fn aligned(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        self.aligned_before(tensors, 0)
    }

    /// Writes the `sizes` along one axis as 1 or alike.
    fn align(&self, mut sizes: Vec<&mut Size>, mismatch: &dyn Fn() -> String) -> Result<()> {
        let example = |size: &Size| self.shapes().in_examples(size.index());
        if sizes.iter().any(|size| example(size).is_some_and(|value| value != 1)) {
            for size in sizes.iter_mut().filter(|size| example(size) == Some(1)) {
                let message = || {
                    format!("`{}` repeats an axis of size {size}, so the model was built for that being 1", self.name)
                };
                **size = same_size(size, &1.into(), message)?;
            }
            sizes.retain(|size| !size.index().is(1));
        }
        let Some(shortest) = sizes.iter().map(|size| Size::clone(size)).min_by_key(|size| size.index().weight()) else {
            return Ok(());
        };
        for size in sizes.into_iter().filter(|size| **size != shortest) {
            *size = same_size(&shortest, size, mismatch)?;
        }
        Ok(())
    }
}
