//! The functions that an exported library has, and its header.

use std::collections::HashSet;

use tenweft_abi::plan::{GPU_ARRAY_ALIGNMENT, Port};
use tenweft_abi::{Error, Result, Target, bail, fingerprint, list};
use tenweft_runtime::package::Package;
use tenweft_runtime::{CudaVersion, Image, compiler_of, is_in_c_library};

use crate::tables::literal;

/// Those of C and C++, and names of types and libraries that an export relies on.
const RESERVED: &str = "alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return \
    co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do double \
    dynamic_cast else enum explicit export extern false float for friend goto if inline int linux long main mutable namespace \
    new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict \
    return short signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try \
    typedef typeid typename typeof union unix unsigned using virtual void volatile wchar_t while xor xor_eq \
    Bound DLDataType DLDevice DLTensor NULL Parallel Tensors assert complex c cuda dl m pthread";
/// Those of a library's other names, and of C's types.
const ENDINGS: &str = "_bind _bound _error _free _run _set_stream _set_threads _shapes _t";

/// Refuses a name that cannot be that of a C function and its library.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_identifier = name.starts_with(|it: char| it.is_ascii_alphabetic())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    if !is_identifier {
        let error = Error::invalid(format!("`{name}` is not a name for a C function"));
        return Err(error.help("end the path in a name of letters, digits and `_`, such as build/model"));
    }
    if let Some(ending) = ENDINGS.split(' ').find(|ending| name.ends_with(ending)) {
        bail!("`{name}` ends in `{ending}`, so it could clash with a name of another library");
    }
    if name.starts_with("kDL")
        || RESERVED.split_whitespace().any(|word| word == name)
        || name.to_lowercase().starts_with("tenweft")
        || is_in_c_library(name)
    {
        let error = Error::invalid(format!("`{name}` already has a meaning in C"));
        return Err(error.help(format!("choose another name, such as my_{name}")));
    }
    Ok(())
}

struct Function {
    comment: String,
    result: &'static str,
    suffix: &'static str,
    parameters: Vec<String>,
    body: String,
}

/// One role's tensors.
struct Tensors {
    declarations: Vec<String>,
    /// An array of them.
    array: String,
    /// A line of comment for each.
    types: String,
}

impl Tensors {
    fn new(prefix: &str, qualifier: &str, ports: &[Port]) -> Self {
        let (mut taken, mut names, mut types) = (HashSet::new(), Vec::new(), String::new());
        for port in ports {
            let spelled = port.name.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '_' });
            let mut name = format!("{prefix}_{}", spelled.collect::<String>());
            while !taken.insert(name.clone()) {
                name += &format!("_{}", names.len());
            }
            // A size's name is the user's, and must not end the comment.
            let declaration = literal(&port.declaration).replace("*/", "* /").replace("/*", "/ *");
            types += &format!("\n *   {name}: {}", declaration.trim_matches('"'));
            names.push(name);
        }
        let array = format!("(const DLTensor *[]){{{}}}", list(names.iter().map(String::as_str).chain(["0"])));
        Self { declarations: names.iter().map(|name| format!("{qualifier}DLTensor *{name}")).collect(), array, types }
    }
}

pub(super) struct Interface<'a> {
    name: &'a str,
    target: &'a Target,
    has_params: bool,
    /// The version that compiled a GPU's kernels.
    nvrtc: Option<CudaVersion>,
    /// That of its symbols. It changes with their parameters, so the loader refuses a program that expects others.
    pub version: String,
    functions: Vec<Function>,
}

