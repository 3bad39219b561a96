//! Turns text into tokens and back, by the vocabulary in a GGUF file.
//!
//! Both kinds of vocabulary start from single characters, and join the best pair of neighbours again and again. GPT-2's kind ranks
//! the pairs, and spells each byte as one character. SentencePiece's kind scores the joined piece, and spells a space as `▁`.

use std::collections::HashMap;

use fancy_regex::Regex;
use tenweft::gguf::{File, Value};

use crate::Outcome;

/// The types of token that stand for themselves in a prompt, such as `<|im_start|>`: unknown, control and user-defined.
const SPECIAL_TYPES: [Value; 3] = [Value::Integer(2), Value::Integer(3), Value::Integer(4)];

/// Matches a word. No token spans two words.
const GPT2_WORD: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Tokenizer {
    pieces: Vec<String>,
    ids: HashMap<String, i64>,
    special: Vec<i64>,
    first: Option<i64>,
    kind: Kind,
}

enum Kind {
    /// `splitters` cut the text into words, one after the other. `ranks` has the ids of the pairs that may be joined.
    Gpt2 {
        splitters: Vec<Regex>,
        ranks: HashMap<(i64, i64), usize>,
    },
    SentencePiece {
        scores: Vec<Value>,
    },
}

impl Tokenizer {
    pub fn new(file: &File) -> Outcome<Self> {
        let texts = |key: &str| -> Outcome<Vec<String>> {
            let text = |value| {
                if let Value::Text(text) = value { Ok(text) } else { Err(format!("`{key}` holds no strings").into()) }
            };
            file.list(key)?.into_iter().map(text).collect()
        };
        let pieces = texts("tokenizer.ggml.tokens")?;
        if file.tensor("token_embd.weight")?.shape().first() != Some(&pieces.len().into()) {
            return Err(format!(
                "the vocabulary has {} tokens, and `token_embd.weight` has not as many rows",
                pieces.len()
            )
            .into());
        }
        let ids: HashMap<String, i64> = pieces.iter().cloned().zip(0..).collect();
        let types = (0..pieces.len() as i64).zip(file.list("tokenizer.ggml.token_type").unwrap_or_default());
        let is_special = |(id, kind): &(i64, Value)| SPECIAL_TYPES.contains(kind) && !pieces[*id as usize].is_empty();
        let special = types.filter(is_special).map(|(id, _)| id).collect();

        let splitting = file.text("tokenizer.ggml.pre").unwrap_or_default();
        let kind = match file.text("tokenizer.ggml.model")?.as_str() {
            "llama" => Kind::SentencePiece { scores: file.list("tokenizer.ggml.scores")? },
            "gpt2" => {
                let patterns: &[&str] = match splitting.as_str() {
                    "" | "gpt-2" => &[GPT2_WORD],
                    "smollm" => &[r"\p{N}", GPT2_WORD],
                    "llama-bpe" => &[LLAMA3_WORD],
                    other => {
                        return Err(format!(
                            "the tokenizer splits words as `{other}`, which is not supported; use --ids and --json"
                        )
                        .into());
                    }
                };
                let pair = |merge: &str| {
                    merge.split_once(' ').and_then(|(left, right)| Some((*ids.get(left)?, *ids.get(right)?)))
                };
                let merges = texts("tokenizer.ggml.merges")?;
                let ranks = merges.iter().enumerate().filter_map(|(rank, merge)| Some((pair(merge)?, rank))).collect();
                Kind::Gpt2 {
                    splitters: patterns
                        .iter()
                        .map(|pattern| Regex::new(pattern).map_err(Box::new))
                        .collect::<Result<_, _>>()?,
                    ranks,
                }
            }
            other => {
                return Err(format!("the tokenizer is `{other}`, which is not supported; use --ids and --json").into());
            }
        };
        let usually_adds_first = matches!(kind, Kind::SentencePiece { .. }) || splitting == "llama-bpe";
        let adds_first =
            file.value("tokenizer.ggml.add_bos_token").map_or(usually_adds_first, |adds| adds == Value::Bool(true));
        let first = if adds_first { Some(file.size("tokenizer.ggml.bos_token_id")? as i64) } else { None };
        Ok(Self { pieces, ids, special, first, kind })
    }

