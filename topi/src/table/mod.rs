//! Every operator by name, with its parameters and their defaults.

mod argument;

use tenweft_abi::{DType, Error, Result, bail, list};
use tenweft_te::{Expr, Operand, Size, Tensor, elementwise};

pub use argument::Argument;
use argument::{FromArgument, Kind, Variadic};

use crate::elementwise::{FORMULAS, at_least, at_most, clipped};
use crate::operators::*;

type Axes = Option<Vec<isize>>;

/// Lists each operator's parameters. Without `=> call`, the function of the same name gets them in order.
macro_rules! definitions {
    ($($name:ident($($parameter:ident: $type:ty $(= $default:expr)?),+) $(=> $call:expr)?;)+) => {
        static DEFINITIONS: &[Definition] = &[$(Definition {
            name: stringify!($name),
            parameters: &[$((stringify!($parameter), <$type>::KIND)),+],
            call: |arguments| {
                $(let $parameter: $type = arguments.next(stringify!($parameter), None$(.or(Some($default)))?)?;)+
                Ok(definitions!(@call $name($($parameter),+) $($call)?)?.into())
            },
        }),+];
    };
    (@call $name:ident($($parameter:ident),+)) => { $name($($parameter),+) };
    (@call $name:ident($($parameter:ident),+) $call:expr) => { $call };
}

definitions! {
    cast(x: Argument, dtype: DType) => match x {
        Argument::Scalar(scalar) => Ok(Argument::Scalar(scalar.cast(dtype))),
        other => cast(Tensor::from_argument(other)?, dtype).map(Argument::from),
    };
    clip(x: Operand, min: Option<Operand> = None, max: Option<Operand> = None) => match (min, max) {
        (Some(min), Some(max)) => map("clip", &[x, min, max], clipped),
        (Some(min), None) => map("clip", &[x, min], |it| at_least(&it[0], &it[1])),
        (None, Some(max)) => map("clip", &[x, max], |it| at_most(&it[0], &it[1])),
        (None, None) => map("clip", &[x], |it| it[0].clone()),
    };

    sum(x: Tensor, axis: Axes = None, keepdims: bool = false);
    mean(x: Tensor, axis: Axes = None, keepdims: bool = false);
    prod(x: Tensor, axis: Axes = None, keepdims: bool = false);
    max(x: Tensor, axis: Axes = None, keepdims: bool = false);
    min(x: Tensor, axis: Axes = None, keepdims: bool = false);
    all(x: Tensor, axis: Axes = None, keepdims: bool = false);
    any(x: Tensor, axis: Axes = None, keepdims: bool = false);
    argmax(x: Tensor, axis: Axes = None, keepdims: bool = false);
    argmin(x: Tensor, axis: Axes = None, keepdims: bool = false);
    cumsum(x: Tensor, axis: isize);

    reshape(x: Tensor, shape: Vec<Size>);
    flatten(x: Tensor);
    transpose(x: Tensor, axes: Axes = None);
    expand_dims(x: Tensor, axis: isize);
    broadcast_to(x: Tensor, shape: Vec<Size>);
    flip(x: Tensor, axis: Axes = None);
    repeat(x: Tensor, repeats: Size, axis: isize);
    concatenate(parts: Vec<Tensor>, axis: isize = 0);
    split(x: Tensor, indices_or_sections: Cuts, axis: isize = 0);
    squeeze(x: Tensor, axis: Axes = None);
    stack(parts: Vec<Tensor>, axis: isize = 0);
    strided_slice(x: Tensor, begin: Vec<Size>, end: Vec<Size>, strides: Vec<Size> = Vec::new(), axes: Axes = None);
    pad(x: Tensor, before: Vec<Size>, after: Vec<Size>, value: Expr = 0.into());
    tile(x: Tensor, reps: Vec<Size>);
    take(x: Tensor, indices: Tensor, axis: Axes = None);
    gather(x: Tensor, axis: isize, indices: Tensor);

    full(shape: Vec<Size>, value: Expr, dtype: DType = DType::F32);
    arange(start: Option<Expr> = None, end: Option<Expr> = None, step: Expr = 1.into()) => match (start, end) {
        (Some(start), Some(end)) => arange(start, end, step),
        (Some(end), None) | (None, Some(end)) => arange(0, end, step),
        (None, None) => Err(Error::invalid("arange needs the argument `end`")),
    };
    one_hot(indices: Tensor, depth: Size);

    matmul(a: Tensor, b: Tensor, transpose_a: bool = false, transpose_b: bool = false) =>
        matmul_with(a, b, MatmulOptions::new().transpose_a(transpose_a).transpose_b(transpose_b));
    dense(x: Tensor, weight: Tensor, bias: Option<Tensor> = None) => dense(x, weight, bias.as_ref());
    einsum(equation: String, operands: Variadic) => einsum(&equation, operands.0);
    sparse_matmul(values: Tensor, columns: Tensor, row_starts: Tensor, dense: Tensor);
    conv2d(
        x: Tensor, weight: Tensor, bias: Option<Tensor> = None, stride: Pair = 1.into(),
        padding: Padding = Padding::Valid, dilation: Pair = 1.into(), groups: usize = 1
    ) => {
        let options = Conv2dOptions::new().bias(bias.as_ref()).stride(stride).padding(padding);
        conv2d_with(x, weight, options.dilation(dilation).groups(groups))
    };
    max_pool2d(
        x: Tensor, kernel: Pair, stride: Pair = kernel, padding: Padding = Padding::Valid, ceil_mode: bool = false
    ) => max_pool2d_with(x, kernel, PoolOptions::new().stride(stride).padding(padding).ceil_mode(ceil_mode));
    avg_pool2d(
        x: Tensor, kernel: Pair, stride: Pair = kernel, padding: Padding = Padding::Valid, ceil_mode: bool = false,
        count_include_pad: bool = true
    ) => {
        let options = PoolOptions::new().stride(stride).padding(padding).ceil_mode(ceil_mode);
        avg_pool2d_with(x, kernel, options.count_include_pad(count_include_pad))
    };

    batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, epsilon: f64 = 1e-5);
    layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: f64 = 1e-5);
    rms_norm(x: Tensor, gamma: Tensor, epsilon: f64 = 1e-5);
    l2_normalize(x: Tensor, axis: isize = -1, epsilon: f64 = 1e-12);
    prelu(x: Tensor, slope: Tensor, axis: isize = 1);
    softmax(x: Tensor, axis: isize = -1);
    log_softmax(x: Tensor, axis: isize = -1);
    softmax_cross_entropy(logits: Tensor, targets: Tensor);

    grad(y: Tensor, inputs: Vec<Tensor>) => tenweft_te::grad(y, inputs);
}

