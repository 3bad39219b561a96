//! `tenweft devices`.

use tenweft::{Device, Target};

/// A line for each device that is here, and for each backend that has none.
pub fn list() -> String {
    let line = |name: &str| match Device::open(name) {
        Ok(device) => format!("{name:10} {device:?}\n"),
        Err(error) => format!("{name:10} unavailable: {}\n", error.to_string().replace("\n  = help:", ";")),
    };
    let further = |backend: &'static str| {
        let names = (1..).map(move |number: usize| format!("{backend}:{number}"));
        names.take_while(move |name| backend != "nvptx" && Device::open(name).is_ok())
    };
    let gpus = Target::GPU_NAMES.into_iter().flat_map(|name| [name.to_owned()].into_iter().chain(further(name)));
    let names = ["cpu", "reference"].into_iter().map(String::from).chain(gpus);
    names.map(|name| line(&name)).collect()
}
