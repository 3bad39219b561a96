//! Programs and traces that were damaged at random. `tests/checks/stress/fuzz` searches longer, guided by coverage.

use std::{fs, panic};

use proptest::prelude::{Rng, RngExt};
use proptest::test_runner::{RngAlgorithm, TestRng};
use tenweft::Result;
use tenweft_tests::{conformance, fuzz, setting};

const EDGES: [&str; 8] = ["0", "1", "-1", "17", "2147483648", "9223372036854775807", "1e400", "é"];

fn programs() -> Vec<String> {
    conformance::programs(&crate::conformance::folder()).unwrap()
}

/// Runs of letters and digits, and each other character.
fn words(text: &str) -> Vec<&str> {
    let pieces = text.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_');
    pieces
        .flat_map(|piece| {
            <[_; 2]>::from(piece.split_at(piece.trim_end_matches(|it: char| !it.is_alphanumeric()).len()))
        })
        .filter(|word| !word.is_empty())
        .collect()
}

fn damage(texts: &[String], random: &mut impl Rng) -> String {
    let [mut own, other] = [(); 2].map(|()| words(&texts[random.random_range(..texts.len())]));
    let (at, from) = (random.random_range(..own.len().max(1)), random.random_range(..other.len().max(1)));
    let number = own.iter().skip(at).position(|word| word.parse::<u64>().is_ok());
    match (random.random_range(0..4), number) {
        (0 | 1, Some(ahead)) => own[at + ahead] = EDGES[random.random_range(..EDGES.len())],
        (2, _) => drop(own.splice(at..at, other.into_iter().skip(from).take(3))),
        _ => drop(own.splice(at..own.len().min(at + 1), other.get(from).copied())),
    }
    own.concat()
}

fn assert_survives_damage(texts: &[String], take: fn(&str) -> Result<String>) {
    let (mut random, count) = (TestRng::deterministic_rng(RngAlgorithm::ChaCha), setting("TEXTS", 1000));
    let is_taken = |text: &String| panic::catch_unwind(|| take(text).is_ok()).unwrap_or_else(|_| panic!("on:\n{text}"));
    let taken = (0..count).map(|_| damage(texts, &mut random)).filter(is_taken).count();
    assert!(taken > count / 20 && taken < count, "{taken} of {count} were taken");
}

#[test]
fn damaged_programs_are_compiled_or_refused() {
    assert_survives_damage(&programs(), fuzz::program);
}

#[test]
fn damaged_traces_are_compiled_or_refused() {
    assert_survives_damage(&fuzz::traces().unwrap(), fuzz::trace);
}

#[test]
#[ignore = "tests/checks/stress/fuzz calls it"]
fn write_corpus() {
    for (kind, texts) in [("program", programs()), ("trace", fuzz::traces().unwrap())] {
        let folder = format!("{}/{kind}", std::env::var("CORPUS").unwrap());
        fs::create_dir_all(&folder).unwrap();
        texts.iter().enumerate().for_each(|(number, text)| fs::write(format!("{folder}/{number}"), text).unwrap());
    }
}
