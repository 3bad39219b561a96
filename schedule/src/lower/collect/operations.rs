//! Counts a stage's arithmetic, for profiles. A function such as `exp` is one operation, and recomputation is not counted.

use tenweft_te::ir::{Body, Code, Form, Index, Kind, Op, Stage};

/// `bodies` is the stage's code, with the stages that it inlines.
pub(super) fn of_stage(stage: &Stage, bodies: &[Body]) -> Index {
    let mut per_point = bodies.first().map_or(0, of_code);
    if let Form::Reduce { combiner, .. } = &stage.form {
        per_point += of_code(&combiner.code);
    }
    stage.extents().iter().fold(Index::from(per_point), |product, extent| product * extent)
}

fn of_code<R>(code: &Code<R>) -> usize {
    let weight = |kind: &Kind<R>| match kind {
        Kind::Apply(Op::Fma, _) => 2,
        Kind::Apply(Op::Cast | Op::Bitcast | Op::Select, _) => 0,
        Kind::Apply(..) => 1,
        _ => 0,
    };
    code.nodes.iter().map(|node| weight(&node.kind)).sum()
}
