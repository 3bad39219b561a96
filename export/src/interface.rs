//! The functions that users of an exported library call. Each only forwards to a function of `support/entry.h`.
//!
//! Their names and parameters are a promise to users: a later release must declare the same for the same program.

use std::collections::HashSet;

use tenweft_abi::plan::{Assignment, Port};
use tenweft_abi::{Target, fingerprint, list};
use tenweft_runtime::package::Manifest;

use crate::c_text::literal;

pub(crate) struct Interface<'a> {
    /// The library's name, which every function's name starts with.
    pub name: &'a str,
    pub has_params: bool,
    /// The version of the library's symbols. It changes with their parameters, so that the loader refuses a program
    /// which expects other parameters.
    pub version: String,
    pub functions: Vec<Function>,
}

pub(crate) struct Function {
    pub comment: String,
    /// The result's type, as it is written before a name.
    result: &'static str,
    name: String,
    parameters: Vec<String>,
    body: String,
}

impl Function {
    pub fn declaration(&self) -> String {
        let parameters = if self.parameters.is_empty() { "void".to_owned() } else { list(&self.parameters) };
        format!("{}{}({parameters})", self.result, self.name)
    }
}

impl<'a> Interface<'a> {
    pub fn new(name: &'a str, manifest: &Manifest, target: &Target) -> Self {
        let signature = &manifest.plan.signature;
        let has_params = !signature.params.is_empty();
        let params = Tensors::new("param", "const ", &signature.params);
        let mut outputs = Tensors::new("out", "", &signature.outputs);
        let input_names = parameter_names("in", &signature.inputs);
        let output_names = parameter_names("out", &signature.outputs);
        for &Assignment { input, output } in &signature.assignments {
            let note =
                format!("{} may be {} itself, which then changes in place.", output_names[output], input_names[input]);
            outputs.types += &format!("\n * {note}");
        }
        let builder = Builder {
            name,
            inputs: Tensors::new("in", "const ", &signature.inputs),
            call_params: if has_params && manifest.bound.is_none() { params.clone() } else { Tensors::none() },
            outputs,
            params,
        };
        let mut functions = vec![builder.call(), builder.shapes()];
        if has_params {
            functions.extend([builder.bind(), builder.run(), builder.free()]);
        }
        functions.push(builder.error());
        functions.push(if target.is_gpu() { builder.set_stream() } else { builder.set_threads() });
        Self { name, has_params, version: builder.version(), functions }
    }

    /// The source that defines the functions which `header` declares.
    pub fn source(&self, header: &str) -> String {
        let mut source = format!("{header}{}", include_str!("support/entry.h"));
        for function in &self.functions {
            let declaration = function.declaration();
            source += &format!("__attribute__((visibility(\"default\"))) {declaration} {{ {} }}\n", function.body);
        }
        source
    }
}

/// The tensors of one role, such as the inputs, as parameters of a function.
#[derive(Clone)]
struct Tensors {
    declarations: Vec<String>,
    /// An expression for an array of the tensors.
    array: String,
    /// A line of comment for each tensor, which gives its type.
    types: String,
}

impl Tensors {
    fn new(prefix: &str, qualifier: &str, ports: &[Port]) -> Self {
        let names = parameter_names(prefix, ports);
        let mut types = String::new();
        let mut declarations = Vec::new();
        let mut tensors = Vec::new();
        for (name, port) in names.iter().zip(ports) {
            if port.gives_size.is_some() {
                declarations.push(format!("int64_t {name}"));
                tensors.push(format!("&(DLTensor){{.data = &{name}}}"));
            } else {
                declarations.push(format!("{qualifier}DLTensor *{name}"));
                tensors.push(name.clone());
            }
            // A size's name is the user's, and must not end the comment.
            let declaration = literal(&port.declaration).replace("*/", "* /").replace("/*", "/ *");
            types += &format!("\n *   {name}: {}", declaration.trim_matches('"'));
        }
        Self {
            declarations,
            // The last element is not used. C has no empty arrays.
            array: format!("(const DLTensor *[]){{{}}}", list(tensors.iter().map(String::as_str).chain(["0"]))),
            types,
        }
    }

    /// Stands for params that a function does not take. Its array is a null pointer.
    fn none() -> Self {
        Self { declarations: Vec::new(), array: "0".to_owned(), types: String::new() }
    }
}

/// A distinct C name for each port: `in_x`, or `param_fc1_weight` for `fc1.weight`.
fn parameter_names(prefix: &str, ports: &[Port]) -> Vec<String> {
    let mut names = Vec::new();
    let mut taken = HashSet::new();
    for (position, port) in ports.iter().enumerate() {
        let spelling = port.name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        let mut name = format!("{prefix}_{spelling}");
        while !taken.insert(name.clone()) {
            name += &format!("_{position}");
        }
        names.push(name);
    }
    names
}

