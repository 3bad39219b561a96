//! Finds what a program must be given, before any type is known.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::DType;

use crate::recur::step_function;
use crate::syntax::{Loop, Name, NodeId, NodeKind, Role, Statement, Syntax};
use crate::words::words_of;

/// An input or a param of a program.
pub struct Given {
    /// The name in the program.
    pub name: String,
    /// Whether a `param` statement declares it.
    pub is_param: bool,
    /// Whether it is a group, which stands for all params whose names start with this name and a `_`.
    pub is_group: bool,
    /// Whether the program states the shape.
    pub has_shape: bool,
    /// The dtype as the program spells it, if the program states it.
    pub dtype: Option<String>,
}

/// The tensors that the program mentions and does not define, in the order of their first mention.
pub(crate) fn find(syntax: &Syntax) -> Vec<Given> {
    let declarations: FxHashMap<&str, _> =
        syntax.declarations().map(|declaration| (declaration.name.text.as_str(), declaration)).collect();
    let mut mentions = mentioned_tensors(syntax);
    mentions.sort_by_key(|name| name.span.start);

    let mut known = defined_names(syntax);
    // A loop may give a declared input a new value.
    known.retain(|name| !declarations.contains_key(name));
    let mut given = Vec::new();
    for name in mentions {
        if !known.insert(&name.text) {
            continue;
        }
        let declaration = declarations.get(name.text.as_str());
        let stated_type = declaration.and_then(|declaration| declaration.stated_type.as_ref());
        let is_size = declaration.is_some_and(|declaration| declaration.role == Role::Size);
        let stated_dtype = stated_type.and_then(|stated| Some(stated.dtype.as_ref()?.text.clone()));
        given.push(Given {
            name: name.text.clone(),
            is_param: declaration.is_some_and(|declaration| matches!(declaration.role, Role::Param | Role::Group)),
            is_group: declaration.is_some_and(|declaration| declaration.role == Role::Group),
            has_shape: is_size || stated_type.is_some(),
            dtype: if is_size { Some(DType::I64.to_string()) } else { stated_dtype },
        });
    }
    given
}

/// The names of computed tensors and of sizes.
fn defined_names(syntax: &Syntax) -> FxHashSet<&str> {
    let mut names = syntax.computed_names();
    for declaration in syntax.declarations() {
        names.extend(syntax.size_names(declaration).map(|(_, name)| name.text.as_str()));
    }
    names
}

/// Every name that may stand for a tensor, with repeats. A function reads only what the top level has mentioned.
fn mentioned_tensors(syntax: &Syntax) -> Vec<&Name> {
    let mut names = Vec::new();
    let mut words: FxHashSet<NodeId> = FxHashSet::default();
    for node in syntax.outer_nodes() {
        if let NodeKind::Read(name, _) = &node.kind {
            names.push(name);
        }
        words.extend(step_function(syntax, &node.kind));
        for word in words_of(syntax, &node.kind) {
            let Some(name) = syntax.name(word) else { continue };
            if name.text.parse::<DType>().is_ok() {
                words.insert(word);
            } else {
                names.push(name);
            }
        }
    }
    for statement in syntax.outer_statements() {
        match statement {
            Statement::Declaration(declaration) => names.push(&declaration.name),
            Statement::Output(listed) => names.extend(listed),
            Statement::Operator(_, value)
            | Statement::Constant(_, value)
            | Statement::Loop(Loop { elements: value, .. }) => {
                names.extend(value.clone().filter(|id| !words.contains(id)).filter_map(|id| syntax.name(id)));
            }
            // A name that stands alone in an index statement or in a type is an axis or a size.
            Statement::Index(_) | Statement::Member(..) => {}
        }
    }
    names
}
