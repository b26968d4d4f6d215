//! Jinja as `transformers` sets it up for chat templates, under limits on work and output.

use std::io::{self, Write};

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use minijinja_contrib::pycompat;

use crate::{Error, Result, python};

const NAME: &str = "chat template";
const REPLACE: &str = "give another --chat-template";
/// The longest real templates have about 20 kB.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Real templates take about 100 instructions a message.
const MAX_INSTRUCTIONS: u64 = 2_000_000;
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// What `strftime_now` takes for today, so that the same data always gives the same tokens. It is
/// the date that Llama 3's templates fall back on.
const TODAY: [(&str, &str); 9] = [
    ("%d", "26"),
    ("%b", "Jul"),
    ("%B", "July"),
    ("%m", "07"),
    ("%Y", "2024"),
    ("%A", "Friday"),
    ("%H", "00"),
    ("%M", "00"),
    ("%S", "00"),
];

pub struct Template(Environment<'static>);

impl Template {
    pub fn compile(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            let limit = MAX_SOURCE_BYTES >> 20;
            let cause = format!("the chat template is longer than {limit} MiB; {REPLACE}");
            return Err(Error::Template(cause));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(failure)?);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_unknown_method_callback(pycompat::unknown_method_callback);
        environment.add_filter("tojson", python::to_json);
        // `minijinja` would take `none` for an empty list, and templates test their tools this way.
        environment
            .add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| -> Result<String, _> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            TODAY.iter().fold(format, |text, (field, value)| text.replace(field, value))
        });
        // Python's Jinja reads every line end as a line feed, and `minijinja` does not.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(failure)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: Value) -> Result<String> {
        let template = self.0.get_template(NAME).map_err(failure)?;
        let mut output = Limited(Vec::new());
        template.render_captured_to(variables, &mut output).map_err(failure)?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }
}

fn failure(error: minijinja::Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::OutOfFuel => format!("ran past its limit of {MAX_INSTRUCTIONS} instructions"),
        ErrorKind::WriteFailure => {
            format!("wrote more than its limit of {} MiB", MAX_OUTPUT_BYTES >> 20)
        }
        kind => {
            let cause = error.detail().map_or_else(|| kind.to_string(), String::from);
            format!("failed at its line {}: {cause}", error.line().unwrap_or(1))
        }
    };
    Error::Template(format!("the chat template {cause}; change the chat, or {REPLACE}"))
}

/// `{% generation %}` marks answers for `transformers` and writes nothing, so it becomes a block
/// that always runs.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some(tag @ "generation") => part.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => part.replacen(tag, "endif", 1),
            _ => part.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

struct Limited(Vec<u8>);

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::Error::other("the output is too long"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
