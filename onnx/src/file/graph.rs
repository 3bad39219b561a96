//! Graphs, nodes and attributes, as the importer wants them.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use tenweft_abi::{DType, Result, ensure};

use super::external::Folder;
use super::proto::{self, AttributeType};
use super::{ElementType, StoredArray, order};

pub(crate) struct Graph {
    pub inputs: Vec<Declaration>,
    pub outputs: Vec<Declaration>,
    pub initializers: BTreeMap<String, StoredArray>,
    /// Each node comes after the nodes whose outputs it needs.
    pub nodes: Vec<NodeDefinition>,
    /// The values that the graph takes from the graphs around it.
    pub captures: BTreeSet<String>,
}

/// An input or an output.
pub(crate) struct Declaration {
    pub name: String,
    pub declared: DeclaredType,
}

pub(crate) enum DeclaredType {
    /// The shape is `None` if even the rank is left open.
    Tensor { element_type: ElementType, shape: Option<Vec<Dimension>> },
    /// Any other kind of value, by its name.
    Other(&'static str),
}

pub(crate) enum Dimension {
    Fixed(usize),
    Named(String),
    Unnamed,
}

pub(crate) struct NodeDefinition {
    /// The node's name, or else that of its first output.
    pub name: String,
    /// The operator's name, after any domain but the default: `Conv`, or `com.microsoft.Gelu`.
    pub operator: String,
    /// An empty name stands for an input or an output that is left out.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
}

pub(crate) enum Attribute {
    Float(f64),
    Integer(i64),
    Text(String),
    Array(Box<StoredArray>),
    Graph(Box<Graph>),
    Floats(Vec<f64>),
    Integers(Vec<i64>),
    Texts(Vec<String>),
    /// In a function: the attribute of this name that the function is called with.
    Reference(String),
    /// A type that no supported operator reads.
    Other,
}

impl Graph {
    pub(super) fn decode(graph: proto::Graph, folder: &Folder) -> Result<Self> {
        ensure!(graph.sparse_initializer.is_empty(), "sparse initializers are not supported");
        let mut initializers = BTreeMap::new();
        for mut tensor in graph.initializer {
            let name = std::mem::take(&mut tensor.name);
            let array =
                StoredArray::decode(tensor, folder).map_err(|error| error.context(format!("initializer `{name}`")))?;
            initializers.insert(name, array);
        }
        let mut decoded = Self {
            inputs: graph.input.into_iter().map(Declaration::decode).collect(),
            outputs: graph.output.into_iter().map(Declaration::decode).collect(),
            initializers,
            nodes: graph.node.into_iter().map(|node| NodeDefinition::decode(node, folder)).collect::<Result<_>>()?,
            captures: BTreeSet::new(),
        };
        order::sort_nodes(&mut decoded)?;
        Ok(decoded)
    }
}

impl Declaration {
    fn decode(value: proto::ValueInfo) -> Self {
        let declared = match value.r#type.unwrap_or_default() {
            proto::Type { sequence_type: Some(_), .. } => DeclaredType::Other("sequence"),
            proto::Type { map_type: Some(_), .. } => DeclaredType::Other("map"),
            proto::Type { optional_type: Some(_), .. } => DeclaredType::Other("optional"),
            proto::Type { tensor_type, .. } => {
                let proto::TensorType { elem_type, shape } = tensor_type.unwrap_or_default();
                let shape = shape.map(|shape| shape.dim.into_iter().map(Dimension::decode).collect());
                DeclaredType::Tensor { element_type: ElementType(elem_type.into()), shape }
            }
        };
        Self { name: value.name, declared }
    }

    pub fn dtype(&self) -> Option<DType> {
        let DeclaredType::Tensor { element_type, .. } = &self.declared else { return None };
        element_type.dtype().ok()
    }
}

impl Dimension {
    fn decode(dimension: proto::Dimension) -> Self {
        let name = dimension.dim_param;
        match dimension.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Self::Fixed(size),
            // Converters write these for a size that they know nothing of, and do not mean that two such sizes are equal.
            _ if ["", "?", "None", "-1"].contains(&name.as_str()) => Self::Unnamed,
            _ => Self::Named(name),
        }
    }
}

impl NodeDefinition {
    fn decode(node: proto::Node, folder: &Folder) -> Result<Self> {
        let name =
            iter::once(&node.name).chain(&node.output).find(|name| !name.is_empty()).unwrap_or(&node.op_type).clone();
        Ok(Self {
            operator: operator_name(&node.domain, &node.op_type, &node.overload),
            inputs: node.input,
            outputs: node.output,
            attributes: decode_attributes(node.attribute, folder)
                .map_err(|error| error.context(format!("node `{name}`")))?,
            name,
        })
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes
            .iter()
            .filter_map(|(_, value)| if let Attribute::Graph(graph) = value { Some(&**graph) } else { None })
    }

    /// The names of the inputs, and of the values that the subgraphs capture.
    pub fn needed_values(&self) -> impl Iterator<Item = &String> {
        self.inputs.iter().filter(|name| !name.is_empty()).chain(self.subgraphs().flat_map(|graph| &graph.captures))
    }
}

pub(super) fn is_default_domain(domain: &str) -> bool {
    domain.is_empty() || domain == "ai.onnx"
}

pub(super) fn operator_name(domain: &str, name: &str, overload: &str) -> String {
    let qualified = if is_default_domain(domain) { name.to_owned() } else { format!("{domain}.{name}") };
    if overload.is_empty() { qualified } else { format!("{qualified}:{overload}") }
}

pub(super) fn decode_attributes(
    attributes: Vec<proto::Attribute>,
    folder: &Folder,
) -> Result<Vec<(String, Attribute)>> {
    let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
    let mut decoded = Vec::new();
    for attribute in attributes {
        let value = match attribute.r#type() {
            _ if !attribute.ref_attr_name.is_empty() => Attribute::Reference(attribute.ref_attr_name),
            AttributeType::Float => Attribute::Float(attribute.f.into()),
            AttributeType::Int => Attribute::Integer(attribute.i),
            AttributeType::String => Attribute::Text(text(&attribute.s)),
            AttributeType::Tensor => {
                Attribute::Array(StoredArray::decode(*attribute.t.unwrap_or_default(), folder)?.into())
            }
            AttributeType::Graph => Attribute::Graph(Graph::decode(*attribute.g.unwrap_or_default(), folder)?.into()),
            AttributeType::Floats => Attribute::Floats(attribute.floats.into_iter().map(f64::from).collect()),
            AttributeType::Ints => Attribute::Integers(attribute.ints),
            AttributeType::Strings => Attribute::Texts(attribute.strings.iter().map(text).collect()),
            AttributeType::Undefined => Attribute::Other,
        };
        decoded.push((attribute.name, value));
    }
    Ok(decoded)
}
