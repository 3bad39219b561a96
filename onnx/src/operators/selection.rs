//! Operators whose results have as many elements as the data selects.

use super::prelude::*;
use super::scattering::scatter;

pub(super) const TABLE: &[Operator] = &[
    one("NonZero", "", |node| coordinates_of_true(node, &node.input(0)?)),
    one("Compress", "axis", |node| {
        let kept = positions_of_true(node, &node.input(1)?)?;
        topi::take(node.input(0)?, kept, node.optional_attribute::<isize>("axis")?)
    }),
    many("Unique", "axis sorted", unique),
    one("NonMaxSuppression", "center_point_box", non_max_suppression),
];

/// The row-major position of each element that is not 0, in order.
fn positions_of_true(node: &Node<'_>, x: &Tensor) -> Result<Tensor> {
    let is_true = flattened(&x.cast(DType::Bool)?)?;
    let count = node.shapes().changing_size_from(topi::sum(&is_true, 0, false)?.at(()), node.name)?;
    let ranks = topi::cumsum(&is_true, 0)?;
    // One more place takes all elements that are 0.
    let places = topi::full(&count + 1, 0, DType::I64)?;
    let target = |index: &[IndexVar]| vec![(ranks.at(index) - 1).when(is_true.at(index), &count)];
    part(&scatter(&places, &topi::arange(0, &is_true.shape()[0], 1)?, &target, None)?, 0, 0, &count)
}

/// A row for each axis, and a column for each element that is not 0.
fn coordinates_of_true(node: &Node<'_>, x: &Tensor) -> Result<Tensor> {
    let positions = positions_of_true(node, x)?;
    compute("coordinates", (x.rank(), &positions.shape()[0]), |[axis, n]| {
        let mut coordinate = zero(DType::I64);
        let mut rest = positions.at(n);
        for (own_axis, size) in x.shape().iter().enumerate().rev() {
            coordinate = (&rest % size).when(axis.equal(own_axis), coordinate);
            rest = rest.floor_div(size);
        }
        coordinate
    })
}

fn unique(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let (x, axis, keys) = match node.optional_attribute::<isize>("axis")? {
        None => (flattened(&node.input(0)?)?, 0, flattened(&node.input(0)?)?),
        Some(axis) => {
            let x = node.input(0)?;
            let axis = position("unique", &x, axis)?;
            let ranks = ranks_of_rows(&topi::flatten(move_axis(&x, axis, 0)?)?)?;
            (x, axis, ranks)
        }
    };
    let length = &keys.shape()[0];
    let (sorted, order) = topi::sort(&keys, 0, false)?;
    let starts_run = compute("starts_run", length, |[i]| {
        let both_are_nan = sorted.at(i - 1).not_equal(sorted.at(i - 1));
        (sorted.at(i).not_equal(sorted.at(i - 1)) & !both_are_nan).when(i.greater(0), true)
    })?;
    let starts = positions_of_true(node, &starts_run)?;
    let runs = &starts.shape()[0];
    let mut counts =
        compute("counts", runs, |[run]| starts.at(run + 1).when(run.less(runs - 1), length) - starts.at(run))?;
    let mut firsts = topi::take(&order, &starts, 0)?;
    let run_of_sorted = topi::subtract(topi::cumsum(&starts_run, 0)?, 1)?;
    let mut inverse = scatter(&order, &run_of_sorted, &|index| vec![order.at(index)], None)?;
    if !node.attribute_or("sorted", true)? {
        let (in_order_of_use, permutation) = topi::sort(&firsts, 0, false)?;
        firsts = in_order_of_use;
        counts = topi::take(counts, &permutation, 0)?;
        inverse = topi::take(topi::argsort(permutation, 0, false)?, inverse, 0)?;
    }
    Ok(vec![topi::take(x, &firsts, axis)?, firsts, inverse, counts])
}

