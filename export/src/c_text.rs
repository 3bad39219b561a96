//! Spells strings and lists in C.

use std::fmt::Display;

use tenweft_abi::list;

/// A C string that holds exactly these bytes, whatever they are. The assembler reads it the same way.
pub(crate) fn literal(text: impl AsRef<[u8]>) -> String {
    let mut literal = String::from('"');
    for &byte in text.as_ref() {
        // A question mark could start a trigraph.
        let is_plain = (b' '..=b'~').contains(&byte) && !b"\"\\?".contains(&byte);
        if is_plain {
            literal.push(char::from(byte));
        } else {
            literal += &format!("\\{byte:03o}");
        }
    }
    literal + "\""
}

/// An array's initializer. It has a last element that is not used, since C has no empty arrays.
pub(crate) fn array<T: Display>(elements: impl IntoIterator<Item = T>) -> String {
    let elements: String = elements.into_iter().map(|element| format!("{element}, ")).collect();
    format!("{{{elements}0}}")
}

/// The initializer of a `LIST(c_type)`, which `support/plan.h` defines as a count and a pointer.
pub(crate) fn counted<T: Display>(c_type: &str, elements: impl IntoIterator<Item = T>) -> String {
    let elements: Vec<T> = elements.into_iter().collect();
    if elements.is_empty() {
        return "{0, NULL}".to_owned();
    }
    format!("{{{}, (const {c_type}[]){{{}}}}}", elements.len(), list(&elements))
}