/// What NumPy or PyTorch calls an operator, where that is too far from our name to be taken for a misspelling.
const FOREIGN_NAMES: [(&str, &str); 16] = [
    ("cat", "concatenate"),
    ("concat", "concatenate"),
    ("clamp", "clip"),
    ("div", "divide"),
    ("dot", "matmul"),
    ("linear", "dense"),
    ("mul", "multiply"),
    ("neg", "negative"),
    ("not", "logical_not"),
    ("permute", "transpose"),
    ("pow", "power"),
    ("remainder", "floor_mod"),
    ("select", "where"),
    ("sub", "subtract"),
    ("unsqueeze", "expand_dims"),
    ("view", "reshape"),
];

struct Definition {
    name: &'static str,
    parameters: &'static [(&'static str, Kind)],
    call: fn(&mut Arguments) -> Result<Argument>,
}

/// An element-wise operator, which applies to scalars as well.
pub(crate) struct Formula {
    pub name: &'static str,
    /// With their defaults.
    pub parameters: &'static [(&'static str, Option<f64>)],
    pub value: fn(&[Expr]) -> Expr,
}

/// A call's arguments in the order of the parameters.
struct Arguments {
    operator: &'static str,
    values: std::vec::IntoIter<Option<Argument>>,
}

impl Arguments {
    fn next<T: FromArgument>(&mut self, parameter: &str, default: Option<T>) -> Result<T> {
        match (self.values.next().flatten(), default) {
            (None | Some(Argument::None), Some(default)) => Ok(default),
            (Some(value), _) => {
                T::from_argument(value).map_err(|error| error.context(format!("`{parameter}` of {}", self.operator)))
            }
            (None, None) => bail!("{} needs the argument `{parameter}`", self.operator),
        }
    }
}

/// An operator that was found by name.
#[derive(Clone, Copy)]
pub struct Operator(Entry);

