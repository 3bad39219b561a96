//! A parsed program. Expressions are stored flat, each node after its children, so that no walk recurses.

use std::ops::Range;

use tenweft_abi::Error;
use tenweft_te::Expr;

/// Bytes of the program's text.
pub(super) type Span = Range<usize>;
/// A position in [`Syntax::nodes`].
pub(super) type NodeId = usize;
/// The nodes of one expression. The last is its root.
pub(super) type Expression = Range<NodeId>;

#[derive(Clone)]
pub(super) struct Name {
    pub text: String,
    pub span: Span,
}

impl Name {
    /// An error that points at the name, and starts with it.
    pub fn fault(&self, what: impl std::fmt::Display) -> Error {
        Error::invalid(format!("`{}` {what}", self.text)).with_span(self.span.clone())
    }
}

pub(super) struct Argument {
    pub keyword: Option<Name>,
    pub value: NodeId,
}

pub(super) enum NodeKind {
    Literal(Expr),
    Text(String),
    None,
    Name(Name),
    List(Vec<NodeId>),
    /// `a + b` or `-a`, by the name of the operator that it calls.
    Symbol(&'static str, Vec<NodeId>),
    Call(Name, Vec<Argument>),
    Method(NodeId, Name, Vec<Argument>),
    Read(Name, Vec<NodeId>),
}

pub(super) struct Node {
    pub kind: NodeKind,
    pub span: Span,
}

pub(super) struct Declaration {
    pub name: Name,
    pub is_param: bool,
    /// The dtype and the sizes.
    pub declared: Option<(Name, Vec<Expression>)>,
}

/// `name[axes] symbol value where extents`.
pub(super) struct IndexStatement {
    pub name: Name,
    /// The axes of the result. A scatter has none.
    pub axes: Vec<Name>,
    /// For a scatter, the left side as a read.
    pub target: Option<Expression>,
    pub symbol: &'static str,
    pub value: Expression,
    pub extents: Vec<(Name, Expression)>,
}

impl IndexStatement {
    /// Whether every axis must be on the left.
    pub fn is_map(&self) -> bool {
        self.symbol == "=" && self.target.is_none()
    }

    /// The nodes that axes are found in.
    pub fn nodes(&self) -> Range<NodeId> {
        self.target.as_ref().unwrap_or(&self.value).start..self.value.end
    }
}

pub(super) enum Statement {
    Declaration(Declaration),
    Output(Vec<Name>),
    Operator(Vec<Name>, Expression),
    Index(IndexStatement),
}

impl Statement {
    pub fn is_scatter(&self) -> bool {
        matches!(self, Self::Index(IndexStatement { target: Some(_), .. }))
    }

    pub fn defines(&self) -> &[Name] {
        match self {
            Self::Operator(names, _) => names,
            Self::Index(statement) => std::slice::from_ref(&statement.name),
            Self::Declaration(_) | Self::Output(_) => &[],
        }
    }
}

pub(super) struct Syntax {
    pub nodes: Vec<Node>,
    pub statements: Vec<Statement>,
}

impl Syntax {
    pub fn name(&self, id: NodeId) -> Option<&Name> {
        if let NodeKind::Name(name) = &self.nodes[id].kind { Some(name) } else { None }
    }

    pub fn mentions(&self, text: &str) -> bool {
        let is_read =
            |node: &Node| matches!(&node.kind, NodeKind::Name(name) | NodeKind::Read(name, _) if name.text == text);
        let is_listed = |statement: &Statement| match statement {
            Statement::Declaration(declaration) => declaration.name.text == text,
            Statement::Output(names) => names.iter().any(|name| name.text == text),
            _ => false,
        };
        self.nodes.iter().any(is_read) || self.statements.iter().any(is_listed)
    }
}
