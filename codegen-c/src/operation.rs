//! Prints an operation: as a routine where the dialect has one, else with an operator, else lane by lane.

use tenweft_abi::{DType, Scalar};
use tenweft_te::ir::Op;

use crate::block::{BlockPrinter, Printed, spread};
use crate::types::{Type, constant};

impl BlockPrinter<'_, '_> {
    pub fn apply(&mut self, op: Op, dtype: DType, operands: Vec<Printed>) -> Printed {
        let own = Type::value(dtype, operands.iter().find_map(|operand| operand.own.lanes));
        if let Some(text) = self.spelled(op, own, &operands) {
            return Printed { text, own };
        }
        if own.lanes.is_none() {
            // Four lanes fill the narrowest register.
            let wide = self.spelled(op, Type { lanes: Some(4), ..own }, &operands);
            return Printed {
                text: format!("{}[0]", wide.expect("every operation has a scalar or a vector form")),
                own,
            };
        }
        let elements = operands.iter().map(|operand| self.lane_of(operand)).collect();
        let element = self.apply(op, dtype, elements);
        self.by_lane(own, element.text)
    }

    /// The operation as one expression of type `own`, if there is a form for that many lanes.
    fn spelled(&self, op: Op, own: Type, operands: &[Printed]) -> Option<String> {
        let texts: Vec<String> = operands.iter().map(|operand| spread(operand, own.lanes)).collect();
        let call = |name: &str, suffix: Type, arguments: &str| {
            self.out.support.has(name, suffix).then(|| format!("{name}_{suffix}({arguments})"))
        };
        let convert = |own: Type, value: &str| self.out.syntax.convert(own, value);
        // C widens narrow scalars before it computes.
        let wrapped = |text: String| {
            if own.lanes.is_none() && own.dtype.bytes() < 4 { convert(own, &text) } else { format!("({text})") }
        };
        let source = own.of(operands[0].own.dtype);
        // A routine comes before C's operator, so that a dialect can replace one.
        if let Some(text) = call(&op.name(), if op.is_comparison() { source } else { own }, &texts.join(", ")) {
            return Some(text);
        }
        match (op, operator(op), &texts[..]) {
            (_, Some(symbol), [a, b]) if op.is_comparison() => Some(self.compare(symbol, source, a, b)),
            (_, Some(symbol), [a, b]) => Some(wrapped(format!("{a} {symbol} {b}"))),
            (_, Some(symbol), [a]) => Some(wrapped(format!("{symbol}{a}"))),
            (Op::Cast, _, [a]) => match (source.dtype, own.dtype) {
                (DType::F16 | DType::BF16, _) => call("widen", source, a),
                (DType::F64, DType::F16 | DType::BF16) if operands[0].own.lanes.is_some() => None,
                (DType::F64, DType::F16 | DType::BF16) => {
                    let single = Printed {
                        text: call("round_to_odd", source.element(), &operands[0].text)?,
                        own: Type::value(DType::F32, None),
                    };
                    call("narrow", own, &spread(&single, own.lanes))
                }
                (_, DType::F16 | DType::BF16) => call("narrow", own, a),
                (from, to) if from.is_float() && !to.is_float() => {
                    let (least, greatest) = to.integer_range();
                    let limits = [least, greatest].map(|limit| constant(Scalar::Int(limit), DType::I64)).join(", ");
                    Some(convert(own, &call("saturate", source, &format!("{a}, {limits}"))?))
                }
                // gcc converts narrow integers to floats lane by lane.
                (from, to) if to.is_float() && from.bytes() < 4 => {
                    let whole = Type { dtype: DType::I32, ..operands[0].own };
                    self.spelled(op, own, &[Printed { text: convert(whole, &operands[0].text), own: whole }])
                }
                (from, _) => call(&format!("from_{from}"), own, a).or_else(|| Some(convert(own, a))),
            },
            _ => None,
        }
    }

    pub fn compare(&self, symbol: &str, operands: Type, a: &str, b: &str) -> String {
        let comparison = format!("{a} {symbol} {b}");
        match operands.lanes {
            None => self.out.syntax.mask(&comparison),
            Some(_) if operands.dtype.bytes() == 4 => format!("({comparison})"),
            Some(_) => operands.of(DType::I32).convert(&comparison),
        }
    }
}

fn operator(op: Op) -> Option<&'static str> {
    Some(match op {
        Op::Add => "+",
        Op::Sub | Op::Neg => "-",
        Op::Mul => "*",
        Op::Div => "/",
        Op::And => "&",
        Op::Or => "|",
        Op::Xor => "^",
        Op::Not => "~",
        Op::Eq => "==",
        Op::Ne => "!=",
        Op::Lt => "<",
        Op::Le => "<=",
        _ => return None,
    })
}
