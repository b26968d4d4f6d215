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

    /// A number above zero that f32 can hold.
    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a positive number", |value| {
            Some(value.as_f64()? as f32).filter(|number| number.is_normal() && *number > 0.0)
        })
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
