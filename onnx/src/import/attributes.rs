//! A node's attributes, by name and type.

use tenweft_abi::{DType, Error, Result, bail, ensure, list};

use super::Node;
use crate::file::{Attribute, ElementType, Graph, NodeDefinition, StoredArray};

/// The greatest stride, width or other count, which keeps products of several within an index.
const MAX_COUNT: i64 = 1 << 31;

/// Attributes in which each reference has been replaced by what it refers to.
pub(super) struct Attributes<'a>(Vec<(&'a str, &'a Attribute)>);

impl<'a> Attributes<'a> {
    pub const NONE: Self = Self(Vec::new());

    /// A reference to an argument that the function was not given leaves its attribute out.
    pub fn of_node(node: &'a NodeDefinition, arguments: &Self) -> Result<Self> {
        let mut resolved = Vec::new();
        for (name, value) in &node.attributes {
            let value = if let Attribute::Reference(argument) = value { arguments.get(argument) } else { Some(value) };
            resolved.extend(value.map(|value| (name.as_str(), value)));
        }
        Ok(Self(resolved))
    }

    /// The arguments of a call of a function.
    pub fn with_defaults(mut self, defaults: impl Iterator<Item = (&'a str, &'a Attribute)>) -> Result<Self> {
        self.0.extend(defaults);
        let has_graph = self.0.iter().any(|(_, value)| matches!(value, Attribute::Graph(_)));
        ensure!(!has_graph, "a function that takes a graph as an attribute is not supported");
        Ok(self)
    }

    fn get(&self, name: &str) -> Option<&'a Attribute> {
        self.0.iter().find(|(given, _)| *given == name).map(|&(_, value)| value)
    }
}

/// A Rust type that an attribute can be read as.
pub(crate) trait FromAttribute<'a>: Sized {
    /// What the attribute must be, for an error.
    const EXPECTED: &'static str;

    fn from_attribute(attribute: &'a Attribute) -> Option<Self>;
}

fn as_count(number: i64) -> Option<usize> {
    usize::try_from(number).ok().filter(|_| number <= MAX_COUNT)
}

/// Each row `Type, "description": Variant(value) => conversion;` implements [`FromAttribute`].
macro_rules! conversions {
    ($($type:ty, $expected:literal: $variant:ident($value:ident) => $converted:expr;)+) => {$(
        impl<'a> FromAttribute<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_attribute(attribute: &'a Attribute) -> Option<Self> {
                if let Attribute::$variant($value) = attribute { $converted } else { None }
            }
        }
    )+};
}

conversions! {
    f64, "a float": Float(value) => Some(*value);
    i64, "an integer": Integer(value) => Some(*value);
    isize, "an integer": Integer(value) => isize::try_from(*value).ok();
    bool, "an integer": Integer(value) => Some(*value != 0);
    usize, "an integer from 0 to 2^31": Integer(value) => as_count(*value);
    &'a str, "a string": Text(value) => Some(value);
    &'a StoredArray, "a tensor": Array(value) => Some(value);
    &'a Graph, "a graph": Graph(value) => Some(value);
    &'a [f64], "a list of floats": Floats(values) => Some(values);
    &'a [String], "a list of strings": Texts(values) => Some(values);
    Vec<i64>, "a list of integers": Integers(values) => Some(values.clone());
    Vec<isize>, "a list of integers": Integers(values) => values.iter().map(|&value| isize::try_from(value).ok()).collect();
    Vec<usize>, "a list of integers from 0 to 2^31": Integers(values) => values.iter().copied().map(as_count).collect();
}

impl<'a> Node<'a> {
    /// The attribute `name`, if the node has it.
    pub fn optional_attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        let Some(attribute) = self.attributes.get(name) else { return Ok(None) };
        let wrong = || Error::invalid(format!("the attribute `{name}` must be {}", T::EXPECTED));
        T::from_attribute(attribute).ok_or_else(wrong).map(Some)
    }

    pub fn attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        self.optional_attribute(name)?.ok_or_else(|| Error::invalid(format!("the attribute `{name}` is missing")))
    }

    pub fn attribute_or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional_attribute(name)?.unwrap_or(default))
    }

    /// An attribute that is 0 by default.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.attribute_or(name, false)
    }

    /// The attribute `axis`, or `default`.
    pub fn axis(&self, default: isize) -> Result<isize> {
        self.attribute_or("axis", default)
    }

    /// An attribute that names a type. The number 0 stands for none.
    pub fn dtype_or(&self, name: &str, default: DType) -> Result<DType> {
        match self.attribute_or(name, 0_i64)? {
            0 => Ok(default),
            number => ElementType(number).dtype(),
        }
    }

    /// What `options` has for the attribute's string. The first option is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let given = self.attribute_or(name, options[0].0)?;
        match options.iter().find(|(text, _)| *text == given) {
            Some(&(_, chosen)) => Ok(chosen),
            None => {
                bail!("`{name}` is `{given}`, and only {} are supported", list(options.iter().map(|(text, _)| text)))
            }
        }
    }
}
