//! WGSL's spellings.

use tenweft_abi::{DType, Scalar};
use tenweft_codegen_c::{Element, Interface, Syntax, Type, constant};
use tenweft_schedule::ir::{Buffer, Place};

use crate::memory;

pub(crate) struct Wgsl {
    /// Without it, an `f64` is its bits.
    pub has_f64: bool,
}

impl Wgsl {
    /// A call of the element's routine for `action`.
    fn call(action: &str, element: &Element<'_>, more: &str) -> String {
        let routine = memory::routine(action, element.own.lanes, element.name, element.kernel);
        format!("{routine}({}{more})", Self::position(element))
    }

    /// A buffer has fewer than 2^31 elements.
    fn position(element: &Element<'_>) -> String {
        if element.index == DType::I32 { element.position.clone() } else { format!("i32({})", element.position) }
    }
}

impl Syntax for Wgsl {
    fn type_name(&self, own: Type) -> String {
        match own.dtype {
            _ if own.lanes.is_some() => own.to_string(),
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

    fn convert(&self, own: Type, value: &str) -> String {
        match own.dtype {
            DType::I64 => format!("exact_i64(i64({value}))"),
            dtype if dtype.bytes() < 4 => format!("wrap_{own}(i32({value}))"),
            _ => format!("{own}({value})"),
        }
    }

    fn mask(&self, comparison: &str) -> String {
        format!("(-i32({comparison}))")
    }

    fn choose(&self, _: &str, _: &str, _: &str) -> Option<String> {
        None
    }

    fn define(&self, own: Type, name: &str, value: &str) -> String {
        format!("let {name}: {} = {value};", self.type_name(own))
    }

    fn variable(&self, own: Type, name: &str, value: Option<&str>) -> String {
        let own = self.type_name(own);
        format!("var {name}: {own} = {};", value.map_or_else(|| format!("{own}()"), String::from))
    }

    fn allocate(&self, buffer: &Buffer, name: &str) -> Option<String> {
        let Place::Stack { elements } = buffer.place else { return None };
        Some(format!("var {name}: array<{}, {elements}>;", self.type_name(Type::stored(buffer.dtype, None))))
    }

    fn load(&self, element: &Element<'_>) -> String {
        match element.buffer.place {
            Place::Stack { .. } => format!("{}[{}]", element.name, Self::position(element)),
            _ => Self::call("load", element, ""),
        }
    }

    fn store(&self, element: &Element<'_>, value: &str) -> String {
        match element.buffer.place {
            Place::Stack { .. } => format!("{} = {value};", self.load(element)),
            _ => Self::call("store", element, &format!(", {value}")) + ";",
        }
    }

    fn add(&self, element: &Element<'_>, value: &str) -> String {
        Self::call("add", element, &format!(", {value}")) + ";"
    }

    fn declarations(&self, interface: &Interface<'_>, text: &str) -> String {
        memory::declarations(self, interface, text)
    }
}
