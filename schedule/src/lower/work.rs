//! The arithmetic and the memory traffic of a launch, as a profile counts them.

use tenweft_te::ir::{Code, Form, Index, Kind, Op};

use crate::Schedule;
use crate::schedule::StageId;

/// The arithmetic of the stages in the kernel of `root`, each counted once. A function is one operation.
pub(super) fn operations(schedule: &Schedule, root: StageId) -> Index {
    let of_stage = |id: StageId| {
        let stage = schedule[id].stage();
        let combining = if let Form::Reduce { combiner, .. } = &stage.form { count(&combiner.code) } else { 0 };
        let each = schedule.resolved(id).first().map_or(0, count) + combining;
        stage.extents().iter().fold(Index::from(each), |total, extent| total * extent)
    };
    schedule.nested_in(root).into_iter().map(of_stage).fold(Index::default(), |total, own| total + own)
}

fn count<R>(code: &Code<R>) -> usize {
    let weight = |kind: &Kind<R>| match kind {
        Kind::Apply(Op::Fma, _) => 2,
        Kind::Apply(Op::Cast | Op::Select, _) => 0,
        other => usize::from(matches!(other, Kind::Apply(..))),
    };
    code.nodes.iter().map(|node| weight(&node.kind)).sum()
}
