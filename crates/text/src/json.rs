//! JSON as users' data holds it: nested up to a stated limit, and with integers of any length.

use serde::Deserialize;
use serde_json::Value;

/// The deepest nesting of lists and objects.
pub const MAX_DEPTH: usize = 128;

/// The only key of an object that stands for an integer which does not fit in 64 bits. Its value
/// has the digits. `serde_json` would round such a number, and a tool call would train wrongly.
const LONG_INTEGER: &str = "\u{F8F2}integer";

/// Why a text is not JSON.
#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    /// It passes [`MAX_DEPTH`].
    #[error("the JSON nests more than {MAX_DEPTH} deep")]
    TooDeep,
    /// It breaks JSON's grammar.
    #[error(transparent)]
    Syntax(#[from] serde_json::Error),
}

/// Tells, a byte at a time, which bytes of a JSON text stand outside its strings.
#[derive(Debug, Default)]
pub struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    /// Takes the next byte. Returns whether it belongs to a string, quotes included.
    #[inline]
    pub fn holds(&mut self, byte: u8) -> bool {
        if !self.inside {
            self.inside = byte == b'"';
            return self.inside;
        }
        self.inside = self.escaped || byte != b'"';
        self.escaped = !self.escaped && byte == b'\\';
        true
    }
}

/// Parses one value. `NaN`, which Python writes for a missing number, is null.
pub fn parse(text: &str) -> Result<Value, Invalid> {
    let (mut strings, mut depth) = (Strings::default(), 0_usize);
    let (mut rewritten, mut copied) = (String::new(), 0);
    let mut number_start = None;
    for (at, byte) in text.bytes().enumerate() {
        if strings.holds(byte) {
            continue;
        }
        match byte {
            b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E' => {
                number_start.get_or_insert(at);
                continue;
            }
            b'N' if text[at..].starts_with("NaN") && at >= copied => {
                rewritten += &text[copied..at];
                rewritten += "null";
                copied = at + "NaN".len();
                number_start = None;
            }
            b'[' | b'{' if depth == MAX_DEPTH => return Err(Invalid::TooDeep),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if let Some(start) = number_start.take().filter(|&start| is_long_integer(&text[start..at]))
        {
            rewritten += &text[copied..start];
            rewritten += &format!(r#"{{"{LONG_INTEGER}":"{}"}}"#, &text[start..at]);
            copied = at;
        }
    }
    let text = if copied == 0 { text } else { &(rewritten + &text[copied..]) };
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.disable_recursion_limit();
    let value = Value::deserialize(&mut parser)?;
    parser.end()?;
    Ok(value)
}

fn is_long_integer(number: &str) -> bool {
    let digits = number.strip_prefix('-').unwrap_or(number);
    digits.len() > 18
        && digits.bytes().all(|byte| byte.is_ascii_digit())
        && number.parse::<i64>().is_err()
        && number.parse::<u64>().is_err()
}

/// The digits of an integer that [`parse`] found too long for 64 bits.
pub fn long_integer(value: &Value) -> Option<&str> {
    value.get(LONG_INTEGER)?.as_str()
}
