//! Tests programs and traces that were damaged at random.
//! `tests/checks/stress/fuzz` searches longer, guided by coverage.

use std::{fs, panic};

use proptest::prelude::{Rng, RngExt};
use proptest::test_runner::{RngAlgorithm, TestRng};
use tenweft::Result;
use tenweft_tests::{conformance, fuzz, setting};

const EDGES: [&str; 8] = ["0", "1", "-1", "17", "2147483648", "9223372036854775807", "1e400", "é"];

fn programs() -> Vec<String> {
    conformance::programs(&crate::conformance::folder()).unwrap()
}

/// Splits a text into runs of letters and digits, and single other characters.
fn words(text: &str) -> Vec<&str> {
    let pieces = text.split_inclusive(|character: char| !character.is_alphanumeric() && character != '_');
    pieces
        .flat_map(|piece| {
            <[_; 2]>::from(piece.split_at(piece.trim_end_matches(|character: char| !character.is_alphanumeric()).len()))
        })
        .filter(|word| !word.is_empty())
        .collect()
}

/// Picks two texts, and damages the first: it changes a number, inserts words of the second, or replaces a word.
fn damage(texts: &[String], random: &mut impl Rng) -> String {
    let mut damaged = words(&texts[random.random_range(..texts.len())]);
    let donor = words(&texts[random.random_range(..texts.len())]);
    let at = random.random_range(..damaged.len().max(1));
    let from = random.random_range(..donor.len().max(1));
    let words_to_next_number = damaged.iter().skip(at).position(|word| word.parse::<u64>().is_ok());
    match (random.random_range(0..4), words_to_next_number) {
        (0 | 1, Some(ahead)) => damaged[at + ahead] = EDGES[random.random_range(..EDGES.len())],
        (2, _) => drop(damaged.splice(at..at, donor.into_iter().skip(from).take(3))),
        _ => drop(damaged.splice(at..damaged.len().min(at + 1), donor.get(from).copied())),
    }
    damaged.concat()
}

fn assert_survives_damage(texts: &[String], take: fn(&str) -> Result<String>) {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let count = setting("TEXTS", 1000);
    let is_taken = |text: &String| panic::catch_unwind(|| take(text).is_ok()).unwrap_or_else(|_| panic!("on:\n{text}"));
    let taken = (0..count).map(|_| damage(texts, &mut random)).filter(is_taken).count();
    assert!(taken > count / 20 && taken < count, "{taken} of {count} were taken");
}

#[test]
fn damaged_programs_are_compiled_or_refused() {
    assert_survives_damage(&programs(), fuzz::program);
}

/// Few of the conformance cases have these, so they get a round of their own.
#[test]
fn damaged_slices_functions_and_loops_are_compiled_or_refused() {
    let mut texts = programs();
    texts.retain(|text| ["def ", "for ", "[:", "...", "None"].iter().any(|mark| text.contains(mark)));
    assert_survives_damage(&texts, fuzz::program);
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn damaged_traces_are_compiled_or_refused() {
    assert_survives_damage(&fuzz::traces().unwrap(), fuzz::trace);
}

#[test]
#[ignore = "tests/checks/stress/fuzz calls it"]
fn write_corpus() {
    for (kind, texts) in [("program", programs()), ("trace", fuzz::traces().unwrap())] {
        let folder = format!("{}/{kind}", std::env::var("CORPUS").unwrap());
        fs::create_dir_all(&folder).unwrap();
        for (number, text) in texts.iter().enumerate() {
            fs::write(format!("{folder}/{number}"), text).unwrap();
        }
    }
}