impl<'a> Interface<'a> {
    pub fn new(name: &'a str, package: &Package<'_>, target: &'a Target) -> Self {
        let manifest = &package.manifest;
        let signature = &manifest.plan.signature;
        let inputs = Tensors::new("in", "const ", &signature.inputs);
        let params = Tensors::new("param", "const ", &signature.params);
        let outputs = Tensors::new("out", "", &signature.outputs);
        let (has_params, mut functions) = (!signature.params.is_empty(), Vec::new());
        let mut add = |comment: &str, result, suffix, parameters: &[&[String]], body: &str| {
            functions.push(Function {
                comment: comment.into(),
                result,
                suffix,
                parameters: parameters.concat(),
                body: body.into(),
            });
        };
        let takes_params = has_params && manifest.bound.is_none();
        let none = Tensors { declarations: Vec::new(), array: "0".to_owned(), types: String::new() };
        let weights = if takes_params { &params } else { &none };
        let all = [&inputs.declarations[..], &weights.declarations, &outputs.declarations];
        let arrays = list([&weights.array, &inputs.array, &outputs.array]);
        let advice = if takes_params {
            format!(" It packs the params each time, which `{name}_bind` does once.")
        } else {
            String::new()
        };
        let comment = format!("Computes the outputs.{advice}{}{}{}", inputs.types, weights.types, outputs.types);
        add(&comment, "int ", "", &all, &format!("return tenweft_call(0, {arrays});"));
        let comment =
            "Fills in the outputs' ndim, shape, dtype and device. Each ndim must first give the room in its shape.";
        add(comment, "int ", "_shapes", &all, &format!("return tenweft_shapes({arrays});"));
        if has_params {
            let comment = format!("Keeps its own copies of these params, packed where that helps.{}", params.types);
            let body = format!("return tenweft_bind({}, (Bound **)bound);", params.array);
            add(&comment, "int ", "_bind", &[&params.declarations, &[format!("{name}_bound **bound")]], &body);
            let body = format!("return tenweft_run((const Bound *)bound, {}, {});", inputs.array, outputs.array);
            let all = [&[format!("const {name}_bound *bound")][..], &inputs.declarations, &outputs.declarations];
            add("Computes the outputs, with the params that were bound.", "int ", "_run", &all, &body);
            let comment = "Frees what was bound, which no unfinished call may be using.";
            add(comment, "void ", "_free", &[&[format!("{name}_bound *bound")]], "tenweft_free((Bound *)bound);");
        }
        add(
            "Why this thread's last call that failed did so.",
            "const char *",
            "_error",
            &[],
            "return tenweft_error();",
        );
        if target.is_gpu() {
            let comment =
                "Sets the CUstream that this thread's calls are queued in. At first it is the default stream.";
            add(comment, "void ", "_set_stream", &[&["void *cuda_stream".into()]], "tenweft_set_stream(cuda_stream);");
        } else {
            let comment = "Sets the number of threads, or with 0 one for each core. No call may be running.\n \
                * If `parallel` is not NULL, the library starts none, and calls it in their place. It must call\n \
                * `work(job, index)` for each index below its `count`, on any threads, and return when all have returned.";
            let parallel = "void (*parallel)(void *context, int count, void (*work)(void *job, int index), void *job)";
            let parameters = ["int count", parallel, "void *context"].map(String::from);
            add(comment, "void ", "_set_threads", &[&parameters], "tenweft_set_threads(count, parallel, context);");
        }
        let roles = [&inputs, weights, &outputs, &params].map(|tensors| tensors.declarations.concat());
        Self {
            name,
            target,
            has_params,
            nvrtc: compiler_of(package),
            version: format!("ARGUMENTS_{:016x}", fingerprint(&list(roles))),
            functions,
        }
    }

    fn declaration(&self, function: &Function) -> String {
        let parameters = if function.parameters.is_empty() { "void".to_owned() } else { list(&function.parameters) };
        format!("{}{}{}({parameters})", function.result, self.name, function.suffix)
    }

    pub fn header(&self) -> String {
        let (name, target, dlpack) = (self.name, self.target, include_str!("support/dlpack.h"));
        let handle =
            if self.has_params { format!("\ntypedef struct {name}_bound {name}_bound;\n") } else { String::new() };
        let declare = |it: &Function| format!("\n/* {} */\n{};\n", it.comment, self.declaration(it));
        let functions: String = self.functions.iter().map(declare).collect();
        let needs = self.nvrtc.map_or_else(String::new, |nvrtc| {
            let driver = nvrtc.needed_for(Image::Cubin).driver();
            format!("\n * It needs {driver}. A GPU of a later generation needs one that supports CUDA {nvrtc}.")
        });
        format!(
            "/* lib{name}.so, which tenweft exported for {target}. Any number of threads may call it at once.{needs}
 *
 * Tensors are contiguous and row-major, and on a GPU start on a multiple of {GPU_ARRAY_ALIGNMENT} bytes. The caller allocates the
 * outputs, which overlap no other argument. */
#ifndef TENWEFT_LIBRARY_{name}
#define TENWEFT_LIBRARY_{name}

#include <stdint.h>

{dlpack}
#ifndef TENWEFT_OK
#define TENWEFT_OK 0
#define TENWEFT_INVALID 1     /* The arguments are wrong. */
#define TENWEFT_UNAVAILABLE 2 /* The processor or its driver cannot run the library. */
#define TENWEFT_SYSTEM 3      /* The system refused, as when memory runs out. */
#endif

#ifdef __cplusplus
extern \"C\" {{
#endif
{handle}{functions}
#ifdef __cplusplus
}}
#endif
#endif
"
        )
    }

    /// The source that defines the functions.
    pub fn source(&self) -> String {
        let define = |it: &Function| {
            format!("__attribute__((visibility(\"default\"))) {} {{ {} }}\n", self.declaration(it), it.body)
        };
        self.header() + include_str!("support/entry.h") + &self.functions.iter().map(define).collect::<String>()
    }
}
