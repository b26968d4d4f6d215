//! Turns a row into one conversation or one text, whichever container it came from.

mod fields;
mod messages;
mod preferences;

use anetrain_text::{Conversation, Lesson, Message, Tokenizer};
use serde_json::Value;

use crate::containers::{Container, Fields};
use crate::{Feedback, ReadOptions};
pub use fields::SAME_COMMAND;
use fields::{Remaining, flag_of, list_of, mistyped, number_of, object_of, text_of};

/// The fields by which layouts are told apart.
const LAYOUT_FIELDS: [&str; 9] = [
    "messages",
    "conversations",
    "prompt",
    "completion",
    "instruction",
    "output",
    "chosen",
    "rejected",
    "text",
];
/// The fields that say whether an answer is good.
const LABELS: [&str; 2] = ["label", "kto_tag"];

/// What a row stands for.
pub enum Example {
    /// One text, of which the completion trains. Plain text has an empty prompt.
    Joined {
        prompt: String,
        completion: Option<String>,
    },
    Chat(Conversation),
    /// One prompt with a better answer, and with a worse one.
    Pair(Box<[Example; 2]>),
    /// An answer, and whether it is good.
    Labelled(Box<Example>, bool),
    /// The row is left out. The reason completes "rows that".
    Skipped(&'static str),
}

/// A row's example, and how it was read.
pub struct ParsedRow {
    pub example: Example,
    pub layout: Layout,
    /// The fields that it has and the layout does not use.
    pub unused: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    NamedText,
    NamedPair,
    Preferences,
    Messages,
    PromptAndCompletion,
    ShareGpt,
    Alpaca,
    Text,
}

impl Layout {
    pub fn name(self) -> &'static str {
        match self {
            Self::NamedText | Self::Text => "text",
            Self::NamedPair => "named prompt and completion",
            Self::Preferences => "preferences",
            Self::Messages => "messages",
            Self::PromptAndCompletion => "prompt and completion",
            Self::ShareGpt => "ShareGPT",
            Self::Alpaca => "Alpaca",
        }
    }
}

/// Reads rows under the user's options.
pub struct Interpreter<'a> {
    pub options: &'a ReadOptions<'a>,
    pub tokenizer: &'a Tokenizer,
    /// If not, a row may be a question alone.
    pub needs_answers: bool,
}

