//! Cuts a program into tokens.

use tenweft_abi::{Error, Result, Scalar};
use unicode_ident::{is_xid_continue, is_xid_start};

use super::syntax::Span;

/// Longer ones first.
const SYMBOLS: [&str; 34] = [
    "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "+=", "*=", "&=", "|=", "+", "-", "*", "/", "%", "@", "~", "&",
    "|", "^", "<", ">", "=", "!", "(", ")", "[", "]", ",", ";", ":", ".",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token<'a> {
    Name(&'a str),
    Number(Scalar),
    Text(&'a str),
    Symbol(&'static str),
    End,
}

/// The tokens, the last of which is [`Token::End`].
pub(super) fn tokens(text: &str) -> Result<Vec<(Token<'_>, Span)>> {
    let (mut tokens, mut rest) = (Vec::<(Token<'_>, Span)>::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let start = text.len() - rest.len();
        let length = if first == '#' {
            rest.find('\n').unwrap_or(rest.len())
        } else {
            let (token, length) =
                token(rest, first).map_err(|error| error.with_span(start..start + first.len_utf8()))?;
            tokens.push((token, start..start + length));
            length
        };
        rest = rest[length..].trim_start();
    }
    let end = tokens.last().map_or(0, |(_, span)| span.end);
    tokens.push((Token::End, end..end));
    Ok(tokens)
}

/// The token that `rest` starts with, and its length.
fn token(rest: &str, first: char) -> Result<(Token<'_>, usize)> {
    if is_xid_start(first) || first == '_' {
        let length = rest.find(|it| !is_xid_continue(it)).unwrap_or(rest.len());
        return Ok((Token::Name(&rest[..length]), length));
    }
    if rest.strip_prefix('.').unwrap_or(rest).starts_with(|it: char| it.is_ascii_digit()) {
        return number(rest);
    }
    // Editors turn straight quotes into curly ones.
    if let Some(closing) = "\"'`“‘".chars().position(|it| it == first).and_then(|kind| "\"'`”’".chars().nth(kind))
    {
        let inside = &rest[first.len_utf8()..];
        let length = inside.find([closing, '\n']).filter(|&at| inside[at..].starts_with(closing));
        let length = length.ok_or_else(|| Error::invalid("this string is not closed"))?;
        return Ok((Token::Text(&inside[..length]), first.len_utf8() + length + closing.len_utf8()));
    }
    match SYMBOLS.iter().find(|symbol| rest.starts_with(**symbol)) {
        Some(symbol) => Ok((Token::Symbol(symbol), symbol.len())),
        None if first == char::REPLACEMENT_CHARACTER => {
            Err(Error::invalid("this is not valid UTF-8").help("save the file as UTF-8"))
        }
        None => Err(Error::invalid(format!("unexpected character {first:?} (U+{:04X})", u32::from(first)))),
    }
}

fn number(rest: &str) -> Result<(Token<'_>, usize)> {
    let radix = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find(|(prefix, _)| rest.get(..2).is_some_and(|it| it.eq_ignore_ascii_case(prefix)));
    let (mut length, mut has_point) = (0, false);
    for (at, next) in rest.char_indices() {
        let is_point = next == '.' && !has_point && radix.is_none();
        let is_exponent_sign = matches!(next, '+' | '-') && radix.is_none() && rest[..at].ends_with(['e', 'E']);
        if !(next.is_ascii_alphanumeric() || next == '_' || is_point || is_exponent_sign) {
            break;
        }
        has_point |= is_point || matches!(next, 'e' | 'E');
        length = at + 1;
    }
    let (written, digits) = (&rest[..length], rest[..length].replace('_', ""));
    let value = match radix {
        Some((prefix, radix)) => i64::from_str_radix(&digits[prefix.len()..], radix).ok().map(Scalar::Int),
        None if has_point => digits.parse().ok().map(Scalar::Float),
        None => digits.parse().ok().map(Scalar::Int),
    };
    let fault = if digits.bytes().all(|it| it.is_ascii_digit()) { "does not fit in i64" } else { "is not a number" };
    Ok((Token::Number(value.ok_or_else(|| Error::invalid(format!("`{written}` {fault}")))?), length))
}
