//! Parses tokens into statements. Line ends mean nothing: a statement ends where its expression cannot go on.

use tenweft_abi::{Error, Result, Scalar};

use super::lexer::{Token, tokens};
use super::syntax::{
    Argument, Declaration, Expression, IndexStatement, Name, Node, NodeId, NodeKind, Span, Statement, Syntax,
};

/// The parser recurses once for each level.
const MAX_DEPTH: usize = 200;
const COMPARISON: u8 = 1;
const UNARY: u8 = 8;

/// The precedence of a symbol between two operands, as in Python, and the operator that it calls.
fn binary(symbol: &str) -> Option<(u8, &'static str)> {
    Some(match symbol {
        "<" => (COMPARISON, "less"),
        "<=" => (COMPARISON, "less_equal"),
        ">" => (COMPARISON, "greater"),
        ">=" => (COMPARISON, "greater_equal"),
        "==" => (COMPARISON, "equal"),
        "!=" => (COMPARISON, "not_equal"),
        "|" => (2, "bitwise_or"),
        "^" => (3, "bitwise_xor"),
        "&" => (4, "bitwise_and"),
        "<<" => (5, "left_shift"),
        ">>" => (5, "right_shift"),
        "+" => (6, "add"),
        "-" => (6, "subtract"),
        "*" => (7, "multiply"),
        "/" => (7, "divide"),
        "//" => (7, "floor_divide"),
        "%" => (7, "floor_mod"),
        "@" => (7, "matmul"),
        "**" => (UNARY + 1, "power"),
        _ => return None,
    })
}

fn constant(name: &str) -> Option<NodeKind> {
    Some(match name {
        "true" | "True" => NodeKind::Literal(true.into()),
        "false" | "False" => NodeKind::Literal(false.into()),
        "inf" => NodeKind::Literal(f64::INFINITY.into()),
        "nan" => NodeKind::Literal(f64::NAN.into()),
        "none" | "None" => NodeKind::None,
        _ => return None,
    })
}

