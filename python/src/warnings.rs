//! Collects the warnings that tenweft logs. They reach Python afterwards, since raising one needs the GIL, and may fail.

use std::fmt::Debug;
use std::sync::mpsc::{self, Sender};

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The result of `work`, and the text of each warning that it logged.
pub fn collect<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let (sender, receiver) = mpsc::channel();
    let subscriber = tracing_subscriber::registry().with(LevelFilter::WARN).with(Collector(sender));
    let result = tracing::subscriber::with_default(subscriber, work);
    (result, receiver.try_iter().collect())
}

struct Collector(Sender<String>);

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            name => parts.push(format!("{name}: {value:?}")),
        });
        // The receiver outlives the work.
        let _ = self.0.send(parts.join("; "));
    }
}
