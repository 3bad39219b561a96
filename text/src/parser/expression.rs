//! The grammar of expressions, by precedence climbing. The symbols bind as Python's do.

use tenweft_abi::{Error, Result};
use tenweft_te::Expr;

use super::{Parser, named_constant};
use crate::lexer::Token;
use crate::syntax::{Argument, Expression, Name, NodeId, NodeKind};

/// The parser recurses once for each level of nesting.
pub(crate) const MAX_DEPTH: usize = 200;

/// How tightly a symbol binds, from the loosest to the tightest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Loosest,
    Comparison,
    Or,
    Xor,
    And,
    Shift,
    Sum,
    Product,
    Unary,
    Power,
}

/// The precedence of a symbol between two operands, and the operator that the symbol calls.
fn binary_operator(symbol: &str) -> Option<(Precedence, &'static str)> {
    Some(match symbol {
        "<" => (Precedence::Comparison, "less"),
        "<=" => (Precedence::Comparison, "less_equal"),
        ">" => (Precedence::Comparison, "greater"),
        ">=" => (Precedence::Comparison, "greater_equal"),
        "==" => (Precedence::Comparison, "equal"),
        "!=" => (Precedence::Comparison, "not_equal"),
        "|" => (Precedence::Or, "bitwise_or"),
        "^" => (Precedence::Xor, "bitwise_xor"),
        "&" => (Precedence::And, "bitwise_and"),
        "<<" => (Precedence::Shift, "left_shift"),
        ">>" => (Precedence::Shift, "right_shift"),
        "+" => (Precedence::Sum, "add"),
        "-" => (Precedence::Sum, "subtract"),
        "*" => (Precedence::Product, "multiply"),
        "/" => (Precedence::Product, "divide"),
        "//" => (Precedence::Product, "floor_divide"),
        "%" => (Precedence::Product, "floor_mod"),
        "@" => (Precedence::Product, "matmul"),
        "**" => (Precedence::Power, "power"),
        _ => return None,
    })
}

