//! Makes a stage that is like another, but for its code and what it reads.

use super::{Body, Form, Piece, Read, Stage};
use crate::Tensor;

impl Stage {
    /// A new stage that computes the same from other tensors. `new_tensor` maps each input.
    pub(crate) fn with_inputs_mapped(&self, new_tensor: impl Fn(&Tensor) -> Tensor) -> Stage {
        let new_read = |read: &Read| Read { tensor: new_tensor(&read.tensor), ..read.clone() };
        self.remade(|body| body.map_reads(&mut |read| new_read(read)), &new_tensor)
    }
    /// A new stage with this stage's name, shape, form and checks.
    ///
    /// `new_body` maps each body. `new_tensor` maps the inputs that no body has to read: an update's base, a collective's
    /// sources, and the assertion. What only gradients need is not carried over.
    pub(crate) fn remade(&self, new_body: impl Fn(&Body) -> Body, new_tensor: impl Fn(&Tensor) -> Tensor) -> Stage {
        let form = match &self.form {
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
                let sources = sources.iter().map(&new_tensor).collect();
                Form::Exchange { collective: *collective, party: party.clone(), sources }
            }
        };
        let control = self.control.as_ref().map(&new_body);
        let assertion = self.assertion().map(&new_tensor);
        let mut stage =
            Stage::with_control(&self.name, &self.shape, self.dtypes.clone(), form, control, assertion.as_ref());
        stage.failure = self.failure.clone();
        stage.axis_names = self.axis_names.clone();
        stage.requirements = self.requirements.clone();
        stage
    }
}
