//! Sizes that come from data, such as the number of elements that are not 0.
//!
//! A *measurement* is a stage of rank 0 whose value the host reads in the middle of a call. From there on, that value is a
//! run-time size like any other, of which proofs know only that it is not negative.
//!
//! A stage that mentions the size need not read the measurement. So it lists the measurement apart from its inputs, in
//! [`Stage::measurements`], which makes the measurement a part of the graph and puts it earlier in the graph's order.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Result, ensure};

use crate::index::Index;
use crate::stage::Stage;
use crate::{Size, Tensor, compute};

/// The size that a measurement gives. The copies of a measurement that rewrites make give the same size.
#[derive(Clone)]
pub struct MeasuredSize {
    /// The size's name.
    pub name: Arc<str>,
    /// The id of the measurement that [`measure`] made.
    pub(crate) id: u64,
}

/// The value of an integer of rank 0, as a size. A call fails if the value is negative.
///
/// No other size of a graph may have the same `name`.
pub fn measure(name: &str, value: &Tensor) -> Result<Size> {
    ensure!(value.rank() == 0 && !value.dtype().is_float(), "the size {value} must be an integer of rank 0");
    ensure!(value.stage().within.is_none(), "{value} decides a shape, and shapes cannot change between a loop's steps");
    let mut measurement = compute(name, (), |[]| value.at(()).saturated_to_i64())?;
    let stage = Arc::get_mut(&mut measurement.stage).expect("the stage is new");
    debug_assert_eq!(stage.dtypes, [DType::I64]);
    stage.measures = Some(MeasuredSize { name: name.into(), id: stage.id });
    Ok(Index::measured(name, measurement).into())
}

impl Stage {
    /// Lists the measurement of each size that the stage mentions. Where an input has a copy of one, that copy is taken.
    pub(crate) fn find_measurements(&mut self, mentioned: &[Tensor]) {
        for original in mentioned {
            let is_copy = |measurement: &&Tensor| measured_id(measurement) == measured_id(original);
            if !self.measurements.iter().any(|listed| is_copy(&listed)) {
                let of_input = self.inputs.iter().flat_map(|input| &input.stage().measurements).find(is_copy);
                self.measurements.push(of_input.unwrap_or(original).clone());
            }
        }
    }
}

fn measured_id(measurement: &Tensor) -> Option<u64> {
    measurement.stage().measures.as_ref().map(|size| size.id)
}

/// The measurements of a graph that is being made again, stage by stage.
#[derive(Default)]
pub(crate) struct RemadeMeasurements(FxHashMap<u64, Tensor>);

impl RemadeMeasurements {
    /// Makes a tensor of `copy`, which stands for `old` and has the measurements of the new graph.
    pub fn adopt(&mut self, old: &Stage, mut copy: Stage) -> Tensor {
        let successor = |old: &Tensor| measured_id(old).and_then(|id| self.0.get(&id)).unwrap_or(old).clone();
        copy.measurements = old.measurements.iter().map(successor).collect();
        let copy = Tensor::from(copy);
        if let Some(id) = measured_id(&copy) {
            self.0.insert(id, copy.clone());
        }
        copy
    }
}