impl Interpreter<'_> {
    /// The fields that the options name for the text, the prompt and the completion.
    fn named_fields(&self) -> [Option<&str>; 3] {
        let data = self.options.data;
        [self.options.text_field, data.prompt_field.as_deref(), data.completion_field.as_deref()]
    }

    /// How many of a table's cells are names that the options give, or else that a layout has.
    pub fn known_names(&self, cells: &[String]) -> usize {
        let named: Vec<_> = self.named_fields().into_iter().flatten().collect();
        let known = if named.is_empty() { &LAYOUT_FIELDS[..] } else { &named };
        known.iter().filter(|name| cells.iter().any(|cell| cell.eq_ignore_ascii_case(name))).count()
    }

    /// The example in a row, or what is wrong with it.
    pub fn read(&self, fields: Fields, container: Container) -> Result<ParsedRow, String> {
        let mut row = Remaining::new(fields, self.options.feedback != Feedback::None);
        let layout = match self.layout(&row) {
            // A spreadsheet's other columns are more likely answers than metadata.
            Some(Layout::Text) if container == Container::Table && row.len() > 1 => None,
            layout => layout,
        };
        let layout = layout.ok_or_else(|| format!("the layout is unknown: {}", row.advice()))?;
        let example = match self.options.feedback {
            Feedback::None => self.example(layout, &mut row)?,
            Feedback::Pairs | Feedback::Labels => self.judged(layout, &mut row)?,
        };
        let example = self.apply_weight(layout, example, &mut row)?;
        Ok(ParsedRow { example, layout, unused: row.unused() })
    }

    fn layout(&self, row: &Remaining) -> Option<Layout> {
        let has_sides = row.get("chosen").is_some() && row.get("rejected").is_some();
        match self.named_fields() {
            _ if has_sides && self.options.feedback == Feedback::Pairs => Some(Layout::Preferences),
            [Some(_), ..] => Some(Layout::NamedText),
            [_, Some("prompt"), Some("completion")] => Some(Layout::PromptAndCompletion),
            [_, Some(_), _] => Some(Layout::NamedPair),
            // Fields that are null count only if no others do, as in a table's row of blank cells.
            _ => self
                .by_fields(&|name| row.has(name))
                .or(self.by_fields(&|name| row.get(name).is_some())),
        }
    }

    /// The first layout that fits a row which `has` certain fields.
    fn by_fields(&self, has: &dyn Fn(&str) -> bool) -> Option<Layout> {
        // With no template, a row's ready-made text is better than its parts.
        let takes_parts = !(has("text") && self.options.joins());
        let is_alpaca = has("instruction") && (has("output") || !self.needs_answers);
        let fitting = [
            (Layout::Preferences, has("chosen") && has("rejected")),
            (Layout::Messages, has("messages")),
            (Layout::PromptAndCompletion, has("completion") || (has("prompt") && !has("text"))),
            (Layout::ShareGpt, takes_parts && (has("conversations") || has("conversation"))),
            (Layout::Alpaca, takes_parts && is_alpaca),
            (Layout::Text, has("text")),
        ];
        fitting.into_iter().find(|(_, fits)| *fits).map(|(layout, _)| layout)
    }

    fn wants_chat(&self) -> bool {
        self.tokenizer.chat_template().is_some() || self.options.data.system.is_some()
    }

    fn example(&self, layout: Layout, row: &mut Remaining) -> Result<Example, String> {
        let (data, wants_chat) = (self.options.data, self.wants_chat());
        match layout {
            Layout::NamedText | Layout::Text => {
                let name = self.options.text_field.unwrap_or("text");
                Ok(match text_of(name, row.require(name)?)? {
                    None => Example::Skipped("have no text"),
                    completion => Example::Joined { prompt: String::new(), completion },
                })
            }
            Layout::NamedPair => {
                let prompt = data.prompt_field.as_deref().unwrap_or_default();
                // Joined, two columns would run into each other, so a published base model gets a
                // template for them.
                let is_chat = wants_chat || self.tokenizer.is_hugging_face();
                self.pair(row, prompt, data.completion_field.as_deref(), is_chat)
            }
            Layout::PromptAndCompletion => self.pair(row, "prompt", Some("completion"), wants_chat),
            Layout::Preferences if self.needs_answers => {
                Err(preferences::found_pair(Feedback::None))
            }
            Layout::Preferences => self.preference_pair(row),
            Layout::Messages => self.chat(row, "messages"),
            Layout::ShareGpt if row.has("conversations") => self.chat(row, "conversations"),
            Layout::ShareGpt => self.chat(row, "conversation"),
            Layout::Alpaca => {
                let completion = text_of("output", row.take("output").unwrap_or_default())?;
                self.alpaca(row, completion)
            }
        }
    }

    /// Skips or refuses a row whose `weight` or `label` says that it should not train as it is.
    fn apply_weight(
        &self,
        layout: Layout,
        example: Example,
        row: &mut Remaining,
    ) -> Result<Example, String> {
        if !self.needs_answers {
            return Ok(example);
        }
        // Beside plain text or named columns, these fields may be a class or a measurement.
        let is_text = matches!(layout, Layout::NamedText | Layout::Text);
        let is_known_layout = !is_text && layout != Layout::NamedPair;
        for name in LABELS.into_iter().filter(|_| self.options.feedback == Feedback::None) {
            let Some(label) = row.get(name).filter(|_| !is_text) else { continue };
            match flag_of(label).filter(|_| is_known_layout || number_of(label).is_none()) {
                Some(true) => drop(row.take(name)),
                Some(false) => {
                    let found = format!("{name:?} marks this answer as bad");
                    return Err(Feedback::Labels.mismatch(&found, Feedback::None));
                }
                None => {}
            }
        }
        let weight = row.get("weight").and_then(number_of);
        let example = match weight {
            Some(0.0) => Example::Skipped("have a weight of 0"),
            Some(1.0) => example,
            Some(other) if is_known_layout => {
                return Err(format!("the weight is {other}; expected 0 or 1"));
            }
            _ => return Ok(example),
        };
        row.take("weight");
        Ok(example)
    }

    fn chat(&self, row: &mut Remaining, name: &str) -> Result<Example, String> {
        let messages = match row.require(name)? {
            Value::Null => return Ok(Example::Skipped("have no messages")),
            list => messages::messages(name, list)?,
        };
        if messages.is_empty() {
            return Err(format!("{name:?} is an empty list; expected at least one message"));
        }
        self.conversation(row, messages, name != "messages")
    }

    /// A question and its answer, each as text or as a list of messages.
    fn pair(
        &self,
        row: &mut Remaining,
        prompt_name: &str,
        completion_name: Option<&str>,
        is_chat: bool,
    ) -> Result<Example, String> {
        let prompt = row.require(prompt_name)?;
        let completion = match completion_name {
            Some(name) if self.needs_answers => row.require(name)?,
            name => name.and_then(|name| row.take(name)).unwrap_or_default(),
        };
        let answer = (completion_name.unwrap_or_default(), completion);
        self.question_and_answer(row, (prompt_name, prompt), answer, is_chat)
    }

    /// The same, from values that were taken out of the fields with these names.
    fn question_and_answer(
        &self,
        row: &mut Remaining,
        (prompt_name, prompt): (&str, Value),
        (completion_name, completion): (&str, Value),
        is_chat: bool,
    ) -> Result<Example, String> {
        if prompt.is_null() {
            return Ok(Example::Skipped("have no prompt"));
        }
        if completion.is_null() && self.needs_answers {
            return Ok(Example::Skipped("have no answer"));
        }
        let prompt = messages::unquote_list(prompt_name, prompt)?;
        let completion = messages::unquote_list(completion_name, completion)?;
        let is_text = !prompt.is_array() && !completion.is_array();
        if is_text && (!is_chat || self.options.joins()) {
            let prompt = text_of(prompt_name, prompt)?.unwrap_or_default();
            let completion = text_of(completion_name, completion)?;
            return Ok(Example::Joined { prompt, completion });
        }
        if prompt.as_str().is_some_and(|text| text.trim().is_empty()) {
            return Ok(Example::Skipped("have no prompt"));
        }
        let mut messages = turns(prompt_name, "user", prompt)?;
        // As in TRL, the answers within a prompt are not learnt.
        for message in messages.iter_mut().filter(|message| message.lesson == Lesson::Answer) {
            message.lesson = Lesson::Context;
        }
        messages.extend(turns(completion_name, "assistant", completion)?);
        self.conversation(row, messages, prompt_name.starts_with("conversation"))
    }

    fn alpaca(&self, row: &mut Remaining, completion: Option<String>) -> Result<Example, String> {
        let mut text = |name| text_of(name, row.take(name).unwrap_or_default());
        let parts = [text("instruction")?, text("input")?].into_iter().flatten();
        let parts: Vec<_> = parts.filter(|part| !part.trim().is_empty()).collect();
        let prompt = parts.join("\n\n");
        if prompt.is_empty() {
            return Ok(Example::Skipped("have no prompt"));
        }
        if completion.is_none() && self.needs_answers {
            return Ok(Example::Skipped("have no answer"));
        }
        if self.options.joins() {
            return Ok(Example::Joined { prompt, completion });
        }
        let mut messages = Vec::new();
        for exchange in list_of("history", row.take("history").unwrap_or_default())? {
            let pair = exchange.as_array().map(Vec::as_slice);
            let Some([Value::String(question), Value::String(answer)]) = pair else {
                return Err(mistyped("history", &exchange, "pairs of a question and an answer"));
            };
            messages.extend([Message::new("user", question), Message::new("assistant", answer)]);
        }
        messages.push(Message::new("user", &prompt));
        messages.extend(completion.map(|answer| Message::new("assistant", &answer)));
        self.conversation(row, messages, false)
    }

    /// Adds what a row may have beside its messages. ShareGPT lists tools as bare functions.
    fn conversation(
        &self,
        row: &mut Remaining,
        mut messages: Vec<Message>,
        is_share_gpt: bool,
    ) -> Result<Example, String> {
        let data = self.options.data;
        if !messages.first().is_some_and(|first| ["system", "developer"].contains(&first.role())) {
            let own = text_of("system", row.take_any(&["system", "system_prompt"]).into())?;
            let system = own.filter(|text| !text.trim().is_empty()).or(data.system.clone());
            messages.splice(..0, system.map(|text| Message::new("system", &text)));
        }
        let are_bare = is_share_gpt || !row.has("tools");
        let tools = messages::tools(row.take_any(&["tools", "functions"]).into(), are_bare)?;
        let mut arguments = data.chat_template_kwargs.clone().unwrap_or_default();
        if let Some(own) = row.take_any(&["chat_template_kwargs"]) {
            arguments.extend(object_of("chat_template_kwargs", own)?);
        }
        Ok(Example::Chat(Conversation { messages, tools, arguments }))
    }
}

/// A chat that comes from a program and not from a file. `tools` may be null.
pub fn conversation(messages: Value, tools: Value) -> Result<Conversation, String> {
    let messages = messages::messages("messages", messages)?;
    if messages.is_empty() {
        return Err("there are no messages; give at least one".into());
    }
    Ok(Conversation { messages, tools: messages::tools(tools, true)?, ..Conversation::default() })
}

/// A list of messages, or text as one message of `role`.
fn turns(name: &str, role: &str, value: Value) -> Result<Vec<Message>, String> {
    if value.is_array() {
        return messages::messages(name, value);
    }
    Ok(text_of(name, value)?.map(|text| Message::new(role, &text)).into_iter().collect())
}