/// Makes each function of the interface.
struct Builder<'a> {
    name: &'a str,
    inputs: Tensors,
    params: Tensors,
    /// The params that a plain call takes: all of them, unless they were bound before the export.
    call_params: Tensors,
    outputs: Tensors,
}

impl Builder<'_> {
    /// Programs that were linked against an earlier export hold this text, so its formula must not change.
    fn version(&self) -> String {
        let roles = [&self.inputs, &self.call_params, &self.outputs, &self.params];
        format!("ARGUMENTS_{:016x}", fingerprint(&list(roles.map(|tensors| tensors.declarations.concat()))))
    }

    fn call_parameters(&self) -> Vec<String> {
        [&self.inputs.declarations[..], &self.call_params.declarations, &self.outputs.declarations].concat()
    }

    fn call_arrays(&self) -> String {
        list([&self.call_params.array, &self.inputs.array, &self.outputs.array])
    }

    fn call(&self) -> Function {
        let mut comment = "Computes the outputs.".to_owned();
        if !self.call_params.declarations.is_empty() {
            comment += &format!(" It packs the params each time, which `{}_bind` does once.", self.name);
        }
        Function {
            comment: comment + &self.inputs.types + &self.call_params.types + &self.outputs.types,
            result: "int ",
            name: self.name.to_owned(),
            parameters: self.call_parameters(),
            body: format!("return tenweft_call(0, {});", self.call_arrays()),
        }
    }

    fn shapes(&self) -> Function {
        Function {
            comment:
                "Fills in the outputs' ndim, shape, dtype and device. Each ndim must first give the room in its shape."
                    .into(),
            result: "int ",
            name: format!("{}_shapes", self.name),
            parameters: self.call_parameters(),
            body: format!("return tenweft_shapes({});", self.call_arrays()),
        }
    }

    fn bind(&self) -> Function {
        let mut parameters = self.params.declarations.clone();
        parameters.push(format!("{}_bound **bound", self.name));
        Function {
            comment: format!("Keeps its own copies of these params, packed where that helps.{}", self.params.types),
            result: "int ",
            name: format!("{}_bind", self.name),
            parameters,
            body: format!("return tenweft_bind({}, (Bound **)bound);", self.params.array),
        }
    }

    fn run(&self) -> Function {
        let mut parameters = vec![format!("const {}_bound *bound", self.name)];
        parameters.extend_from_slice(&self.inputs.declarations);
        parameters.extend_from_slice(&self.outputs.declarations);
        Function {
            comment: "Computes the outputs, with the params that were bound.".into(),
            result: "int ",
            name: format!("{}_run", self.name),
            parameters,
            body: format!("return tenweft_run((const Bound *)bound, {}, {});", self.inputs.array, self.outputs.array),
        }
    }

    fn free(&self) -> Function {
        Function {
            comment: "Frees what was bound, which no unfinished call may be using.".into(),
            result: "void ",
            name: format!("{}_free", self.name),
            parameters: vec![format!("{}_bound *bound", self.name)],
            body: "tenweft_free((Bound *)bound);".into(),
        }
    }

    fn error(&self) -> Function {
        Function {
            comment: "Why this thread's last call that failed did so.".into(),
            result: "const char *",
            name: format!("{}_error", self.name),
            parameters: Vec::new(),
            body: "return tenweft_error();".into(),
        }
    }

    fn set_stream(&self) -> Function {
        Function {
            comment: "Sets the CUstream that this thread's calls are queued in. At first it is the default stream."
                .into(),
            result: "void ",
            name: format!("{}_set_stream", self.name),
            parameters: vec!["void *cuda_stream".into()],
            body: "tenweft_set_stream(cuda_stream);".into(),
        }
    }

    fn set_threads(&self) -> Function {
        let comment = "Sets the number of threads, or with 0 one for each core. No call may be running.\n \
            * If `parallel` is not NULL, the library starts none, and calls it in their place. It must call\n \
            * `work(job, index)` for each index below its `count`, on any threads, and return when all have returned.";
        let parallel = "void (*parallel)(void *context, int count, void (*work)(void *job, int index), void *job)";
        Function {
            comment: comment.into(),
            result: "void ",
            name: format!("{}_set_threads", self.name),
            parameters: ["int count", parallel, "void *context"].map(String::from).into(),
            body: "tenweft_set_threads(count, parallel, context);".into(),
        }
    }
}
