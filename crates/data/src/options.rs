//! What a user may say about how data is read.

use anetrain_text::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::source::FetchDataset;
use crate::{Error, Feedback, Result};

/// Which rows are read, and how each becomes an example. Start from `DataOptions::default()`.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct DataOptions {
    /// The column or key of each question.
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub prompt_field: Option<String>,
    /// The column or key of each answer.
    #[arg(long, value_name = "NAME", requires = "prompt_field", help_heading = "Data")]
    pub completion_field: Option<String>,
    /// A system message for chats that have none [default: the template's own].
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Data")]
    pub system: Option<String>,
    /// A Jinja file, a model to take it from, chatml, or none to join prompt and completion as
    /// they are [default: the model's own; without one, chatml, but `prompt` and `completion` are
    /// joined].
    #[arg(long, value_name = "T", help_heading = "Data")]
    pub chat_template: Option<String>,
    /// Arguments for the template, such as '{"enable_thinking": false}'.
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "Data")]
    pub chat_template_kwargs: Option<Map<String, Value>>,
    /// The split of a folder or data set [default: train to train or tokenize, and otherwise the
    /// first of test, validation and train].
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub split: Option<String>,
    /// The configuration of a data set that has several.
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub subset: Option<String>,
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|_| r#"give a JSON object, such as '{"enable_thinking": false}'"#.into())
}

impl DataOptions {
    /// These options, with those of `other` where they give none.
    pub fn or(self, other: Self) -> Self {
        let [Value::Object(mut merged), Value::Object(given)] = [other, self].map(|it| json!(it))
        else {
            unreachable!("a struct is a JSON object")
        };
        merged.extend(given.into_iter().filter(|(_, value)| !value.is_null()));
        serde_json::from_value(merged.into()).expect("the fields are this struct's")
    }

    /// Whether prompts and completions are joined with no template.
    pub fn joins(&self) -> bool {
        self.chat_template.as_deref() == Some("none")
    }
}

/// How files become tokens.
#[derive(Clone, Copy, Debug)]
pub struct ReadOptions<'a> {
    /// Needed for all but token files. It has the template that `data` names.
    pub tokenizer: Option<&'a Tokenizer>,
    /// The model's number of ids.
    pub vocabulary: usize,
    /// Whether the model can grow, to take the tokens that were added to its tokenizer.
    pub may_grow: bool,
    /// The field that holds each example's text.
    pub text_field: Option<&'a str>,
    /// Trains on prompts and users' turns too.
    pub train_on_prompts: bool,
    /// What the rows must say of their answers.
    pub feedback: Feedback,
    /// Whether the model was tuned on joined prompts and completions, which is then the default.
    pub tuned_joined: bool,
    /// The user's other options.
    pub data: &'a DataOptions,
    /// Downloads a data set that is named by its id.
    pub fetch: Option<FetchDataset>,
}

impl ReadOptions<'_> {
    /// Whether prompts and completions are joined with no template.
    pub(crate) fn joins(&self) -> bool {
        let asks_for_chat = self.data.chat_template.is_some() || self.data.system.is_some();
        self.data.joins() || (self.tuned_joined && !asks_for_chat)
    }

    /// Refuses options that cannot go together.
    pub(crate) fn check(&self, needs_answers: bool) -> Result<()> {
        let DataOptions { prompt_field, completion_field, system, .. } = self.data;
        let is_paired = self.feedback == Feedback::Pairs;
        let conflict = if self.text_field.is_some() && prompt_field.is_some() {
            "give --text-field or --prompt-field, not both"
        } else if completion_field.is_some() && prompt_field.is_none() {
            "--completion-field needs --prompt-field, which names the questions"
        } else if self.feedback != Feedback::None && self.train_on_prompts {
            "preferences are about answers alone; leave out --train-on-prompts"
        } else if self.feedback != Feedback::None && self.text_field.is_some() {
            "preferences need prompts and answers; leave out --text-field"
        } else if is_paired && completion_field.is_some() {
            "a pair's answers are \"chosen\" and \"rejected\"; leave out --completion-field"
        } else if prompt_field.is_some()
            && completion_field.is_none()
            && needs_answers
            && !is_paired
        {
            "--prompt-field needs --completion-field, which names the answers"
        } else if prompt_field.is_some() && prompt_field == completion_field {
            "--prompt-field and --completion-field name the same field"
        } else if system.is_some() && self.data.joins() {
            "--system needs a template; leave out --chat-template none"
        } else {
            return Ok(());
        };
        Err(Error::Setting(conflict.into()))
    }

    /// Describes the first of `ids`, which start at position `first`, that the model cannot take.
    pub(crate) fn check_ids(
        &self,
        ids: &[u32],
        first: u64,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<(), String> {
        let is_added = |id: u32| tokenizer.is_some_and(|tokenizer| tokenizer.is_added(id));
        let fits = |&id: &u32| (id as usize) < self.vocabulary || self.may_grow && is_added(id);
        let Some(index) = ids.iter().position(|id| !fits(id)) else { return Ok(()) };
        let (id, position) = (ids[index], first + index as u64);
        let remedy = match tokenizer.filter(|_| is_added(id)) {
            Some(tokenizer) => format!("the model must train to learn {}", tokenizer.decode(&[id])),
            None => "the data and the model need the same tokenizer".into(),
        };
        Err(format!(
            "token id {id} at position {position} is outside the model's vocabulary of {}; {remedy}",
            self.vocabulary
        ))
    }

    /// More than any id that [`ReadOptions::check_ids`] lets pass. ChatML may add two.
    pub(crate) fn id_bound(&self) -> usize {
        let grown = self.tokenizer.filter(|_| self.may_grow).map(|tokenizer| tokenizer.len() + 2);
        self.vocabulary.max(grown.unwrap_or(0))
    }
}
