//! Writes small models.

use tenweft::onnx::Model;
use tenweft::prelude::*;
use tenweft_onnx::proto::{self, AttributeType, Message};

pub const FLOAT: i32 = 1;
pub const INT64: i32 = 7;
pub const BOOL: i32 = 9;
const OPSET: i64 = 21;

#[derive(Default)]
pub struct Graph(proto::Graph);

impl Graph {
    /// `shape` has numbers and names, with spaces between them.
    pub fn input(mut self, name: &str, element_type: i32, shape: &str) -> Self {
        let dimension = |word: &str| proto::Dimension { dim_value: word.parse().ok(), dim_param: word.to_owned() };
        let shape = proto::Shape { dim: shape.split_whitespace().map(dimension).collect() };
        let tensor_type = Some(proto::TensorType { elem_type: element_type, shape: Some(shape) });
        let declared = proto::Type { tensor_type, ..Default::default() };
        self.0.input.push(proto::ValueInfo { name: name.to_owned(), r#type: Some(declared) });
        self
    }

    pub fn initializer(mut self, tensor: proto::Tensor) -> Self {
        self.0.initializer.push(tensor);
        self
    }

    pub fn floats(self, name: &str, shape: &[i64], values: &[f32]) -> Self {
        self.initializer(proto::Tensor { float_data: values.to_vec(), ..empty_tensor(name, FLOAT, shape) })
    }

    pub fn integers(self, name: &str, shape: &[i64], values: &[i64]) -> Self {
        self.initializer(proto::Tensor { int64_data: values.to_vec(), ..empty_tensor(name, INT64, shape) })
    }

    /// Adds a node that is written as `y z = Operator a b`. Its name is that of its first output, after a slash.
    pub fn node(mut self, text: &str) -> Self {
        let (outputs, call) = text.split_once(" = ").unwrap();
        let output: Vec<String> = outputs.split(' ').map(String::from).collect();
        let mut words = call.split(' ').map(String::from);
        let op_type = words.next().unwrap();
        let name = format!("/{}", output[0]);
        self.0.node.push(proto::Node { name, op_type, input: words.collect(), output, ..Default::default() });
        self
    }

    /// Gives the last node an attribute.
    pub fn with(self, name: &str, i: i64) -> Self {
        self.attribute(name, proto::Attribute { i, r#type: AttributeType::Int.into(), ..Default::default() })
    }

    pub fn with_graph(self, name: &str, graph: Self) -> Self {
        let g = Some(Box::new(graph.0));
        self.attribute(name, proto::Attribute { g, r#type: AttributeType::Graph.into(), ..Default::default() })
    }

    fn attribute(mut self, name: &str, attribute: proto::Attribute) -> Self {
        self.0.node.last_mut().unwrap().attribute.push(proto::Attribute { name: name.to_owned(), ..attribute });
        self
    }

    pub fn outputs(mut self, names: &str) -> Self {
        self.0.output.extend(names.split(' ').map(|name| proto::ValueInfo { name: name.to_owned(), r#type: None }));
        self
    }

    /// The graph as a function of the default domain.
    pub fn into_function(self, name: &str) -> proto::Function {
        let names = |values: Vec<proto::ValueInfo>| values.into_iter().map(|value| value.name).collect();
        let proto::Graph { node, input, output, .. } = self.0;
        proto::Function {
            name: name.to_owned(),
            input: names(input),
            output: names(output),
            node,
            ..Default::default()
        }
    }

    pub fn bytes_with(self, functions: Vec<proto::Function>) -> Vec<u8> {
        let opset_import = vec![proto::Opset { domain: String::new(), version: OPSET }];
        proto::Model { graph: Some(self.0), opset_import, functions }.encode_to_vec()
    }

    pub fn bytes(self) -> Vec<u8> {
        self.bytes_with(Vec::new())
    }

    pub fn model(self) -> Result<Model> {
        Model::from_bytes(self.bytes())
    }
}

pub fn empty_tensor(name: &str, data_type: i32, shape: &[i64]) -> proto::Tensor {
    proto::Tensor { name: name.to_owned(), data_type, dims: shape.to_vec(), ..Default::default() }
}
