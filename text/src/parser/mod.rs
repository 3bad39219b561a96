//! Parses tokens by recursive descent. Line ends mean nothing: a statement ends where its expression cannot go on.
//!
//! This file has the steps that all rules share. The grammar is in `statement`, `blocks` and `expression`.
//!
//! No word is reserved for a statement. `def`, `for` and `const` start one only before another name, where an ordinary
//! name could not stand.

mod blocks;
mod expression;
mod statement;

use tenweft_abi::{Error, Result};

pub(crate) use expression::MAX_DEPTH;

use crate::lexer::{Token, tokens};
use crate::syntax::{Name, Node, NodeId, NodeKind, Span, Syntax};

pub(crate) fn parse(text: &str) -> Result<Syntax> {
    let mut parser =
        Parser { text, tokens: tokens(text)?, next: 0, depth: 0, open_braces: 0, syntax: Syntax::default() };
    let mut statements = Vec::new();
    while parser.peek(0) != Token::End {
        if !parser.eat(";") {
            parser.statement(&mut statements)?;
        }
    }
    Ok(Syntax { statements, ..parser.syntax })
}

struct Parser<'a> {
    text: &'a str,
    tokens: Vec<(Token<'a>, Span)>,
    /// The position of the first token that has not been consumed.
    next: usize,
    /// How many expressions enclose the one that is being parsed.
    depth: usize,
    /// How many functions and loops enclose the statement that is being parsed.
    open_braces: usize,
    syntax: Syntax,
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> Token<'a> {
        self.tokens.get(self.next + ahead).map_or(Token::End, |(token, _)| *token)
    }

    /// The span of the next token.
    fn span(&self) -> Span {
        self.tokens[self.next].1.clone()
    }

    /// Consumes the next token if it is `symbol`, and says whether it was.
    fn eat(&mut self, symbol: &'static str) -> bool {
        let is_next = self.peek(0) == Token::Symbol(symbol);
        if is_next {
            self.next += 1;
        }
        is_next
    }

    fn expect(&mut self, symbol: &'static str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.unexpected(&format!("`{symbol}`"))) }
    }

    fn name(&mut self) -> Result<Name> {
        match self.peek(0) {
            Token::Name(text) if named_constant(text).is_none() => {
                let span = self.span();
                self.next += 1;
                Ok(Name { text: text.to_owned(), span })
            }
            _ => Err(self.unexpected("a name")),
        }
    }

    /// One or more elements between commas, each of which starts with a name.
    fn separated<T>(&mut self, mut element: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut elements = vec![element(self)?];
        while self.eat(",") && matches!(self.peek(0), Token::Name(_)) {
            elements.push(element(self)?);
        }
        Ok(elements)
    }

    /// Any number of elements between commas, and then the symbol `closing`.
    fn until<T>(&mut self, closing: &'static str, mut element: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut elements = Vec::new();
        while !self.eat(closing) {
            elements.push(element(self)?);
            if !self.eat(",") && self.peek(0) != Token::Symbol(closing) {
                return Err(self.unexpected(&format!("`,` or `{closing}`")));
            }
        }
        Ok(elements)
    }

    /// Adds a node that spans from the byte `start` to the last consumed token.
    fn push(&mut self, kind: NodeKind, start: usize) -> NodeId {
        let end = self.tokens[self.next - 1].1.end;
        self.syntax.nodes.push(Node { kind, span: start..end });
        self.syntax.nodes.len() - 1
    }

    /// The error for a next token that is not the `expected` one.
    fn unexpected(&self, expected: &str) -> Error {
        // A keyword of Python's is taken for a name, so it is noticed up to two tokens late.
        for (token, span) in self.tokens[..=self.next].iter().rev().take(3) {
            if let Some(replacement) = instead_of_keyword(*token) {
                let keyword = &self.text[span.clone()];
                let error = Error::invalid(format!("Python's `{keyword}` is not part of the language"));
                return error.help(format!("write {replacement}")).with_span(span.clone());
            }
        }
        let found = match self.peek(0) {
            Token::End => "the end of the program".to_owned(),
            _ => format!("`{}`", &self.text[self.span()]),
        };
        Error::invalid(format!("expected {expected}, but found {found}")).with_span(self.span())
    }
}

fn named_constant(name: &str) -> Option<NodeKind> {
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
fn instead_of_keyword(token: Token<'_>) -> Option<&'static str> {
    Some(match token {
        Token::Name("and") => "`(a) & (b)`, or `logical_and(a, b)`",
        Token::Name("or") => "`(a) | (b)`, or `logical_or(a, b)`",
        Token::Name("not") => "`logical_not(a)`",
        Token::Name("if") => "`where(condition, a, b)`",
        _ => return None,
    })
}