    pub fn encode(&self, mut text: &str) -> Outcome<Vec<i64>> {
        let mut ids = Vec::from_iter(self.first);
        loop {
            let found = self.special.iter().filter_map(|&id| Some((text.find(&self.pieces[id as usize])?, id)));
            let Some((start, id)) = found.min() else { break };
            self.encode_plain(&text[..start], &mut ids)?;
            ids.push(id);
            text = &text[start + self.pieces[id as usize].len()..];
        }
        self.encode_plain(text, &mut ids)?;
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, ids: &mut Vec<i64>) -> Outcome<()> {
        let words: Vec<String> = match &self.kind {
            _ if text.is_empty() => Vec::new(),
            Kind::SentencePiece { .. } => vec![format!(" {text}").replace(' ', "▁")],
            Kind::Gpt2 { splitters, .. } => {
                let words = splitters.iter().try_fold(vec![text], |words, splitter| split_all(&words, splitter))?;
                words.iter().map(|word| word.bytes().map(spell_byte).collect()).collect()
            }
        };
        for piece in words.iter().flat_map(|word| self.join_pairs(word)) {
            match self.ids.get(&piece) {
                Some(&id) => ids.push(id),
                None => ids.extend(piece.bytes().filter_map(|byte| self.ids.get(&format!("<0x{byte:02X}>")))),
            }
        }
        Ok(())
    }

    fn join_pairs(&self, word: &str) -> Vec<String> {
        let mut parts: Vec<String> = word.chars().map(String::from).collect();
        let mut costs: Vec<Option<f64>> = parts.windows(2).map(|pair| self.cost(&pair[0], &pair[1])).collect();
        while let Some(best) = cheapest(&costs) {
            let right = parts.remove(best + 1);
            parts[best] += &right;
            costs.remove(best);
            for place in best.saturating_sub(1)..costs.len().min(best + 1) {
                costs[place] = self.cost(&parts[place], &parts[place + 1]);
            }
        }
        parts
    }

    /// The pair of the least cost is joined first, and one without a cost is never joined.
    fn cost(&self, left: &str, right: &str) -> Option<f64> {
        match &self.kind {
            Kind::Gpt2 { ranks, .. } => Some(*ranks.get(&(*self.ids.get(left)?, *self.ids.get(right)?))? as f64),
            Kind::SentencePiece { scores } => match scores.get(*self.ids.get(&format!("{left}{right}"))? as usize)? {
                Value::Float(score) => Some(-score),
                _ => None,
            },
        }
    }

    /// The bytes of a token. They may end within a character.
    pub fn decode(&self, id: i64) -> Vec<u8> {
        let Some(piece) = self.pieces.get(id as usize) else { return Vec::new() };
        let byte = piece.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
        match (&self.kind, byte) {
            _ if self.special.contains(&id) => piece.clone().into_bytes(),
            (Kind::Gpt2 { .. }, _) => {
                piece.chars().filter_map(|letter| (0..=u8::MAX).find(|&byte| spell_byte(byte) == letter)).collect()
            }
            (Kind::SentencePiece { .. }, Some(byte)) => vec![byte],
            (Kind::SentencePiece { .. }, None) => piece.replace('▁', " ").into_bytes(),
        }
    }
}

/// The first place that has the least cost, if any place has a cost.
fn cheapest(costs: &[Option<f64>]) -> Option<usize> {
    let known = costs.iter().enumerate().filter_map(|(place, cost)| Some((place, (*cost)?)));
    known.min_by(|(_, first), (_, second)| first.total_cmp(second)).map(|(place, _)| place)
}

/// Cuts each of the `words` before and after each match.
fn split_all<'a>(words: &[&'a str], splitter: &Regex) -> Outcome<Vec<&'a str>> {
    let mut parts = Vec::new();
    for word in words {
        let mut done = 0;
        for found in splitter.find_iter(word) {
            let found = found?;
            parts.extend([&word[done..found.start()], found.as_str()]);
            done = found.end();
        }
        parts.push(&word[done..]);
    }
    Ok(parts)
}

/// A byte that is a visible character stands for itself. The other bytes take the characters from U+0100 on, in their order.
fn spell_byte(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=32 => code + 256,
        code @ 127..=160 => code + 162,
        173 => 323,
        code => code,
    };
    char::from_u32(code).unwrap_or_default()
}
