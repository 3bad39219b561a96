//! Stores what the tuner found, in one text file for each kind of hardware.
//!
//! ```text
//! tenweft-tuning 1
//! # DEVICE, MODEL
//! STAGE PARAMETER OPTION
//! program:HASH trials COUNT
//! ```
//!
//! Each line after the heading is a record of three words. A `#` starts a comment.

use std::path::PathBuf;

use tenweft_abi::plan::identifier;
use tenweft_abi::{Error, Result, Source, fingerprint};
use tenweft_runtime::{Location, cache, processor_model};
use tenweft_schedule::{Choices, Decisions, Parameter};

use crate::Device;

/// The words of a file's first line. A change to the format gets a new version number, and every earlier version must
/// still be read.
const HEADING: [&str; 2] = [cache::RECORDS_MARK, "1"];

/// The records for one device.
pub(crate) struct Records {
    hardware: String,
    path: PathBuf,
}

impl Records {
    /// Finds the file for a device. It is an error if the cache has no folder that the file could be written to.
    pub fn open(device: &Device) -> Result<Self> {
        let folder = cache::folder(cache::TUNING).ok_or_else(|| {
            Error::system("the tuner cannot keep its records, since the cache's folder cannot be used")
                .help("set TENWEFT_CACHE_DIR to a folder that only you can write to")
        })?;
        let model = match device.as_ref() {
            Location::Gpu(gpu) => gpu.name().to_owned(),
            // The thread count is left out, since it must not change a result's bits.
            _ => processor_model(),
        };
        // The model tells which instructions for narrow numbers there are, and stored records have none in their names.
        let target = device.target();
        let hardware = format!("{}, {model}", target.clone().with_instructions(target.instructions().without_dots()));
        Ok(Self { path: folder.join(identifier(&hardware) + ".txt"), hardware })
    }

    /// The choices that were recorded for a device. Records that cannot be read give a warning, and never fail a build.
    pub fn found(device: &Device) -> Choices {
        if !cache::has_folder(cache::TUNING) {
            return Choices::new();
        }
        match Self::open(device).and_then(|records| records.read()) {
            Ok(choices) => choices,
            Err(error) => {
                tracing::warn!(%error, "the tuning records are not used");
                Choices::new()
            }
        }
    }

    /// The key of the record that says how many trials a program has had. The default `decisions` identify the program.
    pub fn trial_count_key(decisions: &Decisions) -> Parameter {
        let stages: String = decisions.keys().map(|parameter| &*parameter.stage).collect();
        Parameter { stage: format!("program:{:016x}", fingerprint(&stages)), name: "trials".into() }
    }

    /// Reads all records. A file that does not exist has none.
    pub fn read(&self) -> Result<Choices> {
        if !self.path.exists() {
            return Ok(Choices::new());
        }
        let source = Source::read(&self.path)?;
        let mut lines = source.text().lines().filter(|line| !line.trim().is_empty());
        if lines.next().is_some_and(|heading| !heading.split_whitespace().eq(HEADING)) {
            let path = self.path.display();
            let heading = HEADING.join(" ");
            let message = format!("{path} does not start with `{heading}`: it is damaged, or from a later release");
            return Err(Error::invalid(message).help("delete it, or set TENWEFT_CACHE_DIR to another folder"));
        }
        let mut choices = Choices::new();
        for line in lines {
            let without_comment = line.split('#').next().unwrap_or_default();
            let words: Vec<&str> = without_comment.split_whitespace().collect();
            // A line that is not three words is skipped.
            if let [stage, name, option] = words[..] {
                choices.insert(Parameter { stage: stage.into(), name: name.into() }, option.to_owned());
            }
        }
        Ok(choices)
    }

    /// Reads the records, applies `change`, and replaces the file by a rename. A lock keeps the records of tuners that
    /// run at the same time from being lost.
    pub fn edit(&self, change: impl FnOnce(&mut Choices)) -> Result<()> {
        let cannot_write =
            |error: std::io::Error| Error::system(format!("cannot write {}: {error}", self.path.display()));
        let _lock = cache::lock(self.path.parent().unwrap_or(&self.path)).map_err(cannot_write)?;
        let mut choices = self.read()?;
        change(&mut choices);
        tracing::info!(path = %self.path.display(), "recording");
        let mut text = format!("{}\n# {}\n", HEADING.join(" "), self.hardware);
        for (Parameter { stage, name }, option) in choices {
            text += &format!("{stage} {name} {option}\n");
        }
        cache::write(&self.path, text.as_bytes()).map_err(cannot_write)
    }
}
