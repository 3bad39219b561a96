//! Counts a root's arithmetic, for profiles. A function such as `exp` is one operation, and recomputation is not counted.

use tenweft_te::ir::{Code, Form, Index, Kind, Op};

use crate::Schedule;
use crate::schedule::StageId;

/// The operations of all stages in the kernel of `root`.
pub(super) fn of_root(schedule: &Schedule, root: StageId) -> Index {
    let mut total = Index::default();
    for id in schedule.nested_in(root) {
        let stage = schedule[id].stage();
        let mut per_point = schedule.resolved(id).first().map_or(0, of_code);
        if let Form::Reduce { combiner, .. } = &stage.form {
            per_point += of_code(&combiner.code);
        }
        total = total + stage.extents().iter().fold(Index::from(per_point), |product, extent| product * extent);
    }
    total
}

fn of_code<R>(code: &Code<R>) -> usize {
    let weight = |kind: &Kind<R>| match kind {
        Kind::Apply(Op::Fma, _) => 2,
        Kind::Apply(Op::Cast | Op::Select, _) => 0,
        Kind::Apply(..) => 1,
        _ => 0,
    };
    code.nodes.iter().map(|node| weight(&node.kind)).sum()
}
