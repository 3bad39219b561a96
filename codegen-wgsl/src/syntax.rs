//! How WGSL spells declarations, conversions and accesses. A buffer on the stack is an array, and any other is reached by routines.

use tenweft_abi::{DType, Scalar};
use tenweft_codegen_c::{Element, Interface, Syntax, Type, constant};
use tenweft_schedule::ir::{Buffer, Place, Reducer};

use crate::memory;
use crate::routines::Action;

pub(crate) struct Wgsl {
    /// On a device without `f64`, such a value is its bits in a `u64`.
    pub has_f64: bool,
}

impl Wgsl {
    /// A call of the element's routine for `action`. The `further_arguments` start with a comma.
    fn call(action: Action, element: &Element<'_>, further_arguments: &str) -> String {
        let routine = action.routine(element.ty.lanes, element.name, element.kernel);
        format!("{routine}({}{further_arguments})", Self::position(element))
    }

    /// A buffer has fewer than 2^31 elements.
    fn position(element: &Element<'_>) -> String {
        if element.position_dtype == DType::I32 {
            element.position.clone()
        } else {
            format!("i32({})", element.position)
        }
    }
}

impl Syntax for Wgsl {
    fn type_name(&self, ty: Type) -> String {
        match ty.dtype {
            _ if ty.is_vector() => ty.to_string(),
            DType::F64 if !self.has_f64 => "u64".to_owned(),
            dtype if dtype.bytes() < 4 => "i32".to_owned(),
            dtype => dtype.to_string(),
        }
    }

    fn number(&self, value: Scalar, dtype: DType) -> String {
        let number = value.to_f64();
        match dtype {
            DType::F64 if !self.has_f64 => format!("{:#x}lu", number.to_bits()),
            DType::F32 | DType::F64 if number.is_nan() => format!("nan_{dtype}()"),
            DType::F32 | DType::F64 if number.is_infinite() => {
                format!("({}infinity_{dtype}())", if number < 0.0 { "-" } else { "" })
            }
            DType::F32 | DType::F64 => format!("exact_{dtype}({})", constant(value, dtype)),
            _ => constant(value, dtype),
        }
    }

    fn convert(&self, ty: Type, value: &str) -> String {
        match ty.dtype {
            DType::I64 | DType::U64 => format!("exact_{ty}({ty}({value}))"),
            dtype if dtype.bytes() < 4 => format!("wrap_{ty}(i32({value}))"),
            _ => format!("{ty}({value})"),
        }
    }

    fn mask(&self, comparison: &str) -> String {
        format!("(-i32({comparison}))")
    }

    /// WGSL's `select` evaluates both sides.
    fn choose(&self, _: &str, _: &str, _: &str) -> Option<String> {
        None
    }

    fn define(&self, ty: Type, name: &str, value: &str) -> String {
        format!("let {name}: {} = {value};", self.type_name(ty))
    }

    fn variable(&self, ty: Type, name: &str, value: Option<&str>) -> String {
        let type_name = self.type_name(ty);
        let zero = format!("{type_name}()");
        format!("var {name}: {type_name} = {};", value.unwrap_or(&zero))
    }

    fn allocate(&self, buffer: &Buffer, name: &str) -> Option<String> {
        let Place::Stack { elements } = buffer.place else { return None };
        Some(format!("var {name}: array<{}, {elements}>;", self.type_name(Type::stored(buffer.dtype, None))))
    }

    fn load(&self, element: &Element<'_>) -> String {
        match element.buffer.place {
            Place::Stack { .. } => format!("{}[{}]", element.name, Self::position(element)),
            _ => Self::call(Action::Load, element, ""),
        }
    }

    fn store(&self, element: &Element<'_>, value: &str) -> String {
        match element.buffer.place {
            Place::Stack { .. } => format!("{} = {value};", self.load(element)),
            _ => Self::call(Action::Store, element, &format!(", {value}")) + ";",
        }
    }

    fn combine(&self, reducer: Reducer, element: &Element<'_>, value: &str) -> String {
        Self::call(Action::Combine(reducer), element, &format!(", {value}")) + ";"
    }

    fn declarations(&self, interface: &Interface<'_>, text: &str) -> String {
        memory::declarations(self, interface, text)
    }
}
