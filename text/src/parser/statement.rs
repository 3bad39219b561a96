//! The grammar of statements.
//!
//! ```text
//! ("input" | "param") NAME [":" type], ...          where a type is [DTYPE] "[" sizes "]", or "size"
//! "param" (NAME "." "*" | member ":" type), ...
//! "output" NAME, ...
//! ["const"] NAME, ... "=" expression, ...
//! NAME "[" indices "]" SYMBOL expression ["where" NAME "in" expression, ...]
//! ```

use tenweft_abi::{Error, Result};

use super::Parser;
use crate::lexer::Token;
use crate::syntax::{Declaration, Expression, IndexStatement, Name, NodeId, NodeKind, Role, StatedType, Statement};

const KEYWORDS: [&str; 3] = ["input", "param", "output"];
const ASSIGNMENT_SYMBOLS: [&str; 7] = ["=", "+=", "*=", ">=", "<=", "&=", "|="];

impl Parser<'_> {
    /// Parses one statement, and adds what it says to `statements`.
    pub(super) fn statement(&mut self, statements: &mut Vec<Statement>) -> Result<()> {
        let Token::Name(first) = self.peek(0) else { return Err(self.unexpected("a statement")) };
        // A tensor may be called `input`, as in `input = relu(x)`.
        let is_assigned = matches!(self.peek(1), Token::Symbol("=" | ","));
        match (first, self.peek(1)) {
            (_, Token::Symbol("[")) => statements.push(Statement::Index(self.index_statement()?)),
            ("def", Token::Name(_)) => self.function()?,
            ("for", Token::Name(_)) => statements.push(self.repeated()?),
            ("const", Token::Name(_)) => statements.push(self.constant()?),
            ("output", _) if !is_assigned => {
                self.refuse_in_braces()?;
                self.next += 1;
                statements.push(Statement::Output(self.separated(Self::name)?));
            }
            ("input" | "param", _) if !is_assigned => {
                let role = if first == "param" { Role::Param } else { Role::Input };
                self.next += 1;
                statements.extend(self.separated(|parser| parser.declaration(role))?);
            }
            _ => {
                let names = self.separated(Self::name)?;
                self.expect("=").map_err(|error| error.suggest(first, KEYWORDS))?;
                statements.push(Statement::Operator(names, self.expressions()?));
            }
        }
        Ok(())
    }

    fn constant(&mut self) -> Result<Statement> {
        self.next += 1;
        let names = self.separated(Self::name)?;
        self.expect("=")?;
        if self.open_braces == 0 {
            self.syntax.constants.extend(names.iter().map(|name| name.text.clone()));
        }
        Ok(Statement::Constant(names, self.expressions()?))
    }

    fn declaration(&mut self, role: Role) -> Result<Statement> {
        let is_group = self.peek(1) == Token::Symbol(".") && self.peek(2) == Token::Symbol("*");
        let is_member = !is_group && matches!(self.peek(1), Token::Symbol("." | "[") | Token::Number(_));
        if (is_group || is_member) && role == Role::Input {
            let error = Error::invalid("only params come in groups").with_span(self.span());
            return Err(error.help("write `param h.*`, or spell an input that is stored as `a.b` as `a_b`"));
        }
        if is_member {
            let path = self.expression()?;
            self.expect(":").map_err(|error| error.help("declare the whole group, as in `param h.*`"))?;
            return Ok(Statement::Member(path, self.stated_type()?));
        }
        self.refuse_in_braces()?;
        let name = self.name()?;
        if is_group {
            self.next += 2;
            return Ok(Statement::Declaration(Declaration { name, role: Role::Group, stated_type: None }));
        }
        let is_size = self.peek(0) == Token::Symbol(":") && self.peek(1) == Token::Name("size");
        if is_size && role == Role::Input {
            self.next += 2;
            return Ok(Statement::Declaration(Declaration { name, role: Role::Size, stated_type: None }));
        }
        let stated_type = if self.eat(":") { Some(self.stated_type()?) } else { None };
        Ok(Statement::Declaration(Declaration { name, role, stated_type }))
    }

    fn stated_type(&mut self) -> Result<StatedType> {
        let dtype = if self.peek(0) == Token::Symbol("[") { None } else { Some(self.name()?) };
        self.expect("[")?;
        Ok(StatedType { dtype, sizes: self.until("]", Self::expression)? })
    }

    fn index_statement(&mut self) -> Result<IndexStatement> {
        let first_node = self.syntax.nodes.len();
        let name = self.name()?;
        self.expect("[")?;
        let indices = self.until("]", Self::subscript)?;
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
            extents = self.separated(Self::name_in_expression)?;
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

    /// `NAME in expression`: an axis with its extent, or the variable of a loop with its list.
    pub(super) fn name_in_expression(&mut self) -> Result<(Name, Expression)> {
        let name = self.name()?;
        if self.peek(0) != Token::Name("in") {
            return Err(self.unexpected("`in`"));
        }
        self.next += 1;
        Ok((name, self.expression()?))
    }
}
