//! Declares a kernel's bindings and shared memory, and the routines through which it reaches each buffer in them.

use std::collections::HashSet;

use tenweft_abi::list;
use tenweft_codegen_c::{Interface, Syntax, Type};
use tenweft_schedule::ir::{Buffer, Place};

/// Vectors have these many lanes.
const LANES: [usize; 4] = [2, 4, 8, 16];

/// The name of the routine that does `action` to a buffer. All kernels of a file share one scope.
pub(crate) fn routine(action: &str, lanes: Option<usize>, buffer: &str, kernel: usize) -> String {
    format!("{action}{}_{buffer}k{kernel}", lanes.map(|count| count.to_string()).unwrap_or_default())
}

/// The lines that find where each argument starts in its binding, in elements. `offset` gives the word with its bytes.
pub(crate) fn starts(interface: &Interface<'_>, offset: impl Fn(usize) -> String) -> Vec<String> {
    let line = |(buffer, name): (&Buffer, &String)| {
        let Place::Argument { position, .. } = buffer.place else { return None };
        let (start, bytes) = (routine("start", None, name, interface.number), buffer.dtype.bytes());
        Some(format!("{start} = elements_in({}, {bytes});", offset(position)))
    };
    interface.kernel.buffers.iter().zip(&interface.names).filter_map(line).collect()
}

/// All that the kernel's `text` needs.
pub(crate) fn declarations(syntax: &dyn Syntax, interface: &Interface<'_>, text: &str) -> String {
    let mentioned: HashSet<&str> = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_').collect();
    let (kernel, buffers) = (interface.number, || interface.kernel.buffers.iter().zip(&interface.names));
    // Threads that share a word must write it atomically.
    let needs_atomics = |(buffer, name): (&Buffer, &String)| {
        buffer.dtype.bytes() < 4 || mentioned.contains(&*routine("add", None, name, kernel))
    };
    let mut lines = vec![format!("@group(0) @binding(0) var<storage, read> table{kernel}: array<vec2u>;")];
    let mut routines = String::new();
    let mut reach = |words: &Words, (buffer, name): (&Buffer, &String), start: String| {
        let own = Type::stored(buffer.dtype, None);
        let reach = Reach { words, own, element: syntax.type_name(own), name, kernel, start };
        routines += &reach.routines(|name| mentioned.contains(name));
    };

    let is_argument = |(buffer, _): &(&Buffer, _)| matches!(buffer.place, Place::Argument { .. });
    let arguments: Vec<_> = buffers().filter(is_argument).collect();
    for (number, binding) in interface.bindings.iter().enumerate() {
        let is_atomic = binding.is_written && needs_atomics(arguments[binding.arguments[0]]);
        let words = Words { name: format!("buffer{number}k{kernel}"), is_atomic };
        let (slot, access) = (number + 1, if binding.is_written { "read_write" } else { "read" });
        lines.push(format!(
            "@group(0) @binding({slot}) var<storage, {access}> {}: array<{}>;",
            words.name,
            words.word()
        ));
        for &position in &binding.arguments {
            let start = routine("start", None, arguments[position].1, kernel);
            lines.push(format!("var<private> {start}: i32;"));
            reach(&words, arguments[position], start);
        }
    }

    let shared = || {
        buffers().filter_map(|it| if let Place::Shared { offset, .. } = it.0.place { Some((it, offset)) } else { None })
    };
    let words = Words { name: format!("shared{kernel}"), is_atomic: shared().any(|(it, _)| needs_atomics(it)) };
    let count = interface.kernel.scratch.constant() / 4;
    lines.extend((count > 0).then(|| format!("var<workgroup> {}: array<{}, {count}>;", words.name, words.word())));
    shared().for_each(|(it, offset)| reach(&words, it, (offset / it.0.dtype.bytes()).to_string()));
    lines.join("\n") + "\n" + &routines + "\n"
}

/// An array of words.
struct Words {
    name: String,
    is_atomic: bool,
}

impl Words {
    fn word(&self) -> &'static str {
        if self.is_atomic { "atomic<u32>" } else { "u32" }
    }

    fn read(&self, at: &str) -> String {
        if self.is_atomic { format!("atomicLoad(&{}[{at}])", self.name) } else { format!("{}[{at}]", self.name) }
    }

    fn write(&self, at: &str, value: &str) -> String {
        let name = &self.name;
        if self.is_atomic {
            format!("atomicStore(&{name}[{at}], {value});")
        } else {
            format!("{name}[{at}] = {value};")
        }
    }
}

