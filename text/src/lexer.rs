//! Cuts a program into tokens. White space and comments, which run from `#` to the end of the line, are dropped.

use tenweft_abi::{Error, Result, Scalar, bail};
use unicode_ident::{is_xid_continue, is_xid_start};

use crate::syntax::Span;

/// The longer symbols come first, so that `<=` is not read as `<`.
const SYMBOLS: [&str; 37] = [
    "...", "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "+=", "*=", "&=", "|=", "+", "-", "*", "/", "%", "@", "~",
    "&", "|", "^", "<", ">", "=", "!", "(", ")", "[", "]", "{", "}", ",", ";", ":", ".",
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Token<'a> {
    Name(&'a str),
    Number(Scalar),
    Text(&'a str),
    Symbol(&'static str),
    End,
}

/// The tokens of `text`, the last of which is [`Token::End`].
pub(crate) fn tokens(text: &str) -> Result<Vec<(Token<'_>, Span)>> {
    let mut tokens: Vec<(Token<'_>, Span)> = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let start = text.len() - rest.len();
        let length = if first == '#' {
            rest.find('\n').unwrap_or(rest.len())
        } else {
            let (token, length) =
                first_token(rest, first).map_err(|error| error.with_span(start..start + first.len_utf8()))?;
            tokens.push((token, start..start + length));
            length
        };
        rest = rest[length..].trim_start();
    }
    let end = tokens.last().map_or(0, |(_, span)| span.end);
    tokens.push((Token::End, end..end));
    Ok(tokens)
}

/// The token that `rest` starts with, and its length in bytes. `first` is the first character of `rest`.
fn first_token(rest: &str, first: char) -> Result<(Token<'_>, usize)> {
    if is_xid_start(first) || first == '_' {
        let length = rest.find(|character| !is_xid_continue(character)).unwrap_or(rest.len());
        return Ok((Token::Name(&rest[..length]), length));
    }
    let after_point = rest.strip_prefix('.').unwrap_or(rest);
    if after_point.starts_with(|character: char| character.is_ascii_digit()) {
        return number(rest);
    }
    if let Some(closing) = closing_quote(first) {
        let inside = &rest[first.len_utf8()..];
        let length = inside.find([closing, '\n']).filter(|&end| inside[end..].starts_with(closing));
        let Some(length) = length else { bail!("this string is not closed") };
        return Ok((Token::Text(&inside[..length]), first.len_utf8() + length + closing.len_utf8()));
    }
    if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol)) {
        return Ok((Token::Symbol(symbol), symbol.len()));
    }
    if first == char::REPLACEMENT_CHARACTER {
        return Err(Error::invalid("this is not valid UTF-8").help("save the file as UTF-8"));
    }
    bail!("unexpected character {first:?} (U+{:04X})", u32::from(first))
}

fn closing_quote(opening: char) -> Option<char> {
    match opening {
        '"' | '\'' | '`' => Some(opening),
        // Editors turn straight quotes into curly ones.
        '“' => Some('”'),
        '‘' => Some('’'),
        _ => None,
    }
}

/// The number that `rest` starts with, as Python writes numbers, and its length.
fn number(rest: &str) -> Result<(Token<'_>, usize)> {
    let radix = match rest.get(..2).map(str::to_ascii_lowercase).as_deref() {
        Some("0x") => 16,
        Some("0o") => 8,
        Some("0b") => 2,
        _ => 10,
    };
    let written = &rest[..number_length(rest, radix)];
    let digits = written.replace('_', "");
    let value = if radix != 10 {
        u64::from_str_radix(&digits[2..], radix).ok().map(Scalar::from)
    } else if digits.contains(['.', 'e', 'E']) {
        digits.parse().ok().map(Scalar::Float)
    } else {
        digits.parse::<u64>().ok().map(Scalar::from)
    };
    match value {
        Some(value) => Ok((Token::Number(value), written.len())),
        None if digits.bytes().all(|byte| byte.is_ascii_digit()) => bail!("`{written}` does not fit in i64 or u64"),
        None => bail!("`{written}` is not a number"),
    }
}

/// Letters that follow a number are taken as part of it, so that `3x` is reported as one bad number.
fn number_length(rest: &str, radix: u32) -> usize {
    let mut allows_point = radix == 10;
    for (position, character) in rest.char_indices() {
        let is_point = character == '.' && allows_point;
        let is_exponent_sign = matches!(character, '+' | '-') && radix == 10 && rest[..position].ends_with(['e', 'E']);
        if !(character.is_ascii_alphanumeric() || character == '_' || is_point || is_exponent_sign) {
            return position;
        }
        if matches!(character, '.' | 'e' | 'E') {
            allows_point = false;
        }
    }
    rest.len()
}
