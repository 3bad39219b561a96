//! The grammar of statements.
//!
//! ```text
//! ("input" | "param") NAME [":" DTYPE "[" sizes "]"], ...
//! "output" NAME, ...
//! NAME, ... "=" expression
//! NAME "[" indices "]" SYMBOL expression ["where" NAME "in" expression, ...]
//! ```

use tenweft_abi::{Error, Result};

use super::Parser;
use crate::lexer::Token;
use crate::syntax::{Declaration, Expression, IndexStatement, Name, NodeId, NodeKind, StatedType, Statement};

const KEYWORDS: [&str; 3] = ["input", "param", "output"];
const ASSIGNMENT_SYMBOLS: [&str; 7] = ["=", "+=", "*=", ">=", "<=", "&=", "|="];

impl Parser<'_> {
    pub(super) fn statement(&mut self) -> Result<()> {
        let Token::Name(first) = self.peek(0) else { return Err(self.unexpected("a statement")) };
        // A tensor may be called `input`, as in `input = relu(x)`.
        let is_keyword = KEYWORDS.contains(&first) && !matches!(self.peek(1), Token::Symbol("=" | ","));

        let statements = if self.peek(1) == Token::Symbol("[") {
            vec![Statement::Index(self.index_statement()?)]
        } else if is_keyword && first == "output" {
            self.next += 1;
            vec![Statement::Output(self.separated(Self::name)?)]
        } else if is_keyword {
            self.next += 1;
            self.separated(|parser| parser.declaration(first == "param"))?
        } else {
            let names = self.separated(Self::name)?;
            self.expect("=").map_err(|error| error.suggest(first, KEYWORDS))?;
            vec![Statement::Operator(names, self.expression()?)]
        };
        self.syntax.statements.extend(statements);
        Ok(())
    }

    fn declaration(&mut self, is_param: bool) -> Result<Statement> {
        let name = self.name()?;
        let mut stated_type = None;
        if self.eat(":") {
            let dtype = self.name()?;
            self.expect("[")?;
            stated_type = Some(StatedType { dtype, sizes: self.until("]", Self::expression)? });
        }
        Ok(Statement::Declaration(Declaration { name, is_param, stated_type }))
    }

    fn index_statement(&mut self) -> Result<IndexStatement> {
        let first_node = self.syntax.nodes.len();
        let name = self.name()?;
        self.expect("[")?;
        let indices = self.until("]", Self::inner_expression)?;
        let read = self.push(NodeKind::Read(name.clone(), indices.clone()), name.span.start);

        let symbol = self.assignment_symbol()?;
        let is_scatter = matches!(symbol, "=" | "+=" | "*=" | ">=" | "<=") && self.eat(".");
        if symbol != "=" {
            // Antares writes a reduction as `+=!`.
            self.eat("!");
        }
        let axes = if is_scatter { Vec::new() } else { self.axis_names(&indices)? };
        let scatter_target = is_scatter.then_some(first_node..read + 1);
        let value = self.expression()?;

        let mut extents = Vec::new();
        if self.peek(0) == Token::Name("where") && matches!(self.peek(1), Token::Name(_)) {
            self.next += 1;
            extents = self.separated(Self::extent)?;
        }
        Ok(IndexStatement { name, axes, scatter_target, symbol, value, extents })
    }

    fn assignment_symbol(&mut self) -> Result<&'static str> {
        for symbol in ASSIGNMENT_SYMBOLS {
            if self.eat(symbol) {
                return Ok(symbol);
            }
        }
        let advice = match self.peek(0) {
            Token::Symbol("-") => "to subtract, write `+= -(...)`",
            _ => "Antares's custom reducers are not supported; in Rust, `te::reduce` takes a combiner",
        };
        Err(self.unexpected("one of `=` `+=` `*=` `>=` `<=` `&=` `|=` `=.` `+=.` `*=.` `>=.` `<=.`").help(advice))
    }

    fn axis_names(&self, indices: &[NodeId]) -> Result<Vec<Name>> {
        let mut names = Vec::new();
        for &index in indices {
            let Some(name) = self.syntax.name(index) else {
                let error = Error::invalid("an index on the left must be the name of an axis");
                return Err(error.help("to scatter, write `=.`").with_span(self.syntax.nodes[index].span.clone()));
            };
            names.push(name.clone());
        }
        Ok(names)
    }

    /// `AXIS in extent`.
    fn extent(&mut self) -> Result<(Name, Expression)> {
        let axis = self.name()?;
        if self.peek(0) != Token::Name("in") {
            return Err(self.unexpected("`in`"));
        }
        self.next += 1;
        Ok((axis, self.expression()?))
    }
}
