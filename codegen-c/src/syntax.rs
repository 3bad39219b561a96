//! How a language spells declarations, conversions and accesses to memory. The printer decides everything else.

use tenweft_abi::{DType, Scalar};
use tenweft_schedule::ir::{Buffer, Place};

use crate::interface::Interface;
use crate::types::{Type, constant};

/// One element of a buffer, or as many in a row as `own` has lanes.
pub struct Element<'a> {
    /// The kernel's number.
    pub kernel: usize,
    /// The buffer.
    pub buffer: &'a Buffer,
    /// The buffer's identifier.
    pub name: &'a str,
    /// Where the first one is.
    pub position: String,
    /// The dtype of `position`.
    pub index: DType,
    /// What is moved.
    pub own: Type,
}

/// The spellings. A statement has its `;`, and an expression binds as tightly as a call.
pub trait Syntax: Sync {
    /// The name of a type.
    fn type_name(&self, own: Type) -> String;
    /// A constant.
    fn number(&self, value: Scalar, dtype: DType) -> String;
    /// An integer or native float `value`, converted as C converts.
    fn convert(&self, own: Type, value: &str) -> String;
    /// -1 where a comparison holds, and else 0.
    fn mask(&self, comparison: &str) -> String;
    /// `value` where `condition` holds, and else `other`. `None` if no expression leaves `value` unevaluated.
    fn choose(&self, condition: &str, value: &str, other: &str) -> Option<String>;
    /// Declares a name for a value.
    fn define(&self, own: Type, name: &str, value: &str) -> String;
    /// Declares a variable. Without a `value` it is 0.
    fn variable(&self, own: Type, name: &str, value: Option<&str>) -> String;
    /// Declares a buffer that is not an argument, if that is done where its life starts.
    fn allocate(&self, buffer: &Buffer, name: &str) -> Option<String>;
    /// The element's value.
    fn load(&self, element: &Element<'_>) -> String;
    /// Writes the element.
    fn store(&self, element: &Element<'_>, value: &str) -> String;
    /// Adds to the element atomically.
    fn add(&self, element: &Element<'_>, value: &str) -> String;
    /// What must come before a kernel whose `text` is this.
    fn declarations(&self, interface: &Interface<'_>, text: &str) -> String;
}

/// C, and the languages that only add words to it.
pub struct C {
    /// Goes before the type that a pointer to an argument points to.
    pub global: &'static str,
    /// The same for shared memory.
    pub shared: &'static str,
    /// Follows the declaration of an array on the stack.
    pub stack_suffix: &'static str,
}

impl C {
    /// With no such words.
    pub const PLAIN: Self = Self { global: "", shared: "", stack_suffix: "" };

    fn place(&self, element: &Element<'_>, qualifier: &str) -> String {
        let first = format!("{}[{}]", element.name, element.position);
        let space = if matches!(element.buffer.place, Place::Shared { .. }) { self.shared } else { self.global };
        if element.own.lanes.is_some() { format!("*({space}{qualifier}{} *)&{first}", element.own) } else { first }
    }
}

impl Syntax for C {
    fn type_name(&self, own: Type) -> String {
        own.to_string()
    }

    fn number(&self, value: Scalar, dtype: DType) -> String {
        constant(value, dtype)
    }

    fn convert(&self, own: Type, value: &str) -> String {
        own.convert(value)
    }

    fn mask(&self, comparison: &str) -> String {
        format!("(-({comparison}))")
    }

    fn choose(&self, condition: &str, value: &str, other: &str) -> Option<String> {
        Some(format!("({condition} ? {value} : {other})"))
    }

    fn define(&self, own: Type, name: &str, value: &str) -> String {
        format!("const {own} {name} = {value};")
    }

    fn variable(&self, own: Type, name: &str, value: Option<&str>) -> String {
        format!("{own} {name} = {};", value.unwrap_or(if own.lanes.is_some() { "{{0}}" } else { "0" }))
    }

    fn allocate(&self, buffer: &Buffer, name: &str) -> Option<String> {
        let (element, space) = (Type::stored(buffer.dtype, None), self.shared);
        match buffer.place {
            Place::Shared { offset, .. } => {
                Some(format!("{space}{element} *{name} = ({space}{element} *)(shared + {offset});"))
            }
            Place::Stack { elements } => Some(format!("{element} {name}[{elements}]{};", self.stack_suffix)),
            Place::Argument { .. } | Place::Scratch { .. } => None,
        }
    }

    fn load(&self, element: &Element<'_>) -> String {
        self.place(element, "const ")
    }

    fn store(&self, element: &Element<'_>, value: &str) -> String {
        format!("{} = {value};", self.place(element, ""))
    }

    fn add(&self, element: &Element<'_>, value: &str) -> String {
        format!("add_atomically_{}(&{}, {value});", element.own, self.place(element, ""))
    }

    fn declarations(&self, _: &Interface<'_>, _: &str) -> String {
        String::new()
    }
}
