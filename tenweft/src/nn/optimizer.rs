//! The rules that turn a gradient into a parameter's next value. Each rule follows PyTorch's optimizer of that name.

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
    /// Makes an optimizer with no momentum and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// Sets the fraction of the last step's direction that each step keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets whether a step looks ahead along the momentum. The momentum must then be above 0.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this multiple of each parameter to the parameter's gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    fn next(&self, rate: &Tensor, weight: &Tensor, gradient: Tensor, state: &[Tensor]) -> NextValues {
        let gradient = with_weight_decay(gradient, weight, self.weight_decay);
        let [velocity] = state else {
            // Without momentum there is no state.
            return NextValues { weight: weight - gradient * rate, state: Vec::new() };
        };
        let velocity = velocity * self.momentum + &gradient;
        let direction = if self.nesterov { gradient + &velocity * self.momentum } else { velocity.clone() };
        NextValues { weight: weight - direction * rate, state: vec![velocity] }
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
    /// Makes an optimizer with betas of 0.9 and 0.999, an epsilon of 1e-8, no weight decay and no loss scaling.
    pub fn new(learning_rate: f64) -> Self {
        let betas = [0.9, 0.999];
        Self { learning_rate, betas, epsilon: 1e-8, weight_decay: 0.0, is_decoupled: false, loss_scale: None }
    }

    /// Sets the decay rates of the moving averages: `first` for the gradient, and `second` for its square.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Sets the number that is added to the divisor, which is the root of the average squared gradient.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds this multiple of each parameter to the parameter's gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets whether the weight decay applies to the parameter itself, as in AdamW, and not to the gradient.
    pub fn decoupled_weight_decay(self, is_decoupled: bool) -> Self {
        Self { is_decoupled, ..self }
    }

    /// Multiplies the loss by `loss_scale` and divides the gradients by `loss_scale`, so that very small gradients do
    /// not round to 0 in the backward pass.
    ///
    /// With a loss scale, a step whose gradients are not all finite updates nothing, and is not counted.
    pub fn loss_scale(self, loss_scale: f64) -> Self {
        Self { loss_scale: Some(loss_scale), ..self }
    }

    fn next(&self, factors: &Factors, weight: &Tensor, mut gradient: Tensor, state: &[Tensor]) -> Result<NextValues> {
        let mut weight = weight.clone();
        if self.is_decoupled {
            weight = &weight * (1.0 - &factors.rate * self.weight_decay);
        } else {
            gradient = with_weight_decay(gradient, &weight, self.weight_decay);
        }
        let [beta1, beta2] = self.betas;
        let old_mean = &state[0];
        let old_mean_square = &state[1];
        let mean = old_mean * beta1 + &gradient * (1.0 - beta1);
        let mean_square = old_mean_square * beta2 + &gradient * (1.0 - beta2) * &gradient;
        let divisor = topi::sqrt(&mean_square)? * &factors.root_correction + self.epsilon;
        let weight = weight - &mean / divisor * &factors.step_size;
        Ok(NextValues { weight, state: vec![mean, mean_square] })
    }
}

/// An [`Sgd`] or an [`Adam`]. Both convert into an `Optimizer`.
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
    /// The learning rate.
    rate: Tensor,
    /// The learning rate, corrected for the bias of an average gradient that started at 0.
    step_size: Tensor,
    /// The factor that corrects the same bias in the root of the average squared gradient.
    root_correction: Tensor,
}

/// The values that one parameter and its state have after a step.
pub(super) struct NextValues {
    pub weight: Tensor,
    /// The arrays are in the order of [`Optimizer::state_names`].
    pub state: Vec<Tensor>,
}

impl Optimizer {
    /// Checks the hyperparameters, except for the learning rate.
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
        match self.0 {
            Rule::Sgd(sgd) => sgd.learning_rate,
            Rule::Adam(adam) => adam.learning_rate,
        }
    }

    pub(super) fn loss_scale(&self) -> Option<f64> {
        match self.0 {
            Rule::Sgd(_) => None,
            Rule::Adam(adam) => adam.loss_scale,
        }
    }

    /// PyTorch's names for the arrays that the optimizer keeps for each parameter. The arrays start at 0.
    pub(super) fn state_names(&self) -> &'static [&'static str] {
        match self.0 {
            Rule::Sgd(sgd) if sgd.momentum == 0.0 => &[],
            Rule::Sgd(_) => &["momentum_buffer"],
            Rule::Adam(_) => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// The factors for the step whose number is `step`. The first step has the number 1.
    pub(super) fn factors(&self, rate: &Tensor, step: &Tensor) -> Result<Factors> {
        let [beta1, beta2] = match self.0 {
            Rule::Sgd(_) => [0.0, 0.0],
            Rule::Adam(adam) => adam.betas,
        };
        let mean_bias = average_bias(beta1, step);
        let mean_square_bias = average_bias(beta2, step);
        Ok(Factors {
            rate: te::compute("rate", (), |[]| rate.at(()))?,
            step_size: te::compute("step_size", (), |[]| rate.at(()) / mean_bias)?,
            root_correction: te::compute("root_correction", (), |[]| 1.0 / mean_square_bias.sqrt())?,
        })
    }

    /// Defines the next values of a parameter and of its `state`, which is in the order of [`Self::state_names`].
    pub(super) fn next(
        &self,
        factors: &Factors,
        weight: &Tensor,
        gradient: Tensor,
        state: &[Tensor],
    ) -> Result<NextValues> {
        match &self.0 {
            Rule::Sgd(sgd) => Ok(sgd.next(&factors.rate, weight, gradient, state)),
            Rule::Adam(adam) => adam.next(factors, weight, gradient, state),
        }
    }
}

/// Computes `1 - beta^step`. The formula goes through `expm1`, since `1 - 0.999` has only four digits left in `f32`.
fn average_bias(beta: f64, step: &Tensor) -> Expr {
    -(step.at(()).cast(DType::F32) * beta.ln()).expm1()
}

fn with_weight_decay(gradient: Tensor, weight: &Tensor, decay: f64) -> Tensor {
    if decay == 0.0 { gradient } else { gradient + weight * decay }
}

/// Checks that a hyperparameter is finite and not negative. The error calls the hyperparameter `what`.
pub(super) fn check_amount(what: &str, value: f64) -> Result<()> {
    ensure!(value.is_finite() && value >= 0.0, "the {what} must be a finite number from 0 up, not {value}");
    Ok(())
}
