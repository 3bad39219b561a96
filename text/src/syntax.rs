//! A parsed program. Expressions are stored flat, each node after its children, so that no walk recurses.

use std::fmt::Display;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Error;
use tenweft_te::Expr;

use crate::inputs::is_in_group;

/// A range of bytes in the program's text.
pub(crate) type Span = Range<usize>;
/// A position in [`Syntax::nodes`].
pub(crate) type NodeId = usize;
/// The nodes of one expression. The last is its root.
pub(crate) type Expression = Range<NodeId>;

#[derive(Default)]
pub(crate) struct Syntax {
    pub nodes: Vec<Node>,
    /// The statements of the top level.
    pub statements: Vec<Statement>,
    pub functions: FxHashMap<String, Function>,
    /// The names that `const` defines at the top level.
    pub constants: FxHashSet<String>,
}

pub(crate) enum Statement {
    /// `input x: f32[B, 784]`, `param w`, or `param h.*`.
    Declaration(Declaration),
    /// `param layer.weight: f32[64, 64]`.
    Member(Expression, StatedType),
    /// `output y, z`.
    Output(Vec<Name>),
    /// `a, b = split(x, 2)`.
    Operator(Vec<Name>, Expression),
    /// `const heads = 12`.
    Constant(Vec<Name>, Expression),
    /// `y[I] += x[I, K]`.
    Index(IndexStatement),
    /// `for i in range(12) { ... }`.
    Loop(Loop),
}

pub(crate) struct Declaration {
    pub name: Name,
    pub role: Role,
    pub stated_type: Option<StatedType>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Input,
    Param,
    /// An input that is a named size, given as a number.
    Size,
    /// All params whose stored names start with the declared name.
    Group,
}

/// `f32[B, 784]`, or `[B, 784]`.
pub(crate) struct StatedType {
    pub dtype: Option<Name>,
    pub sizes: Vec<Expression>,
}

/// `def name(parameters) { body return result }`.
pub(crate) struct Function {
    pub name: Name,
    pub parameters: Vec<Parameter>,
    pub body: Vec<Statement>,
    pub result: Expression,
    /// The nodes of all the function's expressions.
    pub nodes: Range<NodeId>,
}

pub(crate) struct Parameter {
    pub name: Name,
    pub default: Option<Expression>,
}

/// `for variable in elements { body }`.
pub(crate) struct Loop {
    pub variable: Name,
    pub elements: Expression,
    pub body: Vec<Statement>,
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
    /// `base[indices]`, where the base is more than a name.
    Subscript(Expression, Vec<NodeId>),
    /// `start:end:step`, which stands only among indices.
    Slice([Option<NodeId>; 3]),
    /// `...`, which stands only among indices.
    Ellipsis,
    /// `receiver.name`.
    Attribute(NodeId, Name),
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
            Self::Operator(names, _) | Self::Constant(names, _) => names,
            Self::Loop(repeated) => std::slice::from_ref(&repeated.variable),
            Self::Index(statement) => std::slice::from_ref(&statement.name),
            Self::Declaration(_) | Self::Member(..) | Self::Output(_) => &[],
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

    /// Each dimension of a declaration that is nothing but a name, other than a constant's. Such a name is a run-time size.
    pub fn size_names<'a>(&'a self, declaration: &'a Declaration) -> impl Iterator<Item = (usize, &'a Name)> {
        let sizes = declaration.stated_type.iter().flat_map(|stated| &stated.sizes);
        let names = sizes.enumerate().filter_map(|(dimension, size)| Some((dimension, self.name(size.end - 1)?)));
        names.filter(|(_, name)| !self.constants.contains(&name.text))
    }

    /// The statements outside all functions, with those in the bodies of loops, in no particular order.
    pub fn outer_statements(&self) -> Vec<&Statement> {
        let mut statements: Vec<&Statement> = self.statements.iter().collect();
        let mut next = 0;
        while let Some(&statement) = statements.get(next) {
            if let Statement::Loop(repeated) = statement {
                statements.extend(&repeated.body);
            }
            next += 1;
        }
        statements
    }

    /// The nodes outside all functions.
    pub fn outer_nodes(&self) -> impl Iterator<Item = &Node> {
        let mut is_outer = vec![true; self.nodes.len()];
        for function in self.functions.values() {
            is_outer[function.nodes.clone()].fill(false);
        }
        self.nodes.iter().zip(is_outer).filter_map(|(node, is_outer)| is_outer.then_some(node))
    }

    /// The names that statements outside functions define. A name that is only scattered into is not among them, since it is an input.
    pub fn computed_names(&self) -> FxHashSet<&str> {
        let definitions = self.outer_statements().into_iter().filter(|statement| !statement.is_scatter());
        definitions.flat_map(Statement::assigned_names).map(|name| name.text.as_str()).collect()
    }

    /// The names that `output` lists, or else those that the last statement defines, which may be the last in a loop.
    pub fn output_names(&self) -> Vec<&Name> {
        let mut listed = Vec::new();
        for statement in &self.statements {
            if let Statement::Output(names) = statement {
                listed.extend(names);
            }
        }
        let defines_tensors = |statement: &&Statement| {
            matches!(statement, Statement::Operator(..) | Statement::Index(_) | Statement::Loop(_))
        };
        let mut statements = &self.statements;
        while listed.is_empty()
            && let Some(last) = statements.iter().rfind(defines_tensors)
        {
            match last {
                Statement::Loop(repeated) => statements = &repeated.body,
                _ => listed.extend(last.assigned_names()),
            }
        }
        listed
    }

    /// Whether the program reads, declares or outputs `text`, or declares a group that has it.
    pub fn mentions(&self, text: &str) -> bool {
        let is_read =
            |node: &Node| matches!(&node.kind, NodeKind::Name(name) | NodeKind::Read(name, _) if name.text == text);
        let is_listed = |statement: &Statement| match statement {
            Statement::Declaration(Declaration { name, role: Role::Group, .. }) => is_in_group(text, &name.text),
            Statement::Declaration(declaration) => declaration.name.text == text,
            Statement::Output(names) => names.iter().any(|name| name.text == text),
            _ => false,
        };
        self.outer_nodes().any(is_read) || self.statements.iter().any(is_listed)
    }
}
