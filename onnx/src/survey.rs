//! Looks through a whole model before anything is imported, so that one error can list all that is not supported.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result, bail, count, ensure, warn};

use crate::file::{Attribute, DeclaredType, ElementType, Graph, MAX_NESTING, Model, NodeDefinition, too_deep};
use crate::operators;

/// The versions of the default domain whose operators the table follows.
const FIRST_OPSET: i64 = 7;
const LATEST_OPSET: i64 = 29;

/// The most nodes that a model may have once its functions and unrolled loops are written out.
pub(crate) const MAX_NODES: usize = 200_000;

/// Refuses a model that cannot be imported, whatever its inputs are.
pub(crate) fn check(model: &Model) -> Result<()> {
    check_opsets(model)?;
    if let Some(name) = model.graph.captures.first() {
        bail!("the model uses the value `{name}`, which nothing defines");
    }
    ensure!(!model.graph.outputs.is_empty(), "the model has no outputs");
    let mut survey = Survey { model, unsupported: BTreeMap::new(), extents: FxHashMap::default(), calling: Vec::new() };
    survey.add_interface();
    let extent = survey.add_graph(&model.graph, 0)?;
    ensure!(extent.nodes <= MAX_NODES, "with its functions written out, the model has more than {MAX_NODES} nodes");
    if survey.unsupported.is_empty() {
        return Ok(());
    }
    let mut message = "the model uses what tenweft does not support:".to_owned();
    for (feature, Uses { first, count: uses }) in &survey.unsupported {
        let others = if *uses > 1 { format!(" and {}", count(uses - 1, "other")) } else { String::new() };
        message += &format!("\n  {feature}, in `{first}`{others}");
    }
    let is_optimized = survey.unsupported.keys().any(|feature| feature.contains("com.microsoft"));
    let advice = "ONNX Runtime's tools made these; use the model from before they optimized it, or quantize it as QDQ";
    Err(Error::invalid(message).help(if is_optimized { advice } else { "docs/onnx.md lists what is supported" }))
}

fn check_opsets(model: &Model) -> Result<()> {
    let of_functions = model.functions.values().filter_map(|function| function.opset);
    for opset in model.opset.into_iter().chain(of_functions).collect::<BTreeSet<_>>() {
        if opset < FIRST_OPSET {
            let error =
                Error::invalid(format!("the model has opset {opset}, and tenweft reads {FIRST_OPSET} and later"));
            return Err(error.help("convert it with `onnx.version_converter`"));
        }
        if opset > LATEST_OPSET {
            warn(&format!(
                "the model has opset {opset}, and its operators are taken to mean what they do in {LATEST_OPSET}"
            ));
        }
    }
    Ok(())
}

/// Where something that is not supported occurs.
struct Uses {
    /// The name of the first node or value.
    first: String,
    count: usize,
}

/// How large a graph is, with its subgraphs and the functions that it calls.
#[derive(Clone, Copy, Default)]
struct Extent {
    nodes: usize,
    nesting: usize,
}

struct Survey<'a> {
    model: &'a Model,
    unsupported: BTreeMap<String, Uses>,
    /// The extent of each function that has been looked through.
    extents: FxHashMap<&'a str, Extent>,
    /// The functions that are being looked through, outermost first.
    calling: Vec<&'a str>,
}

impl<'a> Survey<'a> {
    fn add_unsupported(&mut self, feature: String, user: &str) {
        self.unsupported.entry(feature).or_insert_with(|| Uses { first: user.to_owned(), count: 0 }).count += 1;
    }

    fn add_interface(&mut self) {
        let graph = &self.model.graph;
        let inputs = graph.inputs.iter().filter(|input| !graph.initializers.contains_key(&input.name));
        for value in inputs.chain(&graph.outputs) {
            match value.declared {
                DeclaredType::Other(kind) => {
                    self.add_unsupported(format!("an input or output of type {kind}"), &value.name)
                }
                DeclaredType::Tensor { element_type, .. } => self.add_type(element_type, &value.name),
            }
        }
    }

    fn add_type(&mut self, element_type: ElementType, user: &str) {
        if element_type != ElementType::UNDEFINED && element_type.dtype().is_err() {
            self.add_unsupported(format!("the type {element_type}"), user);
        }
    }

    /// `depth` is the number of graphs and functions around `graph`.
    fn add_graph(&mut self, graph: &'a Graph, depth: usize) -> Result<Extent> {
        if depth > MAX_NESTING {
            return Err(too_deep());
        }
        for (name, array) in graph.initializers.iter().filter(|(_, array)| array.data.is_none()) {
            self.add_type(array.element_type, name);
        }
        let mut extent = Extent { nodes: graph.nodes.len(), nesting: 0 };
        for node in &graph.nodes {
            let mut inner_extents = Vec::from_iter(self.add_operator(node, depth)?);
            for subgraph in node.subgraphs() {
                inner_extents.push(self.add_graph(subgraph, depth + 1)?);
            }
            for inner in inner_extents {
                extent.nodes = extent.nodes.saturating_add(inner.nodes);
                extent.nesting = extent.nesting.max(inner.nesting + 1);
            }
        }
        if depth + extent.nesting > MAX_NESTING { Err(too_deep()) } else { Ok(extent) }
    }

    /// Gives the extent of the function, if the node calls one.
    fn add_operator(&mut self, node: &'a NodeDefinition, depth: usize) -> Result<Option<Extent>> {
        if self.model.functions.contains_key(&node.operator) {
            return self.add_function(&node.operator, depth + 1).map(Some);
        }
        let Some(operator) = operators::find(&node.operator) else {
            self.add_unsupported(format!("the operator {}", node.operator), &node.name);
            return Ok(None);
        };
        for (name, value) in &node.attributes {
            if !operator.knows(name) {
                self.add_unsupported(format!("the attribute `{name}` of {}", node.operator), &node.name);
            } else if let ("to", &Attribute::Integer(number)) = (name.as_str(), value) {
                self.add_type(ElementType(number), &node.name);
            }
        }
        Ok(None)
    }

    fn add_function(&mut self, name: &'a str, depth: usize) -> Result<Extent> {
        if let Some(&extent) = self.extents.get(name) {
            return Ok(extent);
        }
        ensure!(!self.calling.contains(&name), "the function `{name}` calls itself");
        self.calling.push(name);
        let extent = self.add_graph(&self.model.functions[name].body, depth)?;
        self.calling.pop();
        self.extents.insert(name, extent);
        Ok(extent)
    }
}
