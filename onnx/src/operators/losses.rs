//! The losses of class numbers.

use super::normalization::log_softmax;
use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", "ignore_index reduction", |node| negative_log_likelihood(node, &node.input(0)?)),
    many("SoftmaxCrossEntropyLoss", "ignore_index reduction", |node| {
        let x = node.input(0)?;
        let log_probabilities = log_softmax(x.clone(), position("loss", &x, 1)?)?;
        Ok(vec![negative_log_likelihood(node, &log_probabilities)?, log_probabilities])
    }),
];

fn negative_log_likelihood(node: &Node<'_>, log_probabilities: &Tensor) -> Result<Tensor> {
    let classes = node.input(1)?;
    require_rank(&classes, 1)?;
    let class_weights = node.optional_input(2)?;
    let ignored = node.optional_attribute::<i64>("ignore_index")?;
    let dtype = log_probabilities.dtype();
    let wide = dtype.arithmetic();
    let for_each_sample = |value: &dyn Fn(&[IndexVar], &Expr) -> Expr| {
        compute_dyn("loss", classes.shape(), |index| {
            let class = classes.at(index).cast(DType::I64);
            let weight = class_weights.as_ref().map_or(1.into(), |weights| weights.at(&class)).cast(wide);
            (value(index, &class) * weight).when(ignored.map_or(true.into(), |ignored| class.not_equal(ignored)), 0)
        })
    };
    let losses = for_each_sample(&|index, class| {
        -log_probabilities.at([vec![index[0].into(), class.clone()], as_exprs(&index[1..])].concat())
    })?;
    let reductions =
        [("mean", topi::LossReduction::Mean), ("sum", topi::LossReduction::Sum), ("none", topi::LossReduction::None)];
    let result = match node.choice("reduction", &reductions)? {
        topi::LossReduction::None => losses,
        topi::LossReduction::Sum => topi::sum(losses, .., false)?,
        _ => topi::divide(topi::sum(losses, .., false)?, topi::sum(for_each_sample(&|_, _| 1.into())?, .., false)?)?,
    };
    result.cast(dtype)
}