/// A buffer that lies in some words. In its routines, `at` counts elements from the first word.
struct Reach<'a> {
    words: &'a Words,
    own: Type,
    /// What WGSL holds an element in.
    element: String,
    name: &'a str,
    kernel: usize,
    start: String,
}

impl Reach<'_> {
    fn routines(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let mut text = String::new();
        for lanes in [None].into_iter().chain(LANES.map(Some)) {
            let value = lanes.map_or(self.element.clone(), |_| Type { lanes, ..self.own }.to_string());
            for action in ["load", "store", "add"] {
                let name = routine(action, lanes, self.name, self.kernel);
                if !is_wanted(&name) {
                    continue;
                }
                let each = || (0..lanes.unwrap_or(1)).map(|lane| format!("(at + {lane}u)"));
                let body = match (action, lanes) {
                    ("load", None) => vec![format!("return {};", self.load("at"))],
                    ("load", _) => vec![format!("return {value}(array({}));", list(each().map(|at| self.load(&at))))],
                    ("store", None) => self.store("at", "value"),
                    ("store", Some(count)) => self.store_lanes(count),
                    _ => self.add(),
                };
                let rest = if action == "load" { format!(") -> {value}") } else { format!(", value: {value})") };
                let (start, body) = (&self.start, body.join("\n    "));
                text +=
                    &format!("\nfn {name}(offset: i32{rest} {{\n    let at = u32({start} + offset);\n    {body}\n}}\n");
            }
        }
        text
    }

    /// For a narrow element: its word, and its lowest bit.
    fn field(&self, at: &str) -> (String, String) {
        let (count, bits) = (4 / self.own.bytes(), 8 * self.own.bytes());
        (format!("{at} / {count}u"), format!("({at} % {count}u * {bits}u)"))
    }

    fn load(&self, at: &str) -> String {
        let (own, read) = (self.own, |at: &str| self.words.read(at));
        match own.bytes() {
            8 => format!("unpack_{own}(vec2({}, {}))", read(&format!("2u * {at}")), read(&format!("2u * {at} + 1u"))),
            4 => format!("bitcast<{own}>({})", read(at)),
            _ => {
                let (word, bit) = self.field(at);
                format!("wrap_{own}(bitcast<i32>({} >> {bit}))", read(&word))
            }
        }
    }

    fn store(&self, at: &str, value: &str) -> Vec<String> {
        let (own, words) = (self.own, self.words);
        match own.bytes() {
            8 => [("x", 0), ("y", 1)]
                .map(|(half, step)| {
                    words.write(&format!("2u * {at} + {step}u"), &format!("pack_{own}({value}).{half}"))
                })
                .into(),
            4 => vec![words.write(at, &format!("bitcast<u32>({value})"))],
            bytes => {
                let ((word, bit), ones, name) = (self.field(at), (1 << (8 * bytes)) - 1, &words.name);
                vec![
                    format!("atomicAnd(&{name}[{word}], ~({ones:#x}u << {bit}));"),
                    format!("atomicOr(&{name}[{word}], u32({value} & {ones:#x}) << {bit});"),
                ]
            }
        }
    }

    /// A vector is aligned, so narrow lanes that fill words are stored whole.
    fn store_lanes(&self, count: usize) -> Vec<String> {
        let (per_word, bits) = (4 / self.own.bytes(), 8 * self.own.bytes());
        let value = |lane: usize| format!("value.lanes[{lane}]");
        if per_word <= 1 || count < per_word {
            return (0..count).flat_map(|lane| self.store(&format!("(at + {lane}u)"), &value(lane))).collect();
        }
        let word = |number: usize| {
            let ones = (1 << bits) - 1;
            let field =
                |part: usize| format!("(u32({} & {ones:#x}) << {}u)", value(number * per_word + part), part * bits);
            let fields: Vec<String> = (0..per_word).map(field).collect();
            self.words.write(&format!("at / {per_word}u + {number}u"), &fields.join(" | "))
        };
        (0..count / per_word).map(word).collect()
    }

    /// For elements of 4 bytes.
    fn add(&self) -> Vec<String> {
        let (own, word) = (self.own, format!("&{}[at]", self.words.name));
        if !own.dtype.is_float() {
            return vec![format!("atomicAdd({word}, bitcast<u32>(value));")];
        }
        vec![
            format!("var old = atomicLoad({word});"),
            "loop {".to_owned(),
            format!(
                "    let swap = atomicCompareExchangeWeak({word}, old, bitcast<u32>(bitcast<{own}>(old) + value));"
            ),
            "    if (swap.exchanged) { break; }".to_owned(),
            "    old = swap.old_value;".to_owned(),
            "}".to_owned(),
        ]
    }
}
