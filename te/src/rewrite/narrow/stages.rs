//! Makes the stages of these passes, each only once.

use rustc_hash::FxHashMap;

use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Combiner, Form, Stage};
use crate::{Size, Tensor};

/// The stages that a pass has made. Equal definitions give one stage, so products that share an operand share its words.
#[derive(Default)]
pub(super) struct Stages {
    made: FxHashMap<Definition, Tensor>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Definition {
    shape: Vec<Index>,
    body: Body,
    reduction: Option<(Vec<Index>, Combiner)>,
    is_layout: bool,
    assertion: Option<Tensor>,
}

impl Stages {
    /// An element-wise stage.
    pub fn map(&mut self, name: &str, shape: Vec<Index>, body: Body) -> Tensor {
        self.define(name, Definition { shape, body, reduction: None, is_layout: false, assertion: None })
    }

    /// An element-wise stage that [is always stored](Stage::is_layout).
    pub fn layout(&mut self, name: &str, shape: Vec<Index>, body: Body) -> Tensor {
        self.checked_layout(name, shape, body, None)
    }

    /// A [layout](Self::layout) that no call reads without checking the `assertion`.
    pub fn checked_layout(&mut self, name: &str, shape: Vec<Index>, body: Body, assertion: Option<&Tensor>) -> Tensor {
        self.define(name, Definition { shape, body, reduction: None, is_layout: true, assertion: assertion.cloned() })
    }

    /// A stage that combines `body` over further axes by `op`, for which 0 changes nothing.
    pub fn reduction(&mut self, name: &str, shape: Vec<Index>, reduced: Vec<Index>, op: Op, body: Body) -> Tensor {
        let reduction = Some((reduced, Combiner::of(op, body.dtype())));
        self.define(name, Definition { shape, body, reduction, is_layout: false, assertion: None })
    }

    fn define(&mut self, name: &str, definition: Definition) -> Tensor {
        let make = |Definition { shape, body, reduction, is_layout, assertion }: Definition| {
            let dtypes = vec![body.dtype()];
            let form = match reduction {
                Some((extents, combiner)) => Form::Reduce { extents, body, combiner },
                None => Form::Map(body),
            };
            let shape: Vec<Size> = shape.iter().map(Size::from).collect();
            let mut stage = Stage::with_control(name, &shape, dtypes, form, None, assertion.as_ref());
            stage.is_layout = is_layout;
            Tensor::from(stage)
        };
        self.made.entry(definition).or_insert_with_key(|definition| make(definition.clone())).clone()
    }
}
