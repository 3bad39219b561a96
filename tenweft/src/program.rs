//! Programs in the `.te` language. The crate `tenweft-text` does the work; this adds what needs the runtime's arrays.

use std::fmt;
use std::path::Path;

use tenweft_abi::Result;
use tenweft_abi::plan::ArrayType;
use tenweft_runtime::NdArray;
use tenweft_te::Tensor;
use tenweft_text::{Given, Graph, Supply};

/// A parsed program in the `.te` language.
pub struct Program(tenweft_text::Program);

/// What [`Program::graph_with`] is given for an input: a `&Tensor` to stand for it, or a `&NdArray` to take its type from.
#[derive(Clone, Copy, Debug)]
pub struct Supplied<'a>(Supply<'a>);

impl<'a> From<&'a Tensor> for Supplied<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Supply::Tensor(tensor))
    }
}

impl<'a> From<&'a NdArray> for Supplied<'a> {
    fn from(array: &'a NdArray) -> Self {
        Self(Supply::Type(array.dtype(), array.shape()))
    }
}

impl<'a> Supplied<'a> {
    /// The type of an array whose elements have not been read.
    #[doc(hidden)]
    pub fn of_type(ArrayType(dtype, shape): &'a ArrayType) -> Self {
        Self(Supply::Type(*dtype, shape))
    }

    /// Like [`Self::of_type`], where the array's sizes become hints.
    #[doc(hidden)]
    pub fn of_typical_type(ArrayType(dtype, shape): &'a ArrayType) -> Self {
        Self(Supply::Typical(*dtype, shape))
    }
}

impl Program {
    /// Parses a program's text.
    pub fn parse(text: &str) -> Result<Self> {
        tenweft_text::Program::parse(text).map(Self)
    }

    /// Reads and parses a file, in UTF-8 or UTF-16. Errors then name the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        tenweft_text::Program::load(path.as_ref()).map(Self)
    }

    /// The program with a [hint](crate::te::var_with_hint) for its run-time size `name`.
    #[must_use]
    pub fn hint(mut self, name: &str, hint: usize) -> Self {
        self.0.set_hint(name, hint);
        self
    }

    /// The graph of a program that declares the type of every input.
    pub fn graph(&self) -> Result<Graph> {
        self.0.graph(Vec::new())
    }

    /// The graph, with inputs supplied by name. Names that the program does not read are ignored.
    pub fn graph_with<'a, N: AsRef<str>, S: Into<Supplied<'a>>>(
        &self,
        supplied: impl IntoIterator<Item = (N, S)>,
    ) -> Result<Graph> {
        self.0.graph(supplied.into_iter().map(|(name, supply)| (name.as_ref().to_owned(), supply.into().0)).collect())
    }

    /// The inputs and params, in the order of their first mention.
    #[doc(hidden)]
    pub fn given(&self) -> Vec<Given> {
        self.0.given()
    }

    /// Whether the program has an `output` statement.
    #[doc(hidden)]
    pub fn lists_outputs(&self) -> bool {
        self.0.lists_outputs()
    }

    /// Whether the program reads or declares `name`.
    #[doc(hidden)]
    pub fn mentions(&self, name: &str) -> bool {
        self.0.mentions(name)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.text())
    }
}
