//! Runs the nodes of a graph, a subgraph or a function, and keeps the value of each name.

use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result, bail, count, ensure};
use tenweft_te::ir::with_stage_name;

use super::attributes::Attributes;
use super::{Importer, Node, Value, constant_of};
use crate::file::{Attribute, Function, Graph, NodeDefinition};
use crate::operators;
use crate::survey::MAX_NODES;

/// A stage keeps this many characters of its node's name, from the end, which is what tells nodes apart.
const MAX_NAME_CHARACTERS: usize = 120;

pub(super) struct Scope<'a> {
    pub importer: &'a Importer<'a>,
    values: FxHashMap<String, Value>,
    /// The scope whose values a subgraph sees too.
    outer: Option<&'a Scope<'a>>,
    /// The attributes that the function around the scope was called with.
    arguments: &'a Attributes<'a>,
    /// The names of the calls around the scope, each followed by `/`.
    prefix: String,
    pub opset: Option<i64>,
}

impl<'a> Scope<'a> {
    pub fn outermost(importer: &'a Importer<'a>, values: FxHashMap<String, Value>) -> Self {
        let arguments = const { &Attributes::NONE };
        Self { importer, values, outer: None, arguments, prefix: String::new(), opset: importer.model.opset }
    }

    pub fn into_values(self) -> FxHashMap<String, Value> {
        self.values
    }

    /// The outputs of a subgraph of one of this scope's nodes.
    pub fn run_subgraph(&self, graph: &Graph, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let expected = graph.inputs.len();
        ensure!(
            inputs.len() == expected,
            "a subgraph takes {}, but is given {}",
            count(expected, "input"),
            inputs.len()
        );
        let mut inner = Scope { values: FxHashMap::default(), outer: Some(self), prefix: self.prefix.clone(), ..*self };
        for (name, array) in &graph.initializers {
            inner.values.insert(name.clone(), constant_of(name, array)?);
        }
        inner.values.extend(graph.inputs.iter().map(|input| input.name.clone()).zip(inputs));
        inner.run_nodes(graph)
    }

    /// Runs the nodes of `graph`, whose inputs and initializers have their values, and gives its outputs.
    pub fn run_nodes(&mut self, graph: &Graph) -> Result<Vec<Value>> {
        for node in &graph.nodes {
            let name = self.name_of(node);
            let described = |error: Error| error.context(format!("node `{name}` ({})", node.operator));
            let results = self.run_node(node, &name).map_err(described)?;
            for (position, output) in node.outputs.iter().enumerate().filter(|(_, output)| !output.is_empty()) {
                let lacking =
                    || described(Error::invalid(format!("its output number {} is not supported", position + 1)));
                self.values.insert(output.clone(), results.get(position).ok_or_else(lacking)?.clone());
            }
        }
        graph.outputs.iter().map(|output| self.value(&output.name)).collect()
    }

    fn name_of(&self, node: &NodeDefinition) -> String {
        let name = format!("{}{}", self.prefix, node.name);
        let start = name.char_indices().rev().take(MAX_NAME_CHARACTERS).last().map_or(0, |(start, _)| start);
        name[start..].to_owned()
    }

    fn value(&self, name: &str) -> Result<Value> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        match scopes.find_map(|scope| scope.values.get(name)) {
            Some(value) => Ok(value.clone()),
            None if name.is_empty() => Ok(Value::Absent),
            None => bail!("nothing defines the value `{name}`"),
        }
    }

    fn run_node(&self, definition: &NodeDefinition, name: &str) -> Result<Vec<Value>> {
        let number = self.importer.node_count.replace(self.importer.node_count.get() + 1);
        ensure!(number < MAX_NODES, "with its loops written out, the model has more than {MAX_NODES} nodes");
        let inputs: Vec<Value> = definition.inputs.iter().map(|input| self.value(input)).collect::<Result<_>>()?;
        let attributes = Attributes::of_node(definition, self.arguments)?;
        if let Some(function) = self.importer.model.functions.get(&definition.operator) {
            return self.call(function, name, inputs, attributes);
        }
        let Some(operator) = operators::find(&definition.operator) else { bail!("the operator is not supported") };
        let node = Node::new(self, definition, (name, number), inputs, attributes);
        with_stage_name(name, || operator.define(&node))
    }

    fn call(
        &self,
        function: &'a Function,
        name: &str,
        inputs: Vec<Value>,
        arguments: Attributes<'_>,
    ) -> Result<Vec<Value>> {
        let parameters = &function.body.inputs;
        ensure!(inputs.len() <= parameters.len(), "the function takes only {}", count(parameters.len(), "input"));
        let inputs = inputs.into_iter().chain(std::iter::repeat(Value::Absent));
        let defaults = function.defaults.iter().map(|(name, value): &(String, Attribute)| (name.as_str(), value));
        let mut scope = Scope {
            importer: self.importer,
            values: parameters.iter().map(|parameter| parameter.name.clone()).zip(inputs).collect(),
            outer: None,
            arguments: &arguments.with_defaults(defaults)?,
            prefix: format!("{name}/"),
            opset: function.opset.or(self.opset),
        };
        scope.run_nodes(&function.body)
    }
}
