//! Prints the routines that load, store and update the elements of a buffer which lies in an array of 32-bit words.
//!
//! An element of 8 bytes is two words. A narrow element is a field of a word, which other threads may write at the same time.

use std::collections::HashSet;

use tenweft_abi::list;
use tenweft_codegen_c::Type;
use tenweft_schedule::ir::Reducer;

pub(crate) const WORD_BYTES: usize = 4;

/// A routine moves a scalar, or a vector of one of these lengths.
const LANES: [Option<usize>; 5] = [None, Some(2), Some(4), Some(8), Some(16)];

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Load,
    Store,
    /// Combines the element with a value, atomically.
    Combine(Reducer),
}

impl Action {
    pub const ATOMIC: [Self; 4] = [
        Self::Combine(Reducer::Sum),
        Self::Combine(Reducer::Prod),
        Self::Combine(Reducer::Max),
        Self::Combine(Reducer::Min),
    ];
    /// The name of the routine that does this to a buffer. It has the kernel's number, since all kernels of a file share one scope.
    pub fn routine(self, lanes: Option<usize>, buffer: &str, kernel: usize) -> String {
        let verb = match self {
            Self::Load => "load",
            Self::Store => "store",
            Self::Combine(reducer) => reducer.verb(),
        };
        format!("{verb}{}_{buffer}k{kernel}", lanes.map(|count| count.to_string()).unwrap_or_default())
    }
}

/// An array of words.
pub(crate) struct Words {
    pub name: String,
    pub is_atomic: bool,
}

impl Words {
    pub fn word_type(&self) -> &'static str {
        if self.is_atomic { "atomic<u32>" } else { "u32" }
    }

    fn read(&self, word: &str) -> String {
        let name = &self.name;
        if self.is_atomic { format!("atomicLoad(&{name}[{word}])") } else { format!("{name}[{word}]") }
    }

    fn write(&self, word: &str, value: &str) -> String {
        let name = &self.name;
        if self.is_atomic {
            format!("atomicStore(&{name}[{word}], {value});")
        } else {
            format!("{name}[{word}] = {value};")
        }
    }
}

/// A buffer that lies in some words. In its routines, `at` counts elements from the first word.
pub(crate) struct BufferView<'a> {
    pub words: &'a Words,
    /// The type of an element.
    pub ty: Type,
    /// The WGSL type that holds an element.
    pub held_in: String,
    pub name: &'a str,
    pub kernel: usize,
    /// The value of `at` for the buffer's first element.
    pub start: String,
}

/// Where a narrow element is.
struct Field {
    word: String,
    lowest_bit: String,
}

