//! The options that say how `--data` is read, which every command with data takes.

use anetrain::DataOptions;
use serde_json::{Map, Value};

pub const DATA_HELP: &str = "Text, JSON, JSON Lines, CSV, TSV (each also as .gz), Parquet, a .bin \
    of u16 token ids, a file from `tokenize`, a folder of these, a hub data set as owner/name, or \
    `sample` for some built-in stories";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct DataArgs {
    /// The column or key of each question
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    prompt_field: Option<String>,
    /// The column or key of each answer
    #[arg(long, value_name = "NAME", requires = "prompt_field", help_heading = "Data")]
    completion_field: Option<String>,
    /// The column or key of each plain text
    #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
    pub text_field: Option<String>,
    /// A system message for chats that have none [default: the template's own]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Data")]
    system: Option<String>,
    /// A Jinja file, a model to take it from, chatml, or none to join prompt and completion as
    /// they are [default: the model's own; without one, chatml, but `prompt` and `completion` are
    /// joined]
    #[arg(long, value_name = "T", help_heading = "Data")]
    chat_template: Option<String>,
    /// Arguments for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "Data")]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// The split of a folder or data set [default: train to train or tokenize, and otherwise the
    /// first of test, validation and train]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    split: Option<String>,
    /// The configuration of a data set that has several
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    subset: Option<String>,
}

impl DataArgs {
    /// The options as the library takes them, which keeps `--text-field` apart.
    pub fn options(&self) -> DataOptions {
        let mut options = DataOptions::default();
        options.prompt_field = self.prompt_field.clone();
        options.completion_field = self.completion_field.clone();
        options.system = self.system.clone();
        options.chat_template = self.chat_template.clone();
        options.chat_template_kwargs = self.chat_template_kwargs.clone();
        options.split = self.split.clone();
        options.subset = self.subset.clone();
        options
    }
}

/// The command that was run, without the options that name fields, for an error to add others to.
pub fn command_without_fields() -> String {
    const FIELDS: [&str; 3] = ["--prompt-field", "--completion-field", "--text-field"];
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let mut command = String::from("anetrain");
    while let Some(word) = words.next() {
        if FIELDS.contains(&&*word) {
            words.next();
        } else if !word.split_once('=').is_some_and(|(name, _)| FIELDS.contains(&name)) {
            command = format!("{command} {}", shlex::try_quote(&word).unwrap_or_default());
        }
    }
    command
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|_| r#"give a JSON object, such as '{"enable_thinking": false}'"#.into())
}