#[derive(Clone, Copy)]
enum Entry {
    Formula(&'static Formula),
    Definition(&'static Definition),
}

impl Operator {
    /// Every operator.
    pub fn all() -> impl Iterator<Item = Self> {
        FORMULAS.iter().map(Entry::Formula).chain(DEFINITIONS.iter().map(Entry::Definition)).map(Self)
    }

    /// The operator called `name`, or an error that suggests the nearest.
    pub fn find(name: &str) -> Result<Self> {
        let unknown = || {
            let error = Error::invalid(format!("`{name}` is not an operator"));
            match FOREIGN_NAMES.iter().find(|(foreign, _)| *foreign == name) {
                Some((_, own)) => error.help(format!("did you mean `{own}`?")),
                None => error.suggest(name, Self::all().map(Self::name)),
            }
        };
        Self::all().find(|operator| operator.name() == name).ok_or_else(unknown)
    }

    /// The name in the text language.
    pub fn name(self) -> &'static str {
        match self.0 {
            Entry::Formula(Formula { name, .. }) | Entry::Definition(Definition { name, .. }) => name,
        }
    }

    fn typed_parameters(self) -> Vec<(&'static str, Kind)> {
        match self.0 {
            Entry::Formula(formula) => formula.parameters.iter().map(|(name, _)| (*name, Kind::Operand)).collect(),
            Entry::Definition(definition) => definition.parameters.to_vec(),
        }
    }

    /// The names of the parameters, in order.
    pub fn parameters(self) -> Vec<&'static str> {
        self.typed_parameters().into_iter().map(|(name, _)| name).collect()
    }

    /// Whether parameters of this name are lists of tensors.
    pub fn takes_list(parameter: &str) -> bool {
        let mut all = DEFINITIONS.iter().flat_map(|definition| definition.parameters);
        all.any(|(name, kind)| *name == parameter && matches!(kind, Kind::Tensors | Kind::Variadic))
    }

    /// Whether it maps each element, so that it applies to scalars too.
    pub fn is_elementwise(self) -> bool {
        self.typed_parameters()[0].1 == Kind::Operand
    }

    /// The position of a keyword among the parameters.
    pub fn position(self, keyword: &str) -> Result<usize> {
        position(self.name(), &self.parameters(), keyword)
    }

    /// Calls the operator. An argument without a keyword goes by its position.
    pub fn call(self, mut arguments: Vec<(Option<&str>, Argument)>) -> Result<Argument> {
        if let Some(first) = self.typed_parameters().iter().position(|(_, kind)| *kind == Kind::Variadic)
            && matches!(arguments.get(first), Some((None, Argument::Tensor(_))))
        {
            let end = arguments.iter().take_while(|(keyword, _)| keyword.is_none()).count().max(first);
            let operands = arguments.drain(first..end).map(|(_, operand)| operand).collect();
            arguments.insert(first, (None, Argument::List(operands)));
        }
        let values = bind(self.name(), &self.parameters(), arguments)?.into_iter();
        let mut arguments = Arguments { operator: self.name(), values };
        match self.0 {
            Entry::Definition(definition) => (definition.call)(&mut arguments),
            Entry::Formula(Formula { name, parameters, value }) => {
                let operands =
                    parameters.iter().map(|(name, default)| arguments.next(name, default.map(Operand::from)));
                map(name, &operands.collect::<Result<Vec<_>>>()?, value)
            }
        }
    }
}

fn position(callee: &str, parameters: &[&str], keyword: &str) -> Result<usize> {
    parameters.iter().position(|parameter| *parameter == keyword).ok_or_else(|| {
        let error = Error::invalid(format!("{callee} has no parameter `{keyword}`"));
        error.help(format!("it takes {}", list(parameters))).suggest(keyword, parameters.iter().copied())
    })
}

/// The argument, if any, for each of `parameters`. One without a keyword goes by its position.
pub fn bind(
    callee: &str,
    parameters: &[&str],
    arguments: Vec<(Option<&str>, Argument)>,
) -> Result<Vec<Option<Argument>>> {
    let mut values = vec![None; parameters.len()];
    for (own, (keyword, value)) in arguments.into_iter().enumerate() {
        let position = keyword.map_or(Ok(own), |keyword| position(callee, parameters, keyword))?;
        let Some(slot) = values.get_mut(position) else { bail!("{callee} takes only {}", list(parameters)) };
        if slot.replace(value).is_some() {
            bail!("{callee} is given `{}` twice", parameters[position]);
        }
    }
    Ok(values)
}

/// `value` of scalars, or of each element if there is a tensor among the operands.
fn map(name: &str, operands: &[Operand], value: impl FnOnce(&[Expr]) -> Expr) -> Result<Argument> {
    match operands.iter().map(Operand::as_scalar).collect::<Option<Vec<Expr>>>() {
        Some(scalars) => Argument::scalar(value(&scalars)),
        None => elementwise(name, operands, value).map(Argument::from),
    }
}