/// What to write for one of Python's keywords, which are ordinary names here.
fn instead_of(token: Token<'_>) -> Option<&'static str> {
    Some(match token {
        Token::Name("and") => "`(a) & (b)`, or `logical_and(a, b)`",
        Token::Name("or") => "`(a) | (b)`, or `logical_or(a, b)`",
        Token::Name("not") => "`logical_not(a)`",
        Token::Name("if") => "`where(condition, a, b)`",
        _ => return None,
    })
}

pub(super) fn parse(text: &str) -> Result<Syntax> {
    let mut parser = Parser {
        text,
        tokens: tokens(text)?,
        next: 0,
        depth: 0,
        syntax: Syntax { nodes: Vec::new(), statements: Vec::new() },
    };
    while parser.peek(0) != Token::End {
        if !parser.eat(";") {
            parser.statement()?;
        }
    }
    Ok(parser.syntax)
}

struct Parser<'a> {
    text: &'a str,
    tokens: Vec<(Token<'a>, Span)>,
    next: usize,
    depth: usize,
    syntax: Syntax,
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> Token<'a> {
        self.tokens.get(self.next + ahead).map_or(Token::End, |(token, _)| *token)
    }

    fn span(&self) -> Span {
        self.tokens[self.next].1.clone()
    }

    fn eat(&mut self, symbol: &'static str) -> bool {
        let found = self.peek(0) == Token::Symbol(symbol);
        self.next += usize::from(found);
        found
    }

    fn unexpected(&self, expected: &str) -> Error {
        // Taken for a name, a keyword is noticed up to two tokens late.
        let mut recent = self.tokens[..=self.next].iter().rev().take(3);
        if let Some((fix, span)) = recent.find_map(|(token, span)| Some((instead_of(*token)?, span.clone()))) {
            let error = Error::invalid(format!("Python's `{}` is not part of the language", &self.text[span.clone()]));
            return error.help(format!("write {fix}")).with_span(span);
        }
        let found = if self.peek(0) == Token::End {
            "the end of the program".to_owned()
        } else {
            format!("`{}`", &self.text[self.span()])
        };
        let error = Error::invalid(format!("expected {expected}, but found {found}")).with_span(self.span());
        if self.peek(0) == Token::Symbol(":") {
            error.help("to slice, use `strided_slice` or an index statement")
        } else {
            error
        }
    }

    fn expect(&mut self, symbol: &'static str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.unexpected(&format!("`{symbol}`"))) }
    }

    fn name(&mut self) -> Result<Name> {
        match self.peek(0) {
            Token::Name(text) if constant(text).is_none() => {
                let span = self.span();
                self.next += 1;
                Ok(Name { text: text.to_owned(), span })
            }
            _ => Err(self.unexpected("a name")),
        }
    }

    /// One or more items between commas.
    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") && matches!(self.peek(0), Token::Name(_)) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Items between commas, up to and including `closing`.
    fn until<T>(&mut self, closing: &'static str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(closing) {
            items.push(item(self)?);
            if !self.eat(",") && self.peek(0) != Token::Symbol(closing) {
                return Err(self.unexpected(&format!("`,` or `{closing}`")));
            }
        }
        Ok(items)
    }

    fn statement(&mut self) -> Result<()> {
        let statements = match (self.peek(0), self.peek(1)) {
            (Token::Name(_), Token::Symbol("[")) => vec![Statement::Index(self.index_statement()?)],
            (Token::Name(keyword @ ("input" | "param" | "output")), next)
                if !matches!(next, Token::Symbol("=" | ",")) =>
            {
                self.next += 1;
                if keyword == "output" {
                    vec![Statement::Output(self.separated(Self::name)?)]
                } else {
                    self.separated(|parser| parser.declaration(keyword == "param"))?
                }
            }
            (Token::Name(first), _) => {
                let names = self.separated(Self::name)?;
                self.expect("=").map_err(|error| error.suggest(first, ["input", "param", "output"]))?;
                vec![Statement::Operator(names, self.expression()?)]
            }
            _ => return Err(self.unexpected("a statement")),
        };
        self.syntax.statements.extend(statements);
        Ok(())
    }

    fn declaration(&mut self, is_param: bool) -> Result<Statement> {
        let (name, mut declared) = (self.name()?, None);
        if self.eat(":") {
            let dtype = self.name()?;
            self.expect("[")?;
            declared = Some((dtype, self.until("]", Self::expression)?));
        }
        Ok(Statement::Declaration(Declaration { name, is_param, declared }))
    }

    fn index_statement(&mut self) -> Result<IndexStatement> {
        let (first, start, name) = (self.syntax.nodes.len(), self.span().start, self.name()?);
        self.expect("[")?;
        let indices = self.until("]", |parser| parser.nested(0))?;
        let left = first..self.push(NodeKind::Read(name.clone(), indices.clone()), start) + 1;
        let Some(symbol) = ["=", "+=", "*=", ">=", "<=", "&=", "|="].into_iter().find(|symbol| self.eat(symbol)) else {
            let error = self.unexpected("one of `=` `+=` `*=` `>=` `<=` `&=` `|=` `=.` `+=.`");
            return Err(error.help(if matches!(self.peek(0), Token::Symbol("-" | "-=")) {
                "to subtract, write `+= -(...)`"
            } else {
                "Antares's custom reducers are not supported; in Rust, `te::reduce` takes a combiner"
            }));
        };
        let target = (matches!(symbol, "=" | "+=") && self.eat(".")).then_some(left);
        if symbol != "=" {
            self.eat("!");
        }
        let axis = |&index: &NodeId| {
            let error =
                Error::invalid("an index on the left must be the name of an axis").help("to scatter, write `=.`");
            self.syntax.name(index).cloned().ok_or(error.with_span(self.syntax.nodes[index].span.clone()))
        };
        let axes = indices.iter().filter(|_| target.is_none()).map(axis).collect::<Result<_>>()?;
        let (value, mut extents) = (self.expression()?, Vec::new());
        if matches!((self.peek(0), self.peek(1)), (Token::Name("where"), Token::Name(_))) {
            self.next += 1;
            extents = self.separated(|parser| {
                let axis = parser.name()?;
                if parser.peek(0) != Token::Name("in") {
                    return Err(parser.unexpected("`in`"));
                }
                parser.next += 1;
                Ok((axis, parser.expression()?))
            })?;
        }
        Ok(IndexStatement { name, axes, target, symbol, value, extents })
    }

    fn expression(&mut self) -> Result<Expression> {
        let first = self.syntax.nodes.len();
        Ok(first..self.operand(0)? + 1)
    }

    fn push(&mut self, kind: NodeKind, start: usize) -> NodeId {
        self.syntax.nodes.push(Node { kind, span: start..self.tokens[self.next - 1].1.end });
        self.syntax.nodes.len() - 1
    }

    fn nested(&mut self, precedence: u8) -> Result<NodeId> {
        if self.depth == MAX_DEPTH {
            return Err(Error::invalid(format!("an expression may not be nested more than {MAX_DEPTH} deep"))
                .with_span(self.span()));
        }
        self.depth += 1;
        let node = self.operand(precedence);
        self.depth -= 1;
        node
    }

    /// An expression whose symbols all bind more tightly than `precedence`.
    fn operand(&mut self, precedence: u8) -> Result<NodeId> {
        let start = self.span().start;
        let mut left = match [("-", "negative"), ("~", "bitwise_not")].into_iter().find(|(symbol, _)| self.eat(symbol))
        {
            Some((_, operator)) => {
                let operand = self.nested(UNARY)?;
                self.push(NodeKind::Symbol(operator, vec![operand]), start)
            }
            None if self.eat("+") => self.nested(UNARY)?,
            None => self.postfix()?,
        };
        let mut has_compared = false;
        while let Token::Symbol(symbol) = self.peek(0)
            && let Some((own, operator)) = binary(symbol).filter(|&(own, _)| own > precedence)
        {
            if own == COMPARISON && std::mem::replace(&mut has_compared, true) {
                return Err(Error::invalid("comparisons do not chain")
                    .help("write `(a < b) & (b < c)`")
                    .with_span(self.span()));
            }
            self.next += 1;
            let right = if own > UNARY { self.nested(UNARY)? } else { self.operand(own)? };
            left = self.push(NodeKind::Symbol(operator, vec![left, right]), start);
        }
        Ok(left)
    }

    fn postfix(&mut self) -> Result<NodeId> {
        let start = self.span().start;
        let mut node = self.primary(start)?;
        while self.eat(".") {
            let method = self.name()?;
            self.expect("(")
                .map_err(|error| if method.text == "T" { error.help("write `transpose(x)`") } else { error })?;
            let arguments = self.arguments()?;
            node = self.push(NodeKind::Method(node, method, arguments), start);
        }
        Ok(node)
    }

    fn primary(&mut self, start: usize) -> Result<NodeId> {
        let single = match self.peek(0) {
            Token::Number(Scalar::Int(value)) => Some(NodeKind::Literal(value.into())),
            Token::Number(Scalar::Float(value)) => Some(NodeKind::Literal(value.into())),
            Token::Text(text) => Some(NodeKind::Text(text.to_owned())),
            Token::Name(name) => constant(name),
            _ => None,
        };
        let kind = if let Some(kind) = single {
            self.next += 1;
            kind
        } else if self.eat("[") {
            NodeKind::List(self.until("]", |parser| parser.nested(0))?)
        } else if self.eat("(") {
            let first = self.nested(0)?;
            if !self.eat(",") {
                return self.expect(")").map(|()| first);
            }
            NodeKind::List([vec![first], self.until(")", |parser| parser.nested(0))?].concat())
        } else {
            let name = self.name().map_err(|_| self.unexpected("an expression"))?;
            if self.eat("(") {
                NodeKind::Call(name, self.arguments()?)
            } else if self.eat("[") {
                NodeKind::Read(name, self.until("]", |parser| parser.nested(0))?)
            } else {
                NodeKind::Name(name)
            }
        };
        Ok(self.push(kind, start))
    }

    fn arguments(&mut self) -> Result<Vec<Argument>> {
        let mut has_keywords = false;
        self.until(")", |parser| {
            let keyword = if parser.peek(1) == Token::Symbol("=") { Some(parser.name()?) } else { None };
            if has_keywords && keyword.is_none() {
                return Err(parser.unexpected("`name=`, since an earlier argument has one"));
            }
            has_keywords = keyword.is_some() && parser.eat("=");
            Ok(Argument { keyword, value: parser.nested(0)? })
        })
    }
}
