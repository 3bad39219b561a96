//! The grammar of functions and loops, whose statements stand between braces.
//!
//! ```text
//! "def" NAME "(" NAME ["=" expression], ... ")" "{" statements "return" expression, ... "}"
//! "for" NAME "in" expression "{" statements "}"
//! ```

use tenweft_abi::{Error, Result};

use super::Parser;
use crate::expansion::MAX_NESTING;
use crate::lexer::Token;
use crate::syntax::{Function, Loop, Parameter, Statement};

const MAX_PARAMETERS: usize = 256;
/// Each call and each turn of a loop copies names into its stages, so a long name would multiply the work.
const MAX_TOKEN_BYTES: usize = 256;

impl Parser<'_> {
    /// A function, from its `def` on.
    pub(super) fn function(&mut self) -> Result<()> {
        self.refuse_in_braces()?;
        let first_token = self.next;
        let first_node = self.syntax.nodes.len();
        self.next += 1;
        let name = self.name()?;
        if self.syntax.functions.contains_key(&name.text) {
            return Err(name.fault("is defined twice").help("give each function a name of its own"));
        }
        self.expect("(")?;
        let parameters = self.until(")", Self::parameter)?;
        check_parameters(&parameters)?;

        let body = self.body()?;
        if !self.is_at_return() {
            return Err(self.unexpected("`return`"));
        }
        self.next += 1;
        let result = self.expressions()?;
        self.eat(";");
        self.expect("}").map_err(|error| error.help("a function ends with its `return`"))?;
        self.check_token_lengths(first_token)?;

        let nodes = first_node..self.syntax.nodes.len();
        self.syntax.functions.insert(name.text.clone(), Function { name, parameters, body, result, nodes });
        Ok(())
    }

    fn parameter(&mut self) -> Result<Parameter> {
        let name = self.name()?;
        let default = if self.eat("=") { Some(self.expression()?) } else { None };
        Ok(Parameter { name, default })
    }

    /// A loop, from its `for` on.
    pub(super) fn repeated(&mut self) -> Result<Statement> {
        let first_token = self.next;
        self.next += 1;
        let (variable, elements) = self.name_in_expression()?;
        let body = self.body()?;
        self.expect("}").map_err(|error| error.help("only a function has a `return`, as its last statement"))?;
        self.check_token_lengths(first_token)?;
        Ok(Statement::Loop(Loop { variable, elements, body }))
    }

    /// An opening brace, and the statements up to the closing brace or a `return`.
    fn body(&mut self) -> Result<Vec<Statement>> {
        if self.open_braces == MAX_NESTING {
            let error = Error::invalid(format!("braces may not be nested more than {MAX_NESTING} deep"));
            return Err(error.with_span(self.span()));
        }
        self.expect("{").map_err(|error| error.help("write the statements between `{` and `}`"))?;
        self.open_braces += 1;
        let mut statements = Vec::new();
        while self.peek(0) != Token::Symbol("}") && !self.is_at_return() {
            if self.peek(0) == Token::End {
                return Err(self.unexpected("`}`"));
            }
            if !self.eat(";") {
                self.statement(&mut statements)?;
            }
        }
        self.open_braces -= 1;
        Ok(statements)
    }

    fn is_at_return(&self) -> bool {
        self.peek(0) == Token::Name("return")
    }

    /// Refuses the statement that starts at the next token, unless it is at the top level.
    pub(super) fn refuse_in_braces(&self) -> Result<()> {
        if self.open_braces == 0 {
            return Ok(());
        }
        let error = Error::invalid("this belongs at the top level, outside all functions and loops");
        Err(error.with_span(self.span()))
    }

    fn check_token_lengths(&self, first_token: usize) -> Result<()> {
        for (_, span) in &self.tokens[first_token..self.next] {
            if span.len() > MAX_TOKEN_BYTES {
                let message =
                    format!("in a function or a loop, a name or a string may have up to {MAX_TOKEN_BYTES} bytes");
                return Err(Error::invalid(message).with_span(span.clone()));
            }
        }
        Ok(())
    }
}

fn check_parameters(parameters: &[Parameter]) -> Result<()> {
    for (position, Parameter { name, default }) in parameters.iter().enumerate() {
        let earlier = &parameters[..position];
        if position == MAX_PARAMETERS {
            return Err(name.fault(format!("is one too many: a function may have {MAX_PARAMETERS} parameters")));
        }
        if earlier.iter().any(|other| other.name.text == name.text) {
            return Err(name.fault("is a parameter twice"));
        }
        if default.is_none() && earlier.iter().any(|other| other.default.is_some()) {
            return Err(name.fault("needs a default, since an earlier parameter has one"));
        }
    }
    Ok(())
}
