//! Prints a plan's formulas as one C function, so that the tables can name each by a number.
//!
//! ```text
//! Sum([Size(0), Constant(3)])   becomes   case 7: return sum(known(sizes[0]), 3);
//! ```

use std::collections::HashMap;

use tenweft_abi::plan::Formula;

/// The number of each distinct formula, by its text in C.
#[derive(Default)]
pub(crate) struct Formulas(HashMap<String, usize>);

impl Formulas {
    /// The case of the function that computes `formula`.
    pub fn number(&mut self, formula: &Formula) -> usize {
        let next = self.0.len();
        *self.0.entry(expression(formula)).or_insert(next)
    }

    /// The function `formula`, with a case for each number that has been given out.
    pub fn into_function(self) -> String {
        let mut cases: Vec<(usize, String)> = self.0.into_iter().map(|(text, number)| (number, text)).collect();
        cases.sort();
        let mut function =
            "static int64_t formula(int number, const int64_t *sizes) {\n    switch (number) {\n".to_owned();
        for (number, text) in cases {
            function += &format!("    case {number}: return {text};\n");
        }
        function + "    }\n    return NONE;\n}"
    }
}

/// The functions that the expression calls are in `support/plan.h`.
fn expression(formula: &Formula) -> String {
    match formula {
        Formula::Constant(i64::MIN) => "NONE".to_owned(),
        Formula::Constant(value) => value.to_string(),
        Formula::Size(index) => format!("known(sizes[{index}])"),
        Formula::Sum(terms) => nested_calls("sum", terms, 0),
        Formula::Product(factors) => nested_calls("product", factors, 1),
        Formula::Min(parts) => nested_calls("least", parts, i64::MAX),
        Formula::FloorDiv(pair) => format!("quotient({}, {})", expression(&pair[0]), expression(&pair[1])),
        Formula::FloorMod(pair) => format!("modulo({}, {})", expression(&pair[0]), expression(&pair[1])),
    }
}

/// `function(function(a, b), c)`, or `identity` if there are no operands.
fn nested_calls(function: &str, operands: &[Formula], identity: i64) -> String {
    let calls = operands.iter().map(expression).reduce(|a, b| format!("{function}({a}, {b})"));
    calls.unwrap_or_else(|| identity.to_string())
}