impl Parser<'_> {
    /// An expression that is not part of another.
    pub(super) fn expression(&mut self) -> Result<Expression> {
        let first_node = self.syntax.nodes.len();
        let root = self.binary(Precedence::Loosest)?;
        Ok(first_node..root + 1)
    }

    /// What follows `=` or `return`: an expression, or several between commas, which make a list.
    pub(super) fn expressions(&mut self) -> Result<Expression> {
        let start = self.span().start;
        let first = self.expression()?;
        let mut roots = vec![first.end - 1];
        while self.eat(",") {
            roots.push(self.expression()?.end - 1);
        }
        if roots.len() == 1 {
            return Ok(first);
        }
        Ok(first.start..self.push(NodeKind::List(roots), start) + 1)
    }

    /// An expression between brackets or commas.
    fn inner_expression(&mut self) -> Result<NodeId> {
        self.nested(Precedence::Loosest)
    }

    /// [`Self::binary`], one level deeper.
    fn nested(&mut self, enclosing: Precedence) -> Result<NodeId> {
        if self.depth == MAX_DEPTH {
            return Err(self.too_deep());
        }
        self.depth += 1;
        let node = self.binary(enclosing);
        self.depth -= 1;
        node
    }

    /// An expression whose symbols all bind more tightly than the `enclosing` one.
    fn binary(&mut self, enclosing: Precedence) -> Result<NodeId> {
        let start = self.span().start;
        let mut left = self.unary()?;
        let mut has_compared = false;
        while let Token::Symbol(symbol) = self.peek(0)
            && let Some((precedence, operator)) = binary_operator(symbol)
            && precedence > enclosing
        {
            if precedence == Precedence::Comparison {
                if has_compared {
                    let error = Error::invalid("comparisons do not chain").help("write `(a < b) & (b < c)`");
                    return Err(error.with_span(self.span()));
                }
                has_compared = true;
            }
            self.next += 1;
            // A power groups to the right, and its exponent may have a sign.
            let right = if precedence == Precedence::Power {
                self.nested(Precedence::Unary)?
            } else {
                self.binary(precedence)?
            };
            left = self.push(NodeKind::Symbol(operator, vec![left, right]), start);
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<NodeId> {
        let start = self.span().start;
        let operator = if self.eat("-") {
            "negative"
        } else if self.eat("~") {
            "bitwise_not"
        } else if self.eat("+") {
            return self.nested(Precedence::Unary);
        } else {
            return self.with_suffixes();
        };
        let operand = self.nested(Precedence::Unary)?;
        Ok(self.push(NodeKind::Symbol(operator, vec![operand]), start))
    }

    /// A primary expression, and the methods, attributes and subscripts that follow it.
    ///
    /// No statement starts with a bracket or a point, so these never take the start of the next statement.
    fn with_suffixes(&mut self) -> Result<NodeId> {
        let start = self.span().start;
        let first_node = self.syntax.nodes.len();
        let mut node = self.primary()?;
        let mut subscript_count = 0;
        loop {
            let kind = if self.eat(".") {
                let name = self.name()?;
                if self.eat("(") {
                    NodeKind::Method(node, name, self.arguments()?)
                } else {
                    NodeKind::Attribute(node, name)
                }
            } else if let Some(number) = self.numbered_member() {
                NodeKind::Attribute(node, number)
            } else if self.eat("[") {
                // An index statement looks at the whole base of each subscript, so a longer chain would be slow.
                subscript_count += 1;
                if subscript_count > MAX_DEPTH {
                    return Err(self.too_deep());
                }
                NodeKind::Subscript(first_node..node + 1, self.until("]", Self::subscript)?)
            } else {
                return Ok(node);
            };
            node = self.push(kind, start);
        }
    }

    /// Consumes the `.0` of `h.0.weight`, which the lexer took for a number.
    fn numbered_member(&mut self) -> Option<Name> {
        let span = self.span();
        let digits = self.text[span.clone()].strip_prefix('.')?;
        if !matches!(self.peek(0), Token::Number(_)) || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        self.next += 1;
        Some(Name { text: digits.to_owned(), span })
    }

    /// What stands between two commas in the brackets after a value: an expression, `start:end:step`, or `...`.
    pub(super) fn subscript(&mut self) -> Result<NodeId> {
        let start = self.span().start;
        if self.eat("...") {
            return Ok(self.push(NodeKind::Ellipsis, start));
        }
        let mut first = None;
        if !self.eat(":") {
            let index = self.inner_expression()?;
            if !self.eat(":") {
                return self.unless_tuple(index);
            }
            first = Some(index);
        }
        let end = self.bound()?;
        let step = if self.eat(":") { self.bound()? } else { None };
        Ok(self.push(NodeKind::Slice([first, end, step]), start))
    }

    /// The end or the step of a slice, unless it is left out.
    fn bound(&mut self) -> Result<Option<NodeId>> {
        if matches!(self.peek(0), Token::Symbol(":" | "," | "]")) {
            Ok(None)
        } else {
            self.inner_expression().map(Some)
        }
    }

    /// Python takes `x[(0, 1)]` for `x[0, 1]`. Here a tuple is a list, so it would silently pick two rows.
    fn unless_tuple(&self, index: NodeId) -> Result<NodeId> {
        let node = &self.syntax.nodes[index];
        if matches!(node.kind, NodeKind::List(_)) && self.text[node.span.clone()].starts_with('(') {
            let error = Error::invalid("a tuple cannot be an index").with_span(node.span.clone());
            return Err(error.help("write `x[0, 1]` for one element, or `x[[0, 1]]` for two rows"));
        }
        Ok(index)
    }

    fn too_deep(&self) -> Error {
        Error::invalid(format!("an expression may not be nested more than {MAX_DEPTH} deep")).with_span(self.span())
    }

    /// A literal, a list, an expression in parentheses, a call, a read or a name.
    fn primary(&mut self) -> Result<NodeId> {
        let start = self.span().start;
        let kind = if let Some(literal) = literal(self.peek(0)) {
            self.next += 1;
            literal
        } else if self.eat("[") {
            NodeKind::List(self.until("]", Self::inner_expression)?)
        } else if self.eat("(") {
            let first = self.inner_expression()?;
            if !self.eat(",") {
                self.expect(")")?;
                return Ok(first);
            }
            let mut elements = vec![first];
            elements.extend(self.until(")", Self::inner_expression)?);
            NodeKind::List(elements)
        } else {
            let name = self.name().map_err(|_| self.unexpected("an expression"))?;
            if self.eat("(") {
                NodeKind::Call(name, self.arguments()?)
            } else if self.eat("[") {
                NodeKind::Read(name, self.until("]", Self::subscript)?)
            } else {
                NodeKind::Name(name)
            }
        };
        Ok(self.push(kind, start))
    }

    /// The arguments of a call, after its opening parenthesis.
    fn arguments(&mut self) -> Result<Vec<Argument>> {
        let mut has_keywords = false;
        self.until(")", |parser| {
            let mut keyword = None;
            if parser.peek(1) == Token::Symbol("=") {
                keyword = Some(parser.name()?);
                parser.expect("=")?;
                has_keywords = true;
            } else if has_keywords {
                return Err(parser.unexpected("`name=`, since an earlier argument has one"));
            }
            Ok(Argument { keyword, value: parser.inner_expression()? })
        })
    }
}

fn literal(token: Token<'_>) -> Option<NodeKind> {
    match token {
        Token::Number(value) => Some(NodeKind::Literal(Expr::literal(value))),
        Token::Text(text) => Some(NodeKind::Text(text.to_owned())),
        Token::Name(name) => named_constant(name),
        _ => None,
    }
}
