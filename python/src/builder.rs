//! `te` and the table of `topi` for Python, so that a front end there builds typed graphs, and writes no text.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use tenweft::{DType, Error, Result, Size, te};
use tenweft_te::ir::{Axis, Form, define, define_scatter};
use tenweft_te::{IndexVar, Reducer};
use tenweft_topi::table::{Argument, Operator};

use crate::exception;

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Tensor(pub tenweft::Tensor);

/// One element, an index or a size.
#[pyclass(frozen)]
pub struct Expr(tenweft::Expr);

/// An [`Argument`] that converts from Python's numbers, strings, lists and `None`, and from this file's classes.
pub struct Given(Argument);

impl FromPyObject<'_, '_> for Given {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let argument = if let Ok(tensor) = value.cast::<Tensor>() {
            Argument::Tensor(tensor.get().0.clone())
        } else if let Ok(expr) = value.cast::<Expr>() {
            Argument::Scalar(expr.get().0.clone())
        } else if value.is_instance_of::<PyBool>() {
            Argument::Scalar(value.extract::<bool>()?.into())
        } else if value.is_instance_of::<PyInt>() {
            let signed = value.extract::<i64>().map(tenweft::Expr::from);
            Argument::Scalar(signed.or_else(|_| value.extract::<u64>().map(tenweft::Expr::from))?)
        } else if value.is_instance_of::<PyFloat>() {
            Argument::Scalar(value.extract::<f64>()?.into())
        } else if value.is_instance_of::<PyString>() {
            Argument::Text(value.extract()?)
        } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            Argument::List(value.extract::<Vec<Given>>()?.into_iter().map(|element| element.0).collect())
        } else if value.is_none() {
            Argument::None
        } else {
            return Err(PyTypeError::new_err(format!("an operator takes no {}", value.get_type().name()?)));
        };
        Ok(Self(argument))
    }
}

/// An [`Expr`] or a number.
pub struct Element(tenweft::Expr);

impl FromPyObject<'_, '_> for Element {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.extract::<Given>()?.0 {
            Argument::Scalar(expr) => Ok(Self(expr)),
            other => Err(exception(other.unexpected("an element"))),
        }
    }
}

/// An integer, or an [`Expr`] of run-time sizes.
pub struct Extent(Size);

impl FromPyObject<'_, '_> for Extent {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        value.extract::<Given>()?.0.into_size().map(Self).map_err(exception)
    }
}

fn exprs(elements: Vec<Element>) -> Vec<tenweft::Expr> {
    elements.into_iter().map(|element| element.0).collect()
}

pub fn sizes(extents: Vec<Extent>) -> Vec<Size> {
    extents.into_iter().map(|extent| extent.0).collect()
}

fn checked(expr: tenweft::Expr) -> PyResult<Expr> {
    expr.check().map_err(exception)?;
    Ok(Expr(expr))
}

fn to_python(py: Python<'_>, argument: Argument) -> PyResult<Py<PyAny>> {
    match argument {
        Argument::Tensor(tensor) => Tensor(tensor).into_py_any(py),
        Argument::Scalar(expr) => Expr(expr).into_py_any(py),
        Argument::List(elements) => {
            let elements = elements.into_iter().map(|element| to_python(py, element));
            elements.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        }
        Argument::Text(text) => text.into_py_any(py),
        Argument::None => Ok(py.None()),
    }
}

#[pymethods]
impl Tensor {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let to_python = |size: &Size| match size.as_usize() {
            Some(number) => number.into_py_any(py),
            None => Expr(size.into()).into_py_any(py),
        };
        self.0.shape().iter().map(to_python).collect()
    }

    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn is_input_or_update(&self) -> bool {
        self.0.stage().is_given() || matches!(self.0.stage().form, Form::Update { .. })
    }

    fn __getitem__(&self, indices: Vec<Element>) -> PyResult<Expr> {
        checked(self.0.at(exprs(indices)))
    }

    fn restated(&self, shape: Vec<Extent>) -> PyResult<Self> {
        let shape = sizes(shape);
        if self.0.shape() == shape {
            return Ok(self.clone());
        }
        let mismatch = || format!("{} must have the shape {shape:?}", self.0);
        if self.0.rank() != shape.len() {
            return Err(exception(Error::invalid(mismatch())));
        }
        let pairs = shape.iter().zip(self.0.shape());
        let checked: Result<Vec<Size>> = pairs.map(|(stated, size)| te::same_size(stated, size, mismatch)).collect();
        checked
            .and_then(|shape| te::compute_dyn(self.0.name(), shape, |index| self.0.at(index)))
            .map(Self)
            .map_err(exception)
    }

    fn alias(&self) -> Self {
        Self(self.0.alias())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pymethods]
impl Expr {
    fn __add__(&self, other: Element) -> PyResult<Self> {
        checked(&self.0 + other.0)
    }

    fn __radd__(&self, other: Element) -> PyResult<Self> {
        checked(other.0 + &self.0)
    }

    fn __sub__(&self, other: Element) -> PyResult<Self> {
        checked(&self.0 - other.0)
    }

