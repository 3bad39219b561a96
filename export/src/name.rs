//! The library's name, which is also the name of its main C function.

use std::path::{self, Path};

use tenweft_abi::{Error, Result, bail};
use tenweft_runtime::{Platform, is_in_c_library};

/// The keywords of C and C++, and the names of types and libraries that an export relies on.
const RESERVED: &str = "alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return \
    co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do double \
    dynamic_cast else enum explicit export extern false float for friend goto if inline int linux long main mutable namespace \
    new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict \
    return short signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try \
    typedef typeid typename typeof union unix unsigned using virtual void volatile wchar_t while xor xor_eq \
    Bound DLDataType DLDevice DLTensor NULL Parallel Tensors assert complex c cuda dl m pthread";
/// Windows's devices, the libraries that every program has loaded, and macros of `windows.h`. Case does not matter in a file's name.
const RESERVED_ON_WINDOWS: &str = "aux con nul prn com1 com2 com3 com4 com5 com6 com7 com8 com9 lpt1 lpt2 lpt3 lpt4 lpt5 lpt6 \
    lpt7 lpt8 lpt9 kernel32 kernelbase msvcrt ntdll ucrtbase user32 far max min near small";
/// The endings of a library's other names, and of C's types.
const ENDINGS: &str = "_bind _bound _error _free _run _set_stream _set_threads _shapes _t";

/// The last part of `path`, if that can be the name of a C function and its library.
pub(crate) fn of_path(path: &Path, platform: Platform) -> Result<String> {
    // `file_name` would take the name of a folder that is written with a final slash.
    let is_folder = path.to_string_lossy().ends_with(path::is_separator);
    let name = match path.file_name() {
        Some(name) if !is_folder => name.to_string_lossy().into_owned(),
        _ => String::new(),
    };
    check(&name, platform).map_err(|error| error.context(format!("cannot export to {}", path.display())))?;
    Ok(name)
}

fn check(name: &str, platform: Platform) -> Result<()> {
    if !is_identifier(name) {
        let error = Error::invalid(format!("`{name}` is not a name for a C function"));
        return Err(error.help("end the path in a name of letters, digits and `_`, such as build/model"));
    }
    if let Some(ending) = ENDINGS.split(' ').find(|ending| name.ends_with(ending)) {
        bail!("`{name}` ends in `{ending}`, so it could clash with a name of another library");
    }
    let is_of_windows = RESERVED_ON_WINDOWS.split_whitespace().any(|word| word.eq_ignore_ascii_case(name));
    if is_taken(name) || (platform.is_windows() && is_of_windows) {
        let error = Error::invalid(format!("`{name}` already has a meaning in C, or to the system"));
        return Err(error.help(format!("choose another name, such as my_{name}")));
    }
    Ok(())
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

/// DLPack's constants start with `kDL`, and the support code's functions with `tenweft`.
fn is_taken(name: &str) -> bool {
    name.starts_with("kDL")
        || name.to_lowercase().starts_with("tenweft")
        || RESERVED.split_whitespace().any(|word| word == name)
        || is_in_c_library(name)
}
