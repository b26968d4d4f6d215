//! Turns a row into one conversation or one text, whichever container it came from.

mod fields;
mod messages;

use anetrain_text::{Conversation, Lesson, Message, Tokenizer};
use serde_json::Value;

use crate::ReadOptions;
use crate::containers::{Container, Fields};
pub use fields::SAME_COMMAND;
use fields::{Remaining, flag_of, list_of, mistyped, object_of, text_of};

const NO_PREFERENCES: &str = "anetrain has no objective for preference data, such as DPO or KTO";

/// What a row stands for.
pub enum Example {
    /// One text, of which the completion trains. Plain text has an empty prompt.
    Joined {
        prompt: String,
        completion: Option<String>,
    },
    Chat(Conversation),
    /// The row is left out. The reason completes "rows that".
    Skipped(&'static str),
}

/// How a row was understood.
pub struct Understood {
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
    /// Whether a table with these columns has a layout, or at least the start of one.
    pub fn is_header(&self, names: &[String]) -> bool {
        let row = Remaining::new(names.iter().map(|name| (name.clone(), true.into())).collect());
        let named = self.options.text_field.or(self.options.data.prompt_field.as_deref());
        named.map_or_else(|| self.layout(&row).is_some(), |name| row.has(name))
    }

    /// The example in a row, or what is wrong with it.
    pub fn read(&self, fields: Fields, container: Container) -> Result<Understood, String> {
        let mut row = Remaining::new(fields);
        let layout = match self.layout(&row) {
            // A spreadsheet's other columns are more likely answers than metadata.
            Some(Layout::Text) if container == Container::Table && row.len() > 1 => None,
            layout => layout,
        };
        let layout = layout.ok_or_else(|| format!("the layout is unknown: {}", row.advice()))?;
        let example = self.example(layout, &mut row)?;
        let example = self.heed_verdict(layout, example, &mut row)?;
        Ok(Understood { example, layout, unused: row.unused() })
    }

    fn layout(&self, row: &Remaining) -> Option<Layout> {
        let (data, has) = (self.options.data, |name| row.has(name));
        let has_column = |name| row.get(name).is_some();
        let fitting = [
            (Layout::NamedText, self.options.text_field.is_some()),
            (Layout::NamedPair, data.prompt_field.is_some()),
            (Layout::Preferences, has("chosen") && has("rejected")),
            (Layout::Messages, has("messages")),
            (Layout::PromptAndCompletion, has("completion") || has("prompt") && !has("text")),
            // With no template, a row's ready-made text is better than its parts.
            (Layout::Text, has("text") && data.joins()),
            (Layout::ShareGpt, has("conversations") || has("conversation")),
            (Layout::Alpaca, has("instruction") && (has_column("output") || !self.needs_answers)),
            (Layout::Text, has_column("text")),
            // What remains are rows of a known table whose cells are blank.
            (Layout::Messages, has_column("messages")),
            (Layout::PromptAndCompletion, has_column("prompt")),
            (Layout::Alpaca, has_column("instruction") && has_column("output")),
        ];
        fitting.into_iter().find(|(_, fits)| *fits).map(|(layout, _)| layout)
    }

    fn example(&self, layout: Layout, row: &mut Remaining) -> Result<Example, String> {
        let data = self.options.data;
        let has_template = self.tokenizer.chat_template().is_some();
        let wants_chat = has_template || data.system.is_some();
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
                // Nothing in two columns parts question from answer, so a base model gets a
                // template for them, if its tokenizer is one that has markers.
                let is_chat = wants_chat || self.tokenizer.is_hugging_face();
                self.pair(row, prompt, data.completion_field.as_deref(), is_chat)
            }
            Layout::PromptAndCompletion => self.pair(row, "prompt", Some("completion"), wants_chat),
            Layout::Preferences => Err(format!(
                "\"chosen\" and \"rejected\" make this a preference pair, and {NO_PREFERENCES}; to \
                 imitate the better answers, keep only those, as \"messages\""
            )),
            Layout::Messages => self.chat(row, "messages"),
            Layout::ShareGpt if row.has("conversations") => self.chat(row, "conversations"),
            Layout::ShareGpt => self.chat(row, "conversation"),
            Layout::Alpaca => self.alpaca(row),
        }
    }

    /// Honours what a row says of its own worth.
    fn heed_verdict(
        &self,
        layout: Layout,
        example: Example,
        row: &mut Remaining,
    ) -> Result<Example, String> {
        if !self.needs_answers {
            return Ok(example);
        }
        // Beside plain text a label is a class, and so is a number beside named columns.
        let is_verdict = |label: &&Value| match layout {
            Layout::NamedText | Layout::Text => false,
            Layout::NamedPair => !label.to_string().contains(['0', '1']),
            _ => true,
        };
        for name in ["label", "kto_tag"] {
            match row.get(name).filter(is_verdict).and_then(flag_of) {
                Some(true) => drop(row.take(name)),
                Some(false) => {
                    return Err(format!(
                        "{name:?} marks this answer as bad, and {NO_PREFERENCES}; keep only the \
                         rows whose {name} is true"
                    ));
                }
                None => {}
            }
        }
        let Some(counts) = row.get("weight").and_then(flag_of) else { return Ok(example) };
        row.take("weight");
        Ok(if counts { example } else { Example::Skipped("have a weight of 0") })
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
        let completion_name = completion_name.unwrap_or_default();
        if prompt.is_null() {
            return Ok(Example::Skipped("have no prompt"));
        }
        if completion.is_null() && self.needs_answers {
            return Ok(Example::Skipped("have no answer"));
        }
        let is_text = !prompt.is_array() && !completion.is_array();
        if is_text && (!is_chat || self.options.data.joins()) {
            let prompt = text_of(prompt_name, prompt)?.unwrap_or_default();
            return Ok(Example::Joined {
                prompt,
                completion: text_of(completion_name, completion)?,
            });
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
        self.conversation(row, messages, false)
    }

    fn alpaca(&self, row: &mut Remaining) -> Result<Example, String> {
        let mut text = |name| text_of(name, row.take(name).unwrap_or_default());
        let parts = [text("instruction")?, text("input")?].into_iter().flatten();
        let parts: Vec<_> = parts.filter(|part| !part.trim().is_empty()).collect();
        let (prompt, completion) = (parts.join("\n\n"), text("output")?);
        if prompt.is_empty() {
            return Ok(Example::Skipped("have no prompt"));
        }
        if completion.is_none() && self.needs_answers {
            return Ok(Example::Skipped("have no answer"));
        }
        if self.options.data.joins() {
            return Ok(Example::Joined { prompt, completion });
        }
        let mut messages = Vec::new();
        for exchange in list_of("history", row.take("history").unwrap_or_default())? {
            let Some([Value::String(question), Value::String(answer)]) =
                exchange.as_array().map(Vec::as_slice)
            else {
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

/// A list of messages, or text as one message of `role`.
fn turns(name: &str, role: &str, value: Value) -> Result<Vec<Message>, String> {
    if value.is_array() {
        return messages::messages(name, value);
    }
    Ok(text_of(name, value)?.map(|text| Message::new(role, &text)).into_iter().collect())
}
