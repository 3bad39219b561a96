//! Finds what a program must be given, before any type is known.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::DType;

use crate::syntax::{Name, NodeId, NodeKind, Statement, Syntax};
use crate::words::words_of;

/// An input or a param of a program.
pub struct Given {
    /// The name in the program.
    pub name: String,
    /// Whether a `param` statement declares it.
    pub is_param: bool,
    /// The dtype as the program spells it, if the program states the type.
    pub dtype: Option<String>,
}

/// The tensors that the program mentions and does not define, in the order of their first mention.
pub(crate) fn find(syntax: &Syntax) -> Vec<Given> {
    let declarations: FxHashMap<&str, _> =
        syntax.declarations().map(|declaration| (declaration.name.text.as_str(), declaration)).collect();
    let mut mentions = mentioned_tensors(syntax);
    mentions.sort_by_key(|name| name.span.start);

    let mut known = defined_names(syntax);
    let mut given = Vec::new();
    for name in mentions {
        if !known.insert(&name.text) {
            continue;
        }
        let declaration = declarations.get(name.text.as_str());
        let stated_type = declaration.and_then(|declaration| declaration.stated_type.as_ref());
        given.push(Given {
            name: name.text.clone(),
            is_param: declaration.is_some_and(|declaration| declaration.is_param),
            dtype: stated_type.map(|stated| stated.dtype.text.clone()),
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

/// Every name that may stand for a tensor, with repeats.
fn mentioned_tensors(syntax: &Syntax) -> Vec<&Name> {
    let mut names = Vec::new();
    let mut dtypes: FxHashSet<NodeId> = FxHashSet::default();
    for node in &syntax.nodes {
        if let NodeKind::Read(name, _) = &node.kind {
            names.push(name);
        }
        for word in words_of(syntax, &node.kind) {
            let Some(name) = syntax.name(word) else { continue };
            if name.text.parse::<DType>().is_ok() {
                dtypes.insert(word);
            } else {
                names.push(name);
            }
        }
    }
    for statement in &syntax.statements {
        match statement {
            Statement::Declaration(declaration) => names.push(&declaration.name),
            Statement::Output(listed) => names.extend(listed),
            Statement::Operator(_, value) => {
                names.extend(value.clone().filter(|id| !dtypes.contains(id)).filter_map(|id| syntax.name(id)));
            }
            // A name that stands alone in an index statement is an axis or a size.
            Statement::Index(_) => {}
        }
    }
    names
}
