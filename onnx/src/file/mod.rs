//! Reads a model's file into graphs whose nodes are in order, and whose arrays are checked.

mod arrays;
mod element_types;
mod external;
mod graph;
mod order;
pub mod proto;

use std::fs;
use std::path::Path;

pub use arrays::{Data, StoredArray};
pub(crate) use element_types::ElementType;
use external::Folder;
pub(crate) use graph::{Attribute, Declaration, DeclaredType, Dimension, Graph, NodeDefinition};
use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::FxHashMap;
use tenweft_abi::{Error, Result, bail, ensure};

/// Protocol buffers end here, so larger models keep their weights in external data.
const MAX_FILE_BYTES: u64 = 2 << 30;
/// How deep subgraphs and calls of functions may nest. `prost` stops at 100 messages, of which a subgraph takes three.
pub(crate) const MAX_NESTING: usize = 30;
/// How a file starts that Git LFS has not replaced by its contents.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A model that has been read, and that uses only operators which can be imported.
pub struct Model {
    pub(crate) graph: Graph,
    /// The version of the default domain.
    pub(crate) opset: Option<i64>,
    /// The functions, each by the [operator](NodeDefinition::operator) that calls it.
    pub(crate) functions: FxHashMap<String, Function>,
}

pub(crate) struct Function {
    pub body: Graph,
    pub opset: Option<i64>,
    pub defaults: Vec<(String, Attribute)>,
}

impl Model {
    /// Reads a file. Its external data must be in the same folder, or below.
    pub fn load(path: &Path) -> Result<Self> {
        let model = read_file(path).and_then(|bytes| Self::decode(bytes, &Folder::of_model(path)));
        model.map_err(|error| error.context(path.display()))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::decode(bytes, &Folder::none())
    }

    /// The names of the inputs, among them any that an initializer gives a default.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.graph.inputs.iter().map(|input| input.name.as_str())
    }

    /// The names of the inputs that have no default.
    pub fn required_inputs(&self) -> impl Iterator<Item = &str> {
        self.input_names().filter(|name| !self.graph.initializers.contains_key(*name))
    }

    /// The names of the outputs.
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.graph.outputs.iter().map(|output| output.name.as_str())
    }

    /// The dtype that the model declares for an input.
    pub fn input_dtype(&self, name: &str) -> Option<tenweft_abi::DType> {
        self.graph.inputs.iter().find(|input| input.name == name)?.dtype()
    }

    /// The arrays of the main graph, by their names.
    pub fn initializers(&self) -> impl Iterator<Item = (&str, &StoredArray)> {
        self.graph.initializers.iter().map(|(name, array)| (name.as_str(), array))
    }

    fn decode(bytes: Vec<u8>, folder: &Folder) -> Result<Self> {
        refuse_lfs_pointer(&bytes)?;
        ensure!(!bytes.is_empty(), "the file is empty");
        let model = proto::Model::decode(Bytes::from(bytes)).map_err(|error| undecodable(&error))?;
        let Some(graph) = model.graph else { bail!("this is not an ONNX model, or it is truncated: it has no graph") };
        ensure!(!model.opset_import.is_empty(), "the model is truncated, or too old: it names no opset");

        let mut functions = FxHashMap::default();
        for function in model.functions {
            let operator = graph::operator_name(&function.domain, &function.name, &function.overload);
            let decoded = Function::decode(function, folder);
            functions
                .insert(operator.clone(), decoded.map_err(|error| error.context(format!("function `{operator}`")))?);
        }
        let model = Self { graph: Graph::decode(graph, folder)?, opset: default_opset(&model.opset_import), functions };
        crate::survey::check(&model)?;
        Ok(model)
    }
}

impl Function {
    fn decode(function: proto::Function, folder: &Folder) -> Result<Self> {
        let untyped = |name| proto::ValueInfo { name, r#type: None };
        let body = proto::Graph {
            node: function.node,
            input: function.input.into_iter().map(untyped).collect(),
            output: function.output.into_iter().map(untyped).collect(),
            ..proto::Graph::default()
        };
        Ok(Self {
            body: Graph::decode(body, folder)?,
            opset: default_opset(&function.opset_import),
            defaults: graph::decode_attributes(function.attribute_proto, folder)?,
        })
    }
}

fn default_opset(opsets: &[proto::Opset]) -> Option<i64> {
    opsets.iter().filter(|opset| graph::is_default_domain(&opset.domain)).map(|opset| opset.version).max()
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error: std::io::Error| Error::system(error.to_string());
    let length = fs::metadata(path).map_err(unreadable)?.len();
    ensure!(length <= MAX_FILE_BYTES, "the file has {length} bytes, and an ONNX file has at most 2 GiB");
    fs::read(path).map_err(unreadable)
}

fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    if start.starts_with(LFS_POINTER) {
        return Err(Error::invalid("the file is a Git LFS pointer, and not the data").help("run `git lfs pull`"));
    }
    Ok(())
}

fn undecodable(error: &prost::DecodeError) -> Error {
    // The text names each field on the way to the fault, and then the fault.
    let text = error.to_string();
    match text.rsplit(": ").next() {
        Some("recursion limit reached") => too_deep(),
        fault => Error::invalid(format!(
            "this is not an ONNX model, or it is damaged or truncated ({})",
            fault.unwrap_or("")
        )),
    }
}

pub(crate) fn too_deep() -> Error {
    Error::invalid(format!("subgraphs and functions are nested more than {MAX_NESTING} deep"))
}