/// For each row, the number of rows that come before it in a dictionary's order. It compares all pairs of rows.
fn ranks_of_rows(rows: &Tensor) -> Result<Tensor> {
    let [count, width] = rows.dims()?;
    compute("ranks", &count, |[i]| {
        te::sum(&count, |[j]| {
            let first_column = |a: IndexVar, b: IndexVar| {
                te::min(&width, |[k]| k.cast(DType::I64).when(rows.at((a, k)).less(rows.at((b, k))), i64::MAX))
            };
            first_column(j, i).less(first_column(i, j)).cast(DType::I64)
        })
    })
}

/// Each step picks the best box that is left of each image and class, and drops the boxes that overlap it.
fn non_max_suppression(node: &Node<'_>) -> Result<Tensor> {
    let scores = node.input(1)?;
    let [images, classes, count] = scores.dims()?;
    // A step that finds no box picks the one past the end.
    let boxes = topi::pad(corners(node)?, [0, 0, 0], [0, 1, 0], 0)?;
    let most_picks = node.optional_scalar(2)?.unwrap_or_else(|| zero(DType::I64));
    let most_overlap = node.optional_scalar(3)?.unwrap_or_else(|| 0.0.into());
    let least_score = node.optional_scalar(4)?;
    let candidates = map(&scores, |score| least_score.map_or(true.into(), |least| score.greater(least)))?;

    let options = te::LoopOptions::new().length(&count);
    let first_step = topi::full((), 0, DType::I64)?;
    let picking = te::recur_with("picking", [candidates, first_step], [] as [Tensor; 0], options, |states, _| {
        let (is_left, step) = (&states[0], states[1].at(()));
        let pick = compute("pick", (&images, &classes), |[n, c]| {
            let best = te::max(&count, |[i]| scores.at((n, c, i)).when(is_left.at((n, c, i)), f64::NEG_INFINITY));
            let is_best = |i: IndexVar| is_left.at((n, c, i)) & scores.at((n, c, i)).equal(&best);
            te::min(&count, |[i]| i.cast(DType::I64).when(is_best(i), i64::MAX)).min(&count)
        })?;
        let is_picked = map(&pick, |pick| pick.less(&count) & step.less(&most_picks))?;
        let still_left = compute("is_left", is_left.shape(), |[n, c, i]| {
            let picked = pick.at((n, c));
            let overlap = overlap(&|side| boxes.at((n, i, side)), &|side| boxes.at_clamped((n, &picked, side)));
            is_left.at((n, c, i)) & picked.not_equal(i) & !overlap.greater(&most_overlap)
        })?;
        let is_done = topi::logical_not(topi::any(&is_picked, .., false)?)?;
        Ok(te::Step::new([still_left, topi::add(&states[1], 1)?], [pick, is_picked]).stop_if(is_done))
    })?;

    let chosen = coordinates_of_true(node, &topi::transpose(&picking.outputs[1], [1, 2, 0])?)?;
    compute("selected", (&chosen.shape()[1], 3), |[n, column]| {
        let pick = picking.outputs[0].at((chosen.at((2, n)), chosen.at((0, n)), chosen.at((1, n))));
        pick.when(column.equal(2), chosen.at((column, n)))
    })
}

/// The boxes as their two least coordinates, and then their two greatest.
fn corners(node: &Node<'_>) -> Result<Tensor> {
    let boxes = node.input(0)?;
    let first = part(&boxes, 2, 0, 2)?;
    let second = part(&boxes, 2, 2, 2)?;
    if node.flag("center_point_box")? {
        let half = topi::multiply(second, 0.5)?;
        topi::concatenate([topi::subtract(&first, &half)?, topi::add(&first, &half)?], 2)
    } else {
        topi::concatenate([topi::minimum(&first, &second)?, topi::maximum(&first, &second)?], 2)
    }
}

/// The intersection of two boxes over their union. It is NaN if both are empty.
fn overlap(a: &dyn Fn(usize) -> Expr, b: &dyn Fn(usize) -> Expr) -> Expr {
    let area = |corner: &dyn Fn(usize) -> Expr| (corner(2) - corner(0)) * (corner(3) - corner(1));
    let shared_length = |axis: usize| (a(axis + 2).min(b(axis + 2)) - a(axis).max(b(axis))).max(0);
    let shared = shared_length(0) * shared_length(1);
    &shared / (area(a) + area(b) - &shared)
}
