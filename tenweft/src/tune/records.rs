//! What the tuner found: one text file for each kind of hardware, with a line for each parameter of a kernel.

use std::io::Write;
use std::path::PathBuf;

use tenweft_abi::plan::identifier;
use tenweft_abi::{Error, Result, Source, fingerprint, list};
use tenweft_runtime::{Location, cache};
use tenweft_schedule::{Choices, Decisions, Parameter};

use crate::Device;

/// The words of a file's first line. A change to the format gets a new number, and every earlier one must still be read.
const HEADING: [&str; 2] = [cache::RECORDS_MARK, "1"];

/// The records for one device.
pub(crate) struct Records {
    hardware: String,
    path: PathBuf,
}

impl Records {
    /// An error if none could be written.
    pub fn open(device: &Device) -> Result<Self> {
        let folder = cache::folder(cache::TUNING).ok_or_else(|| {
            Error::system("the tuner cannot keep its records, since the cache's folder cannot be used")
                .help("set TENWEFT_CACHE_DIR to a folder that only you can write to")
        })?;
        let model = match device.as_ref() {
            Location::Gpu(gpu) => gpu.name().to_owned(),
            // Not the thread count, which must not change a result's bits.
            _ => processor(),
        };
        let hardware = format!("{device}, {model}");
        Ok(Self { path: folder.join(identifier(&hardware) + ".txt"), hardware })
    }

    /// What was found for this device. A build never fails for its records.
    pub fn found(device: &Device) -> Choices {
        let read = || Self::open(device)?.read();
        if !cache::has_folder(cache::TUNING) {
            return Choices::new();
        }
        read().inspect_err(|error| tracing::warn!(%error, "the tuning records are not used")).unwrap_or_default()
    }

    /// The record that says how many trials a program with these parameters has had.
    pub fn mark(decisions: &Decisions) -> Parameter {
        let stages: String = decisions.keys().map(|parameter| &*parameter.stage).collect();
        Parameter { stage: format!("program:{:016x}", fingerprint(&stages)), name: "trials".into() }
    }

    /// A line that is not three words is skipped.
    pub fn read(&self) -> Result<Choices> {
        if !self.path.exists() {
            return Ok(Choices::new());
        }
        let source = Source::read(&self.path)?;
        let mut lines = source.text().lines().filter(|line| !line.trim().is_empty());
        if lines.next().is_some_and(|heading| !heading.split_whitespace().eq(HEADING)) {
            let (path, heading) = (self.path.display(), HEADING.join(" "));
            let message = format!("{path} does not start with `{heading}`: it is damaged, or from a later release");
            return Err(Error::invalid(message).help("delete it, or set TENWEFT_CACHE_DIR to another folder"));
        }
        let record = |line: &str| match line.split('#').next()?.split_whitespace().collect::<Vec<_>>()[..] {
            [stage, name, option] => Some((Parameter { stage: stage.into(), name: name.into() }, option.to_owned())),
            _ => None,
        };
        Ok(lines.filter_map(record).collect())
    }

    /// The file is replaced by rename, under a lock that keeps other tuners' records.
    pub fn edit(&self, change: impl FnOnce(&mut Choices)) -> Result<()> {
        let failed = |error: std::io::Error| Error::system(format!("cannot write {}: {error}", self.path.display()));
        let _lock = cache::lock(self.path.parent().unwrap_or(&self.path)).map_err(failed)?;
        let (mut choices, mut text) = (self.read()?, Vec::new());
        change(&mut choices);
        tracing::info!(path = %self.path.display(), "recording");
        writeln!(text, "{}\n# {}", HEADING.join(" "), self.hardware).map_err(failed)?;
        for (Parameter { stage, name }, option) in choices {
            writeln!(text, "{stage} {name} {option}").map_err(failed)?;
        }
        cache::write(&self.path, &text).map_err(failed)
    }
}

/// The processor's name and model numbers, which a virtual machine's name leaves out.
fn processor() -> String {
    let report = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let first = report.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
    let telling = first.filter_map(|(key, value)| match key.trim() {
        "model name" => Some(value.trim().to_owned()),
        key @ ("cpu family" | "model" | "CPU part") => Some(format!("{key} {}", value.trim())),
        _ => None,
    });
    list(telling)
}
