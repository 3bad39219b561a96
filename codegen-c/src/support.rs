//! The types and routines that kernels call, instantiated from the templates in `support/` as they are needed.
//!
//! A template starts with `//> names: conditions`. `exp_f32x16` takes the first template called `exp`
//! whose conditions all hold for `f32x16`; `a|b` holds if either does. `type` defines the type itself,
//! and a template without conditions has no suffix. [`Wanted::fill`] lists the `$` placeholders.

use std::sync::OnceLock;

use rustc_hash::FxHashSet;
use tenweft_abi::{CpuFeature, DType, Target, list};

use crate::dialect::Dialect;
use crate::types::Type;

/// What the GPUs' dialects of C share. They go before [`C_TEMPLATES`].
pub static GPU_TEMPLATES: Templates = Templates::new(&[include_str!("support/gpu.h")]);

/// Those of C.
pub static C_TEMPLATES: Templates = Templates::new(&[
    include_str!("support/types.h"),
    include_str!("support/memory.h"),
    include_str!("support/shuffles.h"),
    include_str!("support/arithmetic.h"),
    include_str!("support/casts.h"),
    include_str!("support/functions.h"),
]);

/// Files of templates, which are parsed when they are first needed.
pub struct Templates {
    files: &'static [&'static str],
    parsed: OnceLock<Vec<Template>>,
}

struct Template {
    names: &'static str,
    conditions: &'static str,
    text: &'static str,
}

impl Templates {
    /// Earlier templates win.
    pub const fn new(files: &'static [&'static str]) -> Self {
        Self { files, parsed: OnceLock::new() }
    }

    fn all(&self) -> &[Template] {
        let parse = |section: &'static str| {
            let (heading, text) = section.split_once('\n')?;
            let (names, conditions) = heading.split_once(':').unwrap_or((heading, ""));
            Some(Template { names: names.trim(), conditions, text: text.trim_end() })
        };
        self.parsed
            .get_or_init(|| self.files.iter().flat_map(|file| file.split("//>").skip(1)).filter_map(parse).collect())
    }
}

/// A routine or a type that some code mentions.
struct Wanted<'a> {
    name: &'a str,
    suffix: Option<Type>,
}

impl<'a> Wanted<'a> {
    fn parse(identifier: &'a str) -> Self {
        let (name, suffix) = identifier.rsplit_once('_').unwrap_or(("type", identifier));
        Type::parse(suffix)
            .map_or(Self { name: identifier, suffix: None }, |suffix| Self { name, suffix: Some(suffix) })
    }

    fn template(&self, Support { dialect, target }: Support<'_>) -> Option<&'static Template> {
        let holds = |condition: &str, own: Type| match condition {
            "vector" | "scalar" => own.lanes.is_some() == (condition == "vector"),
            "x4" | "x8" | "x16" => own.lanes == condition[1..].parse().ok(),
            "float" => matches!(own.dtype, DType::F32 | DType::F64),
            "integer" => !own.dtype.is_float(),
            "x86" => target.instructions().has(CpuFeature::Avx2),
            "register" => (16..=target.vector_bytes()).contains(&own.bytes()),
            "f32-register" => (16..=target.vector_bytes()).contains(&own.of(DType::F32).bytes()),
            _ => [own.dtype.name(), target.instructions().name()].contains(&condition),
        };
        let fits = |template: &&Template| {
            let mut groups = template.conditions.split_whitespace();
            let suits = |own| groups.all(|group| group.split('|').any(|condition| holds(condition, own)));
            template.names.split(' ').any(|name| name == self.name)
                && template.conditions.is_empty() == self.suffix.is_none()
                && self.suffix.is_none_or(suits)
        };
        // C's vector routines are in GCC's extensions.
        let is_foreign = dialect.gpu.is_some() && self.suffix.is_some_and(|own| own.lanes.is_some());
        let usable = dialect.templates.iter().filter(|it| !(is_foreign && std::ptr::eq(**it, &C_TEMPLATES)));
        usable.flat_map(|it| it.all()).find(fits)
    }

    fn fill(&self, text: &str, dialect: &Dialect) -> String {
        let Some(own) = self.suffix else { return text.to_owned() };
        let integer = [DType::I8, DType::I16, DType::I32, DType::I64][own.dtype.bytes().ilog2() as usize];
        let is_single = own.dtype == DType::F32;
        let placeholders = [
            ("$NAME", self.name.to_owned()),
            ("$MATH_", dialect.math_affixes[0].to_owned()),
            ("$BITS", (8 * own.dtype.bytes()).to_string()),
            ("$BYTES", own.dtype.bytes().to_string()),
            ("$LANES", own.lanes.unwrap_or(1).to_string()),
            ("$BEYOND", (own.lanes.unwrap_or(1) + 1).to_string()),
            ("$ALIGNMENT", own.bytes().min(16).to_string()),
            ("$V", own.to_string()),
            // The type of one element, as the language calls it.
            ("$T", dialect.syntax.type_name(own.element())),
            // With as many lanes: signed integers of the same width, masks, and `f32`.
            ("$I", own.of(integer).to_string()),
            ("$M", own.of(DType::I32).to_string()),
            ("$F", own.of(DType::F32).to_string()),
            // The suffixes of x86 instructions and of C's math functions.
            ("$p", if own.dtype.bytes() == 4 { "ps" } else { "pd" }.to_owned()),
            ("$f", if is_single { dialect.math_affixes[1] } else { "" }.to_owned()),
        ];
        // `$EACH<f(#)>` is `f(0), f(1)` and so on for every lane.
        let each = |(number, part): (usize, &str)| match part.split_once('>').filter(|_| number > 0) {
            Some((item, rest)) => {
                list((0..own.lanes.unwrap_or(1)).map(|lane| item.replace('#', &lane.to_string()))) + rest
            }
            None => part.to_owned(),
        };
        let text: String = text.split("$EACH<").enumerate().map(each).collect();
        placeholders.iter().fold(text, |text, (placeholder, value)| text.replace(placeholder, value))
    }
}

/// The routines of one dialect on one target.
#[derive(Clone, Copy)]
pub(crate) struct Support<'a> {
    pub dialect: &'a Dialect,
    pub target: &'a Target,
}

impl Support<'_> {
    /// Whether there is a routine `name` for this type.
    pub fn has(self, name: &str, suffix: Type) -> bool {
        Wanted { name, suffix: Some(suffix) }.template(self).is_some()
    }

    /// `code`, after the definitions of all that it mentions.
    pub fn prepend(self, code: &str) -> String {
        let mut source = format!("// Generated by tenweft for {}.\n{}", self.target, self.dialect.directives);
        self.define_all(code, &mut FxHashSet::default(), &mut source);
        source + code
    }

    fn define_all(self, code: &str, seen: &mut FxHashSet<String>, source: &mut String) {
        let lines = code.lines().map(|line| line.split("//").next().unwrap_or(line));
        for identifier in lines.flat_map(|line| line.split(|it: char| !it.is_ascii_alphanumeric() && it != '_')) {
            if !seen.contains(identifier) {
                seen.insert(identifier.to_owned());
                let wanted = Wanted::parse(identifier);
                if let Some(template) = wanted.template(self) {
                    let definition = wanted.fill(template.text, self.dialect);
                    self.define_all(&definition, seen, source);
                    source.extend([if definition.contains('\n') { "\n" } else { "" }, &definition, "\n"]);
                }
            }
        }
    }
}
