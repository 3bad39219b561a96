//! The rules that turn a gradient into a parameter's next value. Each follows PyTorch's.

use tenweft_abi::ensure;

use crate::prelude::*;

/// Stochastic gradient descent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// No momentum and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// The part of the last step's direction that is kept.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Looks ahead along the momentum, which must be above 0.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this much of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    fn next(&self, rate: &Tensor, weight: &Tensor, gradient: Tensor, state: &[Tensor]) -> Vec<Tensor> {
        let gradient = decayed(gradient, weight, self.weight_decay);
        let [velocity] = state else { return vec![weight - gradient * rate] };
        let velocity = velocity * self.momentum + &gradient;
        let direction = if self.nesterov { gradient + &velocity * self.momentum } else { velocity.clone() };
        vec![weight - direction * rate, velocity]
    }
}

/// Adam, by Kingma and Ba.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Adam {
    learning_rate: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    is_decoupled: bool,
    loss_scale: Option<f64>,
}

impl Adam {
    /// Betas of 0.9 and 0.999, an epsilon of 1e-8, no weight decay and no loss scaling.
    pub fn new(learning_rate: f64) -> Self {
        let betas = [0.9, 0.999];
        Self { learning_rate, betas, epsilon: 1e-8, weight_decay: 0.0, is_decoupled: false, loss_scale: None }
    }

    /// How slowly the averages of the gradient and of its square forget.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the divisor.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds this much of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Applies the weight decay to the parameter itself, as AdamW does.
    pub fn decoupled_weight_decay(self, is_decoupled: bool) -> Self {
        Self { is_decoupled, ..self }
    }

    /// Multiplies the loss by this and divides the gradients by it, so that very small ones do not round to 0 on the way.
    ///
    /// A step with a gradient that is not finite then changes nothing, and is not counted.
    pub fn loss_scale(self, loss_scale: f64) -> Self {
        Self { loss_scale: Some(loss_scale), ..self }
    }

    fn next(&self, factors: &Factors, weight: &Tensor, gradient: Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
        let (weight, gradient) = if self.is_decoupled {
            (weight * (1.0 - &factors.rate * self.weight_decay), gradient)
        } else {
            (weight.clone(), decayed(gradient, weight, self.weight_decay))
        };
        let [first, second] = self.betas;
        let mean = &state[0] * first + &gradient * (1.0 - first);
        let square = &state[1] * second + &gradient * (1.0 - second) * &gradient;
        let divisor = topi::sqrt(&square)? * &factors.root_correction + self.epsilon;
        Ok(vec![weight - &mean / divisor * &factors.step_size, mean, square])
    }
}

/// An [`Sgd`] or an [`Adam`]; each converts to this.
#[derive(Clone, Copy, Debug)]
pub struct Optimizer(Rule);

#[derive(Clone, Copy, Debug)]
enum Rule {
    Sgd(Sgd),
    Adam(Adam),
}

impl From<Sgd> for Optimizer {
    fn from(sgd: Sgd) -> Self {
        Self(Rule::Sgd(sgd))
    }
}

impl From<Adam> for Optimizer {
    fn from(adam: Adam) -> Self {
        Self(Rule::Adam(adam))
    }
}

/// The `f32` numbers that all parameters share in one step.
pub(super) struct Factors {
    rate: Tensor,
    /// The rate, corrected for an average of the gradient that started at 0.
    step_size: Tensor,
    /// That correction for the root of the average square.
    root_correction: Tensor,
}

impl Optimizer {
    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            Rule::Sgd(Sgd { momentum, nesterov, weight_decay, .. }) => {
                ensure!(!nesterov || momentum > 0.0, "Nesterov's method needs a momentum above 0");
                check_amount("momentum", momentum)?;
                check_amount("weight decay", weight_decay)
            }
            Rule::Adam(Adam { betas, epsilon, weight_decay, loss_scale, .. }) => {
                ensure!(betas.iter().all(|beta| (0.0..1.0).contains(beta)), "the betas {betas:?} must be in [0, 1)");
                let scale = loss_scale.unwrap_or(1.0);
                ensure!(scale > 0.0 && (scale as f32).is_normal(), "the loss scale {scale} must be a positive f32");
                check_amount("epsilon", epsilon)?;
                check_amount("weight decay", weight_decay)
            }
        }
    }

    pub(super) fn learning_rate(&self) -> f64 {
        let (Rule::Sgd(Sgd { learning_rate, .. }) | Rule::Adam(Adam { learning_rate, .. })) = self.0;
        learning_rate
    }

    pub(super) fn loss_scale(&self) -> Option<f64> {
        if let Rule::Adam(adam) = self.0 { adam.loss_scale } else { None }
    }

    /// PyTorch's names for the arrays that it keeps for each parameter. They start at 0.
    pub(super) fn state_names(&self) -> &'static [&'static str] {
        match self.0 {
            Rule::Sgd(sgd) if sgd.momentum == 0.0 => &[],
            Rule::Sgd(_) => &["momentum_buffer"],
            Rule::Adam(_) => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// `step` counts from 1. The corrections go through `expm1`, since `1 - 0.999` has four digits left in `f32`.
    pub(super) fn factors(&self, rate: &Tensor, step: &Tensor) -> Result<Factors> {
        let betas = if let Rule::Adam(adam) = self.0 { adam.betas } else { [0.0; 2] };
        let [first, second] = betas.map(|beta| -(step.at(()).cast(DType::F32) * beta.ln()).expm1());
        let factor = |name, value: Expr| te::compute(name, (), |[]| value);
        Ok(Factors {
            rate: factor("rate", rate.at(()))?,
            step_size: factor("step_size", rate.at(()) / first)?,
            root_correction: factor("root_correction", 1.0 / second.sqrt())?,
        })
    }

    /// The parameter's next value, then that of each array of its state.
    pub(super) fn next(
        &self,
        factors: &Factors,
        weight: &Tensor,
        gradient: Tensor,
        state: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        match &self.0 {
            Rule::Sgd(sgd) => Ok(sgd.next(&factors.rate, weight, gradient, state)),
            Rule::Adam(adam) => adam.next(factors, weight, gradient, state),
        }
    }
}

fn decayed(gradient: Tensor, weight: &Tensor, decay: f64) -> Tensor {
    if decay == 0.0 { gradient } else { gradient + weight * decay }
}

pub(super) fn check_amount(what: &str, value: f64) -> Result<()> {
    ensure!(value.is_finite() && value >= 0.0, "the {what} must be a finite number from 0 up, not {value}");
    Ok(())
}
