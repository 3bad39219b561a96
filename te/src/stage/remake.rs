//! Makes a stage that is like another, but for its code and what it reads.

use super::{Body, Form, Piece, Read, Stage};
use crate::Tensor;
use crate::recurrence::Stack;

impl Stage {
    /// A new stage that computes the same from other tensors. `new_tensor` maps each input.
    pub(crate) fn with_inputs_mapped(&self, new_tensor: impl Fn(&Tensor) -> Tensor) -> Stage {
        self.remade(|body| with_reads_mapped(body, &new_tensor), &new_tensor)
    }

    /// A new stage with this stage's name, shape, form and checks.
    ///
    /// `new_body` maps each body. `new_tensor` maps the inputs that no body has to read: an update's base, a collective's
    /// sources, a recurrence's tensors, and the assertion. What only gradients need is not carried over.
    pub(crate) fn remade(&self, new_body: impl Fn(&Body) -> Body, new_tensor: impl Fn(&Tensor) -> Tensor) -> Stage {
        let form = self.form.mapped(&new_body, &new_tensor);
        let control = self.control.as_ref().map(&new_body);
        let mut stage = self.with_definition(form, control, self.assertion().map(&new_tensor).as_ref());
        stage.failure = self.failure.clone();
        match &self.assigns {
            Some(state) => stage.assigning(new_tensor(state)),
            None => stage,
        }
    }

    /// Like [`Self::with_inputs_mapped`], but what gradients need is kept. The new stage fails no call by itself, and has
    /// the given `assertion`.
    pub(crate) fn as_written_with(&self, new_tensor: &dyn Fn(&Tensor) -> Tensor, assertion: Option<&Tensor>) -> Stage {
        let new_body = |plain: &Body| with_reads_mapped(self.written.as_ref().unwrap_or(plain), new_tensor);
        let form = self.form.mapped(&new_body, new_tensor);
        let control = self.control.as_ref().map(|control| with_reads_mapped(control, new_tensor));

        let mut stage = self.with_definition(form, control, assertion);
        stage.surrogate = self.surrogate.as_ref().map(new_tensor);
        stage.origin = self.origin;
        stage.is_partial_product = self.is_partial_product;
        stage
    }

    fn with_definition(&self, form: Form, control: Option<Body>, assertion: Option<&Tensor>) -> Stage {
        let mut stage = Stage::with_control(&self.name, &self.shape, self.dtypes.clone(), form, control, assertion);
        stage.within = stage.within.max(self.within);
        stage.is_private = self.is_private;
        stage.is_layout = self.is_layout;
        stage.is_transient = self.is_transient;
        stage.relevant.clone_from(&self.relevant);
        stage.measures.clone_from(&self.measures);
        stage.axis_names = self.axis_names.clone();
        stage.requirements = self.requirements.clone();
        stage
    }
}

fn with_reads_mapped(body: &Body, new_tensor: &dyn Fn(&Tensor) -> Tensor) -> Body {
    body.map_reads(&mut |read| Read { tensor: new_tensor(&read.tensor), ..read.clone() })
}

impl Form {
    /// The same form with other bodies, and other tensors wherever it names a tensor outside a body.
    pub(crate) fn mapped(&self, new_body: &dyn Fn(&Body) -> Body, new_tensor: &dyn Fn(&Tensor) -> Tensor) -> Form {
        match self {
            Form::Input => Form::Input,
            Form::Param(values) => Form::Param(values.clone()),
            Form::Map(body) => Form::Map(new_body(body)),
            Form::Reduce { extents, body, combiner } => {
                Form::Reduce { extents: extents.clone(), body: new_body(body), combiner: combiner.clone() }
            }
            Form::Pieces { axis, pieces } => {
                let new_piece = |piece: &Piece| Piece {
                    start: piece.start.clone(),
                    end: piece.end.clone(),
                    body: new_body(&piece.body),
                };
                Form::Pieces { axis: *axis, pieces: pieces.iter().map(new_piece).collect() }
            }
            Form::Update { base, extents, dependences, target, body } => Form::Update {
                base: new_tensor(base),
                extents: extents.clone(),
                dependences: dependences.clone(),
                target: target.clone(),
                body: new_body(body),
            },
            Form::Exchange { collective, party, sources } => {
                let sources = sources.iter().map(new_tensor).collect();
                Form::Exchange { collective: *collective, party: party.clone(), sources }
            }
            Form::StepInput => Form::StepInput,
            Form::Recurrence(recurrence) => recurrence.mapped(new_tensor).into_form(),
            Form::Last { owner, state } => Form::Last { owner: new_tensor(owner), state: *state },
            Form::Stack(stack) => {
                Stack { owner: new_tensor(&stack.owner), value: new_tensor(&stack.value), ..*stack }.into_form()
            }
        }
    }
}
