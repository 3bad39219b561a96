//! Reads the numbers, strings and lists of a GGUF file's header.

use tenweft_abi::{Error, Result, bail, ensure};

/// Lists of lists may go no deeper, since reading them recurses.
const MAX_NESTING: usize = 16;

/// A value of a GGUF file's metadata.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// An integer of any width.
    Integer(i128),
    /// A float of either width.
    Float(f64),
    /// A truth value.
    Bool(bool),
    /// A string. Bytes that are not UTF-8 have become U+FFFD.
    Text(String),
    /// Values of one kind.
    List(Vec<Value>),
}

/// The bytes that have not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let split = usize::try_from(count).ok().and_then(|count| self.0.split_at_checked(count));
        let (taken, rest) = split.ok_or_else(|| Error::invalid("the file is truncated or damaged"))?;
        self.0 = rest;
        Ok(taken)
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("so many bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    pub fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    /// Reads a value and the number of its kind before it. Unless `keeps_lists`, a list is checked and then given as empty.
    pub fn value(&mut self, keeps_lists: bool) -> Result<Value> {
        let kind = self.u32()?;
        self.value_of_kind(kind, keeps_lists, 0)
    }

    fn value_of_kind(&mut self, kind: u32, keeps_lists: bool, nesting: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::Text(self.text()?),
            9 => {
                ensure!(nesting < MAX_NESTING, "lists are nested more than {MAX_NESTING} deep");
                let (kind, count) = (self.u32()?, self.u64()?);
                ensure!(count <= self.0.len() as u64, "the file is truncated or damaged");
                let mut items = Vec::new();
                for _ in 0..count {
                    let item = self.value_of_kind(kind, keeps_lists, nesting + 1)?;
                    items.extend(keeps_lists.then_some(item));
                }
                Value::List(items)
            }
            10 => Value::Integer(self.u64()?.into()),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => bail!("the file is damaged: {kind} is no kind of value"),
        })
    }
}
