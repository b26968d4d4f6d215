//! Typed access to the keys of a JSON object, with errors that name the key.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// A key that is absent and one that is `null` are the same here.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let wrong =
            || Error::Invalid(format!("`{key}` is {}; it must be {expected}", brief(value)));
        convert(value).map(Some).ok_or_else(wrong)
    }

    /// A whole number from 1 to `limit`.
    pub fn size(self, key: &str, limit: usize) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from 1 to {limit}"), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|size| (1..=limit).contains(size))
        })
    }

    /// The same, for a key that must be there.
    pub fn required_size(self, key: &str, limit: usize) -> Result<usize> {
        required(key, self.size(key, limit)?)
    }

    /// A whole number from 0 to `limit`. Absent means 0.
    pub fn count(self, key: &str, limit: usize) -> Result<usize> {
        let read =
            |value: &Value| usize::try_from(value.as_u64()?).ok().filter(|&count| count <= limit);
        Ok(self.typed(key, &format!("a whole number from 0 to {limit}"), read)?.unwrap_or(0))
    }

    /// A number that f32 can hold.
    pub fn number(self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a number", |value| {
            Some(value.as_f64()? as f32).filter(|it| it.is_finite())
        })
    }

    /// A list of numbers above zero.
    pub fn positives(self, key: &str) -> Result<Option<Vec<f32>>> {
        self.typed(key, "a list of positive numbers", |value| {
            value.as_array()?.iter().map(positive).collect()
        })
    }

    /// A list with an item for each of so many layers. `read` takes those that are as `expected`.
    pub fn list<T>(
        self,
        key: &str,
        layers: usize,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(items) = self.typed(key, "a list", Value::as_array)? else { return Ok(None) };
        let strange = |item| {
            Error::Unsupported(format!("`{key}` holds {}; it must be {expected}", brief(item)))
        };
        let items: Vec<T> = items
            .iter()
            .map(|item| read(item).ok_or_else(|| strange(item)))
            .collect::<Result<_>>()?;
        if items.len() != layers {
            return Err(Error::Invalid(format!(
                "`{key}` has {} items, and the model {layers} layers",
                items.len()
            )));
        }
        Ok(Some(items))
    }

    /// A number above zero that f32 can hold.
    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a positive number", positive)
    }

    /// Absent means false.
    pub fn flag(self, key: &str) -> Result<bool> {
        Ok(self.typed(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn object(self, key: &str) -> Result<Option<Fields<'a>>> {
        self.typed(key, "an object", |value| value.as_object().map(Fields))
    }

    /// Refuses an option, unless it is absent or has the value that turns it off.
    pub fn refuse_unless(self, key: &str, off: &Value) -> Result<()> {
        let is_off =
            |value: &Value| value == off || value.is_number() && value.as_f64() == off.as_f64();
        match self.get(key) {
            Some(value) if !is_off(value) => Err(Error::Unsupported(format!(
                "`{key}` is {}, which changes the model's mathematics in a way that anetrain does \
                 not support; use a model where it is {off}",
                brief(value)
            ))),
            _ => Ok(()),
        }
    }
}

fn positive(value: &Value) -> Option<f32> {
    Some(value.as_f64()? as f32).filter(|number| number.is_normal() && *number > 0.0)
}

/// The value of a key that has no default.
pub(crate) fn required<T>(key: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::Invalid(format!("`{key}` is missing; add it")))
}

/// JSON escapes control characters, so this is safe to print.
pub(crate) fn brief(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