impl BufferView<'_> {
    /// The definitions of those routines whose names are `mentioned`.
    pub fn routines(&self, mentioned: &HashSet<&str>) -> String {
        let mut text = String::new();
        for lanes in LANES {
            for action in [Action::Load, Action::Store].into_iter().chain(Action::ATOMIC) {
                let name = action.routine(lanes, self.name, self.kernel);
                if mentioned.contains(&*name) {
                    text += &self.routine(&name, action, lanes);
                }
            }
        }
        text
    }

    fn routine(&self, name: &str, action: Action, lanes: Option<usize>) -> String {
        let value_type = if lanes.is_some() { Type { lanes, ..self.ty }.to_string() } else { self.held_in.clone() };
        let signature = match action {
            Action::Load => format!("fn {name}(offset: i32) -> {value_type}"),
            Action::Store | Action::Combine(_) => format!("fn {name}(offset: i32, value: {value_type})"),
        };
        let body = match (action, lanes) {
            (Action::Load, None) => vec![format!("return {};", self.load("at"))],
            (Action::Load, Some(count)) => {
                let elements = list((0..count).map(|lane| self.load(&at_lane(lane))));
                vec![format!("return {value_type}(array({elements}));")]
            }
            (Action::Store, None) => self.store("at", "value"),
            (Action::Store, Some(count)) => self.store_lanes(count),
            (Action::Combine(reducer), _) => self.combine(reducer),
        };
        format!("\n{signature} {{\n    let at = u32({} + offset);\n    {}\n}}\n", self.start, body.join("\n    "))
    }

    fn bits(&self) -> usize {
        8 * self.ty.bytes()
    }

    /// How many narrow elements a word has.
    fn per_word(&self) -> usize {
        WORD_BYTES / self.ty.bytes()
    }

    /// The bits of a narrow element in the lowest field, as a number in WGSL.
    fn field_mask(&self) -> String {
        format!("{:#x}", (1 << self.bits()) - 1)
    }

    fn field(&self, at: &str) -> Field {
        let per_word = self.per_word();
        Field { word: format!("{at} / {per_word}u"), lowest_bit: format!("({at} % {per_word}u * {}u)", self.bits()) }
    }

    fn load(&self, at: &str) -> String {
        let Self { ty, words, .. } = self;
        match ty.bytes() {
            8 => {
                let low = words.read(&format!("2u * {at}"));
                let high = words.read(&format!("2u * {at} + 1u"));
                format!("unpack_{ty}(vec2({low}, {high}))")
            }
            4 => format!("bitcast<{ty}>({})", words.read(at)),
            _ => {
                let Field { word, lowest_bit } = self.field(at);
                format!("wrap_{ty}(bitcast<i32>({} >> {lowest_bit}))", words.read(&word))
            }
        }
    }

    fn store(&self, at: &str, value: &str) -> Vec<String> {
        let Self { ty, words, .. } = self;
        match ty.bytes() {
            8 => vec![
                words.write(&format!("2u * {at} + 0u"), &format!("pack_{ty}({value}).x")),
                words.write(&format!("2u * {at} + 1u"), &format!("pack_{ty}({value}).y")),
            ],
            4 => vec![words.write(at, &format!("bitcast<u32>({value})"))],
            _ => {
                let Field { word, lowest_bit } = self.field(at);
                let mask = self.field_mask();
                vec![
                    format!("atomicAnd(&{}[{word}], ~({mask}u << {lowest_bit}));", words.name),
                    format!("atomicOr(&{}[{word}], u32({value} & {mask}) << {lowest_bit});", words.name),
                ]
            }
        }
    }

    /// A vector is aligned, so narrow lanes that fill words are stored as whole words.
    fn store_lanes(&self, count: usize) -> Vec<String> {
        let per_word = self.per_word();
        if per_word <= 1 || count < per_word {
            return (0..count).flat_map(|lane| self.store(&at_lane(lane), &format!("value.lanes[{lane}]"))).collect();
        }
        let mask = self.field_mask();
        let mut lines = Vec::new();
        for word in 0..count / per_word {
            let mut fields = Vec::new();
            for part in 0..per_word {
                fields.push(format!(
                    "(u32(value.lanes[{}] & {mask}) << {}u)",
                    word * per_word + part,
                    part * self.bits()
                ));
            }
            lines.push(self.words.write(&format!("at / {per_word}u + {word}u"), &fields.join(" | ")));
        }
        lines
    }

    /// Lowering lets threads combine only elements of 4 bytes. All but a sum of integers compare and exchange, since the
    /// words are unsigned integers.
    fn combine(&self, reducer: Reducer) -> Vec<String> {
        let ty = self.ty;
        let word = format!("&{}[at]", self.words.name);
        if reducer == Reducer::Sum && !ty.dtype.is_float() {
            return vec![format!("atomicAdd({word}, bitcast<u32>(value));")];
        }
        let combined = match reducer {
            Reducer::Sum => format!("bitcast<{ty}>(old) + value"),
            Reducer::Prod => format!("bitcast<{ty}>(old) * value"),
            Reducer::Max | Reducer::Min => format!("{}_{ty}(bitcast<{ty}>(old), value)", reducer.verb()),
        };
        vec![
            format!("var old = atomicLoad({word});"),
            "loop {".to_owned(),
            format!("    let combined = bitcast<u32>({combined});"),
            "    if (combined == old) { break; }".to_owned(),
            format!("    let swap = atomicCompareExchangeWeak({word}, old, combined);"),
            "    if (swap.exchanged) { break; }".to_owned(),
            "    old = swap.old_value;".to_owned(),
            "}".to_owned(),
        ]
    }
}

fn at_lane(lane: usize) -> String {
    format!("(at + {lane}u)")
}
