//! Lets a front end name the stages that operators make for it, so that errors and profiles use the user's own names.

use std::cell::RefCell;

thread_local! {
    static NAME: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `define`, during which each computed stage that this thread makes is called `name`.
pub fn with_stage_name<T>(name: &str, define: impl FnOnce() -> T) -> T {
    /// Restores the name even if `define` panics.
    struct Outer(Option<String>);
    impl Drop for Outer {
        fn drop(&mut self) {
            NAME.set(self.0.take());
        }
    }
    let _outer = Outer(NAME.replace(Some(name.to_owned())));
    define()
}

/// The name of a computed stage that an operator would call `default`.
pub(crate) fn stage_name(default: &str) -> String {
    NAME.with_borrow(|name| name.as_deref().unwrap_or(default).to_owned())
}
