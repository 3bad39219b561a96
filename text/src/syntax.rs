//! A parsed program. Expressions are stored flat, each node after its children, so that no walk recurses.

use std::fmt::Display;
use std::ops::Range;

use rustc_hash::FxHashSet;
use tenweft_abi::Error;
use tenweft_te::Expr;

/// A range of bytes in the program's text.
pub(crate) type Span = Range<usize>;
/// A position in [`Syntax::nodes`].
pub(crate) type NodeId = usize;
/// The nodes of one expression. The last is its root.
pub(crate) type Expression = Range<NodeId>;

pub(crate) struct Syntax {
    pub nodes: Vec<Node>,
    pub statements: Vec<Statement>,
}

pub(crate) enum Statement {
    /// `input x: f32[B, 784]`, or `param w`.
    Declaration(Declaration),
    /// `output y, z`.
    Output(Vec<Name>),
    /// `a, b = split(x, 2)`.
    Operator(Vec<Name>, Expression),
    /// `y[I] += x[I, K]`.
    Index(IndexStatement),
}

pub(crate) struct Declaration {
    pub name: Name,
    pub is_param: bool,
    pub stated_type: Option<StatedType>,
}

/// `f32[B, 784]`.
pub(crate) struct StatedType {
    pub dtype: Name,
    pub sizes: Vec<Expression>,
}

/// `name[axes] symbol value where extents`.
pub(crate) struct IndexStatement {
    pub name: Name,
    /// The axes of the result. A scatter has none.
    pub axes: Vec<Name>,
    /// The left side of a scatter, as a read.
    pub scatter_target: Option<Expression>,
    /// `=`, or the symbol of a reduction such as `+=`.
    pub symbol: &'static str,
    pub value: Expression,
    /// The axes that `where` gives an extent.
    pub extents: Vec<(Name, Expression)>,
}

pub(crate) struct Node {
    pub kind: NodeKind,
    pub span: Span,
}

pub(crate) enum NodeKind {
    Literal(Expr),
    Text(String),
    None,
    Name(Name),
    List(Vec<NodeId>),
    /// `a + b` or `-a`, by the name of the operator that the symbol calls.
    Symbol(&'static str, Vec<NodeId>),
    /// `name(arguments)`.
    Call(Name, Vec<Argument>),
    /// `receiver.name(arguments)`.
    Method(NodeId, Name, Vec<Argument>),
    /// `name[indices]`.
    Read(Name, Vec<NodeId>),
}

pub(crate) struct Argument {
    pub keyword: Option<Name>,
    pub value: NodeId,
}

#[derive(Clone)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

impl Name {
    /// An error that points at the name, and whose message starts with the name.
    pub fn fault(&self, complaint: impl Display) -> Error {
        Error::invalid(format!("`{}` {complaint}", self.text)).with_span(self.span.clone())
    }
}

impl IndexStatement {
    /// Whether the statement neither reduces nor scatters, so that every axis must be on the left.
    pub fn is_map(&self) -> bool {
        self.symbol == "=" && self.scatter_target.is_none()
    }

    /// The nodes in which the statement's axes are found.
    pub fn nodes(&self) -> Range<NodeId> {
        self.scatter_target.as_ref().unwrap_or(&self.value).start..self.value.end
    }
}

impl Statement {
    /// A scatter gives a new value to a name that already has one.
    pub fn is_scatter(&self) -> bool {
        matches!(self, Self::Index(IndexStatement { scatter_target: Some(_), .. }))
    }

    /// The names on the statement's left side.
    pub fn assigned_names(&self) -> &[Name] {
        match self {
            Self::Operator(names, _) => names,
            Self::Index(statement) => std::slice::from_ref(&statement.name),
            Self::Declaration(_) | Self::Output(_) => &[],
        }
    }
}

impl Syntax {
    /// The node's name, if the node is nothing but a name.
    pub fn name(&self, id: NodeId) -> Option<&Name> {
        match &self.nodes[id].kind {
            NodeKind::Name(name) => Some(name),
            _ => None,
        }
    }

    pub fn span(&self, expression: &Expression) -> Span {
        self.nodes[expression.end - 1].span.clone()
    }

    pub fn declarations(&self) -> impl Iterator<Item = &Declaration> {
        self.statements.iter().filter_map(|statement| match statement {
            Statement::Declaration(declaration) => Some(declaration),
            _ => None,
        })
    }

    /// Each dimension of a declaration that is nothing but a name, with that name. Such a name is a run-time size.
    pub fn size_names<'a>(&'a self, declaration: &'a Declaration) -> impl Iterator<Item = (usize, &'a Name)> {
        let sizes = declaration.stated_type.iter().flat_map(|stated| &stated.sizes);
        sizes.enumerate().filter_map(|(dimension, size)| Some((dimension, self.name(size.end - 1)?)))
    }

    /// The names that statements define. A name that is only scattered into is not among them, since it is an input.
    pub fn computed_names(&self) -> FxHashSet<&str> {
        let definitions = self.statements.iter().filter(|statement| !statement.is_scatter());
        definitions.flat_map(Statement::assigned_names).map(|name| name.text.as_str()).collect()
    }

    /// Whether the program reads, declares or outputs `text`.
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
