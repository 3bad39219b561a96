//! The gradients of a training step, and what may change them on their way to the optimizer: clipping, and hooks.

use std::fmt;

use tenweft_abi::ensure;
use tenweft_te::ir::grad_if_any;

use super::Params;
use super::placement::Placement;
use crate::dist::{self, Group, Reduce};
use crate::prelude::*;

/// What PyTorch adds to the norm before it divides by the norm.
const NORM_EPSILON: f64 = 1e-6;

/// The gradient of the loss with respect to one parameter, as a [hook](super::StepOptions::gradient_hook) sees it.
#[derive(Debug)]
pub struct Gradient {
    /// The position of the parameter in the `Params`.
    pub(super) position: usize,
    pub(super) is_local: bool,
    pub(super) parameter: Tensor,
    pub(super) tensor: Tensor,
}

impl Gradient {
    /// The name of the parameter.
    pub fn name(&self) -> &str {
        self.parameter.name()
    }

    /// The parameter, with its values before the update.
    pub fn parameter(&self) -> &Tensor {
        &self.parameter
    }

    /// The gradient, which has the parameter's shape and dtype.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Replaces the gradient. The tensor must have the parameter's shape, and is cast to the parameter's dtype.
    pub fn set(&mut self, tensor: impl AsRef<Tensor>) -> Result<()> {
        let tensor = tensor.as_ref();
        let parameter = &self.parameter;
        ensure!(
            tensor.shape() == parameter.shape(),
            "the gradient of {parameter} must have its shape, unlike {tensor}"
        );
        self.tensor = tensor.cast(parameter.dtype())?;
        Ok(())
    }
}

/// The gradient for each parameter that is not frozen and that the loss depends on.
pub(super) fn differentiate(loss: &Tensor, params: &Params, loss_scale: Option<f64>) -> Result<Vec<Gradient>> {
    let mut positions = Vec::new();
    let mut weights = Vec::new();
    for (position, entry) in params.entries.iter().enumerate() {
        if !entry.is_buffer && !entry.is_frozen {
            positions.push(position);
            weights.push(entry.tensor.clone());
        }
    }
    let scaled_loss = match loss_scale {
        Some(scale) => loss.cast(loss.dtype().arithmetic())? * scale,
        None => loss.clone(),
    };
    let mut gradients = Vec::new();
    for (position, scaled_gradient) in positions.into_iter().zip(grad_if_any(&scaled_loss, &weights)?) {
        let Some(scaled_gradient) = scaled_gradient else { continue };
        let tensor = match loss_scale {
            Some(scale) => scaled_gradient / scale,
            None => scaled_gradient,
        };
        let entry = &params.entries[position];
        let is_local = entry.placement == Placement::Local;
        gradients.push(Gradient { position, is_local, parameter: entry.tensor.clone(), tensor });
    }
    ensure!(!gradients.is_empty(), "the gradient of the loss {loss} reaches no parameter that is not frozen");
    Ok(gradients)
}

type Hook<'a> = Box<dyn FnOnce(&mut [Gradient]) -> Result<()> + 'a>;

/// One change to the gradients.
pub(super) enum Transform<'a> {
    ClipNorm(f64),
    ClipValue(f64),
    Hook(Hook<'a>),
}

impl Transform<'_> {
    /// Changes the gradients. Clipping by norm also gives the norm that the gradients had.
    ///
    /// The local parameters of all ranks of `group` count as one model.
    pub fn apply(self, gradients: &mut [Gradient], group: Option<&Group>) -> Result<Option<Tensor>> {
        match self {
            Self::ClipNorm(max_norm) => {
                ensure!(max_norm >= 0.0, "the norm to clip to must be from 0 up, not {max_norm}");
                let norm = norm(gradients, group)?;
                let factor = te::compute("clip_factor", (), |[]| (max_norm / (norm.at(()) + NORM_EPSILON)).min(1.0))?;
                for gradient in gradients {
                    gradient.tensor = &gradient.tensor * &factor;
                }
                return Ok(Some(norm));
            }
            Self::ClipValue(max_value) => {
                ensure!(max_value >= 0.0, "the value to clip to must be from 0 up, not {max_value}");
                for gradient in gradients {
                    gradient.tensor = topi::clip(&gradient.tensor, -max_value, max_value)?;
                }
            }
            Self::Hook(hook) => hook(gradients).map_err(|error| error.context("the gradient hook"))?,
        }
        Ok(None)
    }
}

impl fmt::Debug for Transform<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClipNorm(max_norm) => write!(f, "clip_norm({max_norm})"),
            Self::ClipValue(max_value) => write!(f, "clip_value({max_value})"),
            Self::Hook(_) => write!(f, "gradient_hook"),
        }
    }
}

/// The Euclidean norm of all gradients together.
fn norm(gradients: &[Gradient], group: Option<&Group>) -> Result<Tensor> {
    let mut squares = Vec::new();
    let mut local_squares = Vec::new();
    for gradient in gradients {
        let square = topi::sum(&gradient.tensor * &gradient.tensor, .., false)?;
        if gradient.is_local && group.is_some() {
            local_squares.push(square);
        } else {
            squares.push(square);
        }
    }
    if let Some(group) = group
        && !local_squares.is_empty()
    {
        squares.push(dist::all_reduce(total(&local_squares)?, Reduce::Sum, group)?);
    }
    topi::sqrt(total(&squares)?)
}

/// The sum of some tensors of rank 0.
fn total(terms: &[Tensor]) -> Result<Tensor> {
    te::compute("squared_norm", (), |[]| terms.iter().fold(Expr::from(0.0), |sum, term| sum + term.at(())))
}

/// A `bool` of rank 0 that says whether every gradient is finite, on all ranks of `group`.
pub(super) fn all_finite(gradients: &[Gradient], group: Option<&Group>) -> Result<Tensor> {
    let mut flags = Vec::new();
    for gradient in gradients {
        flags.push(topi::all(topi::isfinite(&gradient.tensor)?, .., false)?);
    }
    let is_finite =
        te::compute("is_finite", (), |[]| flags.iter().fold(Expr::from(true), |all, flag| all & flag.at(())))?;
    // Only the gradients of local parameters differ between ranks.
    if let Some(group) = group
        && gradients.iter().any(|gradient| gradient.is_local)
    {
        return dist::all_reduce(&is_finite, Reduce::Min, group);
    }
    Ok(is_finite)
}
