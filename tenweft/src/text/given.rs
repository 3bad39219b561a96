//! Finds what a program must be given, before any type is known.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::DType;

use super::expression::bare_words;
use super::syntax::{Declaration, Name, NodeKind, Statement, Syntax};

/// An input or a param of a program.
#[doc(hidden)]
pub struct Given {
    pub name: String,
    pub is_param: bool,
    /// As the program spells it, if it states the type.
    pub dtype: Option<String>,
}

pub(super) fn of(syntax: &Syntax) -> Vec<Given> {
    let (mut declarations, mut names) = (FxHashMap::<&str, &Declaration>::default(), Vec::<&Name>::new());
    let mut others = FxHashSet::<&str>::default();
    let words = syntax.nodes.iter().flat_map(|node| bare_words(syntax, &node.kind));
    let (dtypes, asked_about): (FxHashSet<_>, _) =
        words.partition(|&id| syntax.name(id).is_some_and(|name| name.text.parse::<DType>().is_ok()));
    names.extend(asked_about.into_iter().filter_map(|id| syntax.name(id)));
    for statement in &syntax.statements {
        others.extend(statement.defines().iter().filter(|_| !statement.is_scatter()).map(|name| &*name.text));
        match statement {
            Statement::Declaration(declaration) => {
                let sizes = declaration.declared.iter().flat_map(|(_, sizes)| sizes);
                others.extend(sizes.filter_map(|size| syntax.name(size.end - 1)).map(|name| &*name.text));
                declarations.insert(&declaration.name.text, declaration);
                names.push(&declaration.name);
            }
            Statement::Output(listed) => names.extend(listed),
            Statement::Operator(_, value) => {
                names.extend(value.clone().filter(|id| !dtypes.contains(id)).filter_map(|id| syntax.name(id)))
            }
            // A name that stands alone there is an axis or a size.
            Statement::Index(_) => {}
        }
    }
    names.extend(
        syntax.nodes.iter().filter_map(|node| if let NodeKind::Read(name, _) = &node.kind { Some(name) } else { None }),
    );
    names.sort_by_key(|name| name.span.start);
    let given = |name: &Name| {
        let declaration = declarations.get(&*name.text);
        let dtype = declaration.and_then(|it| Some(it.declared.as_ref()?.0.text.clone()));
        Given { name: name.text.clone(), is_param: declaration.is_some_and(|it| it.is_param), dtype }
    };
    names.into_iter().filter(|name| others.insert(&name.text)).map(given).collect()
}