    fn __rsub__(&self, other: Element) -> PyResult<Self> {
        checked(other.0 - &self.0)
    }

    fn __mul__(&self, other: Element) -> PyResult<Self> {
        checked(&self.0 * other.0)
    }

    fn __rmul__(&self, other: Element) -> PyResult<Self> {
        checked(other.0 * &self.0)
    }

    fn __truediv__(&self, other: Element) -> PyResult<Self> {
        checked(self.0.true_divide(&other.0))
    }

    fn __rtruediv__(&self, other: Element) -> PyResult<Self> {
        checked(other.0.true_divide(&self.0))
    }

    fn __floordiv__(&self, other: Element) -> PyResult<Self> {
        checked(self.0.floor_div(other.0))
    }

    fn __mod__(&self, other: Element) -> PyResult<Self> {
        checked(&self.0 % other.0)
    }

    fn __and__(&self, other: Element) -> PyResult<Self> {
        checked(&self.0 & other.0)
    }

    fn __or__(&self, other: Element) -> PyResult<Self> {
        checked(&self.0 | other.0)
    }

    fn __lt__(&self, other: Element) -> PyResult<Self> {
        checked(self.0.less(other.0))
    }

    fn __ge__(&self, other: Element) -> PyResult<Self> {
        checked(self.0.greater_equal(other.0))
    }

    fn checked_below(&self, size: Extent, subject: &str) -> PyResult<Self> {
        checked(self.0.checked_below(&size.0, subject))
    }
}

#[pyfunction]
#[pyo3(signature = (operator, /, *positional, **named))]
pub fn call(
    py: Python<'_>,
    operator: &str,
    positional: Vec<Given>,
    named: Option<&Bound<'_, PyDict>>,
) -> PyResult<Py<PyAny>> {
    let mut keywords: Vec<(String, Given)> = Vec::new();
    for (keyword, value) in named.into_iter().flatten() {
        keywords.push((keyword.extract()?, value.extract()?));
    }
    let mut arguments: Vec<_> = positional.into_iter().map(|value| (None, value.0)).collect();
    arguments.extend(keywords.iter().map(|(keyword, value)| (Some(keyword.as_str()), value.0.clone())));
    to_python(py, Operator::find(operator).and_then(|operator| operator.call(arguments)).map_err(exception)?)
}

#[pyfunction]
pub fn var(name: &str, hint: usize) -> Expr {
    Expr(te::var_with_hint(name, hint).into())
}

#[pyfunction]
pub fn size_placeholder(name: &str) -> Tensor {
    Tensor(te::size_placeholder(name))
}

#[pyfunction]
pub fn placeholder(name: &str, shape: Vec<Extent>, dtype: &str, is_param: bool) -> PyResult<Tensor> {
    let dtype: DType = dtype.parse().map_err(exception)?;
    let declare = if is_param { te::param } else { te::placeholder };
    declare(name, sizes(shape), dtype).map(Tensor).map_err(exception)
}

/// New axes over `shape`, and what `formula` gives for their index.
fn over_axes<'py>(shape: Vec<Extent>, formula: &Bound<'py, PyAny>) -> PyResult<(Vec<Axis>, Bound<'py, PyAny>)> {
    let (axes, index) = Axis::unnamed(sizes(shape));
    let index: Vec<Expr> = index.into_iter().map(|axis: IndexVar| Expr(axis.into())).collect();
    Ok((axes, formula.call1((index,))?))
}

fn reducer(name: &str) -> Result<Reducer> {
    match name {
        "sum" => Ok(Reducer::Sum),
        "prod" => Ok(Reducer::Prod),
        "max" => Ok(Reducer::Max),
        "min" => Ok(Reducer::Min),
        _ => Err(Error::invalid(format!("`{name}` is no way to reduce"))),
    }
}

#[pyfunction]
pub fn compute(name: &str, shape: Vec<Extent>, formula: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (axes, value) = over_axes(shape, formula)?;
    define(name, &axes, &value.extract::<Element>()?.0).map(Tensor).map_err(exception)
}

#[pyfunction]
pub fn reduce(how: &str, extents: Vec<Extent>, formula: &Bound<'_, PyAny>) -> PyResult<Expr> {
    let (axes, term) = over_axes(extents, formula)?;
    checked(reducer(how).map_err(exception)?.over(axes, term.extract::<Element>()?.0))
}

#[pyfunction]
pub fn scatter(
    name: &str,
    base: &Tensor,
    domain: Vec<Extent>,
    change: &Bound<'_, PyAny>,
    how: Option<&str>,
) -> PyResult<Tensor> {
    let (axes, change) = over_axes(domain, change)?;
    let (indices, value): (Vec<Element>, Element) = change.extract()?;
    let how = how.map(reducer).transpose().map_err(exception)?;
    define_scatter(name, &base.0, &axes, &exprs(indices), &value.0, how).map(Tensor).map_err(exception)
}

#[pyfunction]
pub fn named<'py>(name: &str, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tenweft_te::ir::with_stage_name(name, || work.call0())
}
