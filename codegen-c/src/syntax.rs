//! How a language spells declarations, conversions and accesses to memory. The printer decides everything else.

use tenweft_abi::{DType, Scalar};
use tenweft_schedule::ir::{Buffer, Place, Reducer};

use crate::interface::Interface;
use crate::types::{Type, constant};

/// One element of a buffer, or as many in a row as `ty` has lanes.
pub struct Element<'a> {
    /// The position of the kernel in its plan.
    pub kernel: usize,
    /// The buffer that holds the element.
    pub buffer: &'a Buffer,
    /// The buffer's identifier.
    pub name: &'a str,
    /// The expression for the offset of the first element.
    pub position: String,
    /// The dtype of `position`.
    pub position_dtype: DType,
    /// The type of what is moved.
    pub ty: Type,
}

/// The spellings of one language. A statement has its `;`, and an expression binds as tightly as a call.
pub trait Syntax: Sync {
    /// The name of a type.
    fn type_name(&self, ty: Type) -> String;
    /// A constant of this dtype.
    fn number(&self, value: Scalar, dtype: DType) -> String;
    /// Converts an integer or native float `value` as C does.
    fn convert(&self, ty: Type, value: &str) -> String;
    /// The expression that is -1 where a comparison holds, and else 0.
    fn mask(&self, comparison: &str) -> String;
    /// The expression that is `value` where `condition` holds, and else `other`. Returns `None` if no expression of the
    /// language leaves `value` unevaluated.
    fn choose(&self, condition: &str, value: &str, other: &str) -> Option<String>;
    /// Declares a name for a value.
    fn define(&self, ty: Type, name: &str, value: &str) -> String;
    /// Declares a variable. Without a `value`, the variable is 0.
    fn variable(&self, ty: Type, name: &str, value: Option<&str>) -> String;
    /// Declares a buffer that is not an argument, if the language does that where the buffer's life starts.
    fn allocate(&self, buffer: &Buffer, name: &str) -> Option<String>;
    /// The element's value.
    fn load(&self, element: &Element<'_>) -> String;
    /// Writes the element.
    fn store(&self, element: &Element<'_>, value: &str) -> String;
    /// Combines the element with `value`, atomically.
    fn combine(&self, reducer: Reducer, element: &Element<'_>, value: &str) -> String;
    /// What must come before a kernel whose `text` is this.
    fn declarations(&self, interface: &Interface<'_>, text: &str) -> String;
}

/// C, and the languages that only add words to it.
pub struct C {
    /// Goes before the type that a pointer to an argument points to.
    pub global: &'static str,
    /// Goes before the type that a pointer to shared memory points to.
    pub shared: &'static str,
    /// Follows the declaration of an array on the stack.
    pub stack_suffix: &'static str,
}

impl C {
    /// C with no added words.
    pub const PLAIN: Self = Self { global: "", shared: "", stack_suffix: "" };

    /// The element as an lvalue. A vector is reached through a pointer with this `qualifier`.
    fn lvalue(&self, element: &Element<'_>, qualifier: &str) -> String {
        let first = format!("{}[{}]", element.name, element.position);
        let space = if matches!(element.buffer.place, Place::Shared { .. }) { self.shared } else { self.global };
        if element.ty.is_vector() { format!("*({space}{qualifier}{} *)&{first}", element.ty) } else { first }
    }
}

impl Syntax for C {
    fn type_name(&self, ty: Type) -> String {
        ty.to_string()
    }

    fn number(&self, value: Scalar, dtype: DType) -> String {
        constant(value, dtype)
    }

    fn convert(&self, ty: Type, value: &str) -> String {
        ty.convert(value)
    }

    fn mask(&self, comparison: &str) -> String {
        format!("(-({comparison}))")
    }

    fn choose(&self, condition: &str, value: &str, other: &str) -> Option<String> {
        Some(format!("({condition} ? {value} : {other})"))
    }

    fn define(&self, ty: Type, name: &str, value: &str) -> String {
        format!("const {ty} {name} = {value};")
    }

    fn variable(&self, ty: Type, name: &str, value: Option<&str>) -> String {
        let zero = if ty.is_vector() { "{{0}}" } else { "0" };
        format!("{ty} {name} = {};", value.unwrap_or(zero))
    }

    fn allocate(&self, buffer: &Buffer, name: &str) -> Option<String> {
        let element = Type::stored(buffer.dtype, None);
        let space = self.shared;
        match buffer.place {
            Place::Shared { offset, .. } => {
                Some(format!("{space}{element} *{name} = ({space}{element} *)(shared + {offset});"))
            }
            Place::Stack { elements } => Some(format!("{element} {name}[{elements}]{};", self.stack_suffix)),
            Place::Argument { .. } | Place::Scratch { .. } | Place::Vector { .. } => None,
        }
    }

    fn load(&self, element: &Element<'_>) -> String {
        self.lvalue(element, "const ")
    }

    fn store(&self, element: &Element<'_>, value: &str) -> String {
        format!("{} = {value};", self.lvalue(element, ""))
    }

    fn combine(&self, reducer: Reducer, element: &Element<'_>, value: &str) -> String {
        format!("{}_atomically_{}(&{}, {value});", reducer.verb(), element.ty, self.lvalue(element, ""))
    }

    fn declarations(&self, _: &Interface<'_>, _: &str) -> String {
        String::new()
    }
}
