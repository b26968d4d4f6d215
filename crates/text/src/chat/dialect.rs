//! One template, with what small trial chats show about it: how it closes an answer, and in which
//! spelling it takes text, tool calls and their results.
//!
//! The spelling of `transformers` comes first. Another is used only for a template that would
//! otherwise fail, or drop the message.

use serde_json::{Map, Value, json};

use super::{Conversation, Lesson, Message, encode_with_offsets};
use crate::python::{dumps, template_value};
use crate::template::Template;
use crate::{Error, Result, Tokenizer};

/// The words of the trial chats. Private-use characters survive trimming and changes of case.
const ANSWER: &str = "\u{F8E0}";
const FUNCTION: &str = "\u{F8E1}";
const ARGUMENT: &str = "\u{F8E2}";
const RESULT: &str = "\u{F8E3}";

pub struct Dialect {
    template: Template,
    /// `bos_token` and the like.
    named_tokens: Map<String, Value>,
    /// Whether it reads `content` only as a list of typed parts.
    takes_parts: bool,
    /// `None` if no spelling makes it write a tool call.
    calls: Option<CallSpelling>,
    /// Whether it writes a tool's result that is an object rather than text.
    takes_object_results: bool,
    pub has_think_tags: bool,
    pub closing: Closing,
    /// What `add_generation_prompt` adds after a question.
    pub generation_prompt: String,
}

/// What a template writes after the text of a chat's last answer.
#[derive(Default)]
pub struct Closing {
    /// The part that the model must write, through the token at which it stops.
    pub end_of_turn: String,
    /// That token, if it is a special one.
    pub token: Option<u32>,
    /// The rest, such as a newline.
    pub epilogue: String,
}

#[derive(Clone)]
struct CallSpelling {
    /// The `content` of a call that has no text. `None` leaves it as the data has it.
    empty_content: Option<Value>,
    arguments_as_text: bool,
}

impl Dialect {
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let mut dialect = Self {
            template: Template::compile(source)?,
            named_tokens: tokenizer.settings().named_tokens.clone(),
            takes_parts: false,
            calls: None,
            takes_object_results: true,
            has_think_tags: source.contains("</think>"),
            closing: Closing::default(),
            generation_prompt: String::new(),
        };
        let messages = vec![Message::new("user", "?"), Message::new("assistant", ANSWER)];
        let mut plain = Conversation { messages, ..Conversation::default() };
        let mut text = dialect.trial(&plain);
        if !text.contains(ANSWER) {
            dialect.takes_parts = true;
            text = dialect.trial(&plain);
            dialect.takes_parts = text.contains(ANSWER);
        }
        plain.messages.push(Message::new("user", "?"));
        let longer = dialect.trial(&plain);
        let [last, earlier] =
            [&text, &longer].map(|text| text.split_once(ANSWER).map_or("", |(_, after)| after));
        dialect.closing = Closing::split(last, earlier, tokenizer)?;
        let [bare, prompted] =
            [false, true].map(|add| dialect.render(&plain, 1, add).unwrap_or_default());
        dialect.generation_prompt = prompted.strip_prefix(&bare).unwrap_or_default().into();
        dialect.find_call_spelling();
        Ok(dialect)
    }

    pub fn has_tool_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// The conversation with each message as this template needs it, but for typed parts.
    pub fn spell(&self, conversation: &Conversation) -> Result<Conversation> {
        let mut spelt = conversation.clone();
        for (number, message) in (1..).zip(&mut spelt.messages) {
            if message.calls_tools() {
                let spelling = self.calls.as_ref().ok_or_else(|| {
                    Error::Template(format!(
                        "message {number} calls a tool, and this chat template has no tool calls; \
                         give a --chat-template that has them, such as chatml"
                    ))
                })?;
                spelling.apply(message)?;
            }
            let content = message.fields.get_mut("content").filter(|_| !self.takes_object_results);
            if let Some(result @ (Value::Object(_) | Value::Array(_))) = content {
                *result = as_text(result)?;
            }
        }
        Ok(spelt)
    }

    /// The text that `apply_chat_template` gives for the first `count` messages.
    pub fn render(&self, spelt: &Conversation, count: usize, prompt: bool) -> Result<String> {
        let messages = spelt.messages[..count].iter().map(|message| self.fields(message));
        let mut variables = self.named_tokens.clone();
        variables.extend(spelt.arguments.clone());
        variables.insert("messages".into(), messages.collect());
        variables.insert("tools".into(), spelt.tools.clone().into());
        variables.entry("documents").or_insert(Value::Null);
        variables.insert("add_generation_prompt".into(), prompt.into());
        self.template.render(template_value(&variables.into()))
    }

    fn fields(&self, message: &Message) -> Value {
        let mut fields = message.fields.clone();
        // Templates read reasoning under either name.
        if let Some(reasoning) = message.text("reasoning_content") {
            fields.insert("thinking".into(), reasoning.into());
        }
        if let Some(text) = message.text("content").filter(|_| self.takes_parts) {
            fields.insert("content".into(), json!([{ "type": "text", "text": text }]));
        }
        fields.into()
    }

    /// A template that refuses a trial says why when it is given a real chat.
    pub fn trial(&self, conversation: &Conversation) -> String {
        let render = |spelt: Conversation| self.render(&spelt, spelt.messages.len(), false);
        self.spell(conversation).and_then(render).unwrap_or_default()
    }

    fn find_call_spelling(&mut self) {
        for arguments_as_text in [false, true] {
            for empty_content in [None, Some("".into()), Some(Value::Null)] {
                self.calls = Some(CallSpelling { empty_content, arguments_as_text });
                let text = self.trial(&tool_chat(None));
                if text.contains(FUNCTION) && text.contains(ARGUMENT) {
                    let with_result = tool_chat(Some(json!({ "value": RESULT })));
                    // Python would escape a private-use character in an object that it prints.
                    let text = self.trial(&with_result);
                    self.takes_object_results = text.contains(RESULT) || text.contains("f8e3");
                    return;
                }
            }
        }
        (self.calls, self.takes_object_results) = (None, false);
    }
}

impl CallSpelling {
    fn apply(&self, message: &mut Message) -> Result<()> {
        let has_no_text = message.text("content").is_none_or(str::is_empty);
        if let Some(content) = self.empty_content.clone().filter(|_| has_no_text) {
            message.fields.insert("content".into(), content);
        }
        if self.arguments_as_text {
            for arguments in functions(message).filter_map(|call| call.get_mut("arguments")) {
                *arguments = as_text(arguments)?;
            }
        }
        Ok(())
    }
}

impl Closing {
    /// Splits what comes `after` a last answer, at its first special token as a rule.
    ///
    /// Some templates write two in a row. In `<|END_RESPONSE|><|END_OF_TURN|>` the second is the
    /// stop token, and the model must write both. In `<|end|></s>` it ends only the whole text,
    /// which shows in that it does not follow an `earlier` answer.
    fn split(after: &str, earlier: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let (ids, offsets) = encode_with_offsets(tokenizer, after)?;
        let is_special = |at: &usize| tokenizer.is_special(ids[*at]);
        let mut run = (0..ids.len()).skip_while(|at| !is_special(at)).take_while(is_special);
        let is_stop = |&at: &usize| {
            let is_shared = after.get(..offsets[at].1).is_some_and(|end| earlier.starts_with(end));
            is_shared && tokenizer.stop_tokens().contains(&ids[at])
        };
        let last = run.clone().find(is_stop).or_else(|| run.next());
        let length = last.map_or(after.trim_end().len(), |at| offsets[at].1);
        let (end_of_turn, epilogue) = after.split_at(after.floor_char_boundary(length));
        let token = last.map(|at| ids[at]);
        Ok(Self { end_of_turn: end_of_turn.into(), token, epilogue: epilogue.into() })
    }
}

/// The object with `name` and `arguments` in each of a message's tool calls.
pub fn functions(message: &mut Message) -> impl Iterator<Item = &mut Value> {
    let calls = message.fields.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().map(|call| match call.get("function") {
        Some(_) => &mut call["function"],
        None => call,
    })
}

fn as_text(value: &Value) -> Result<Value> {
    dumps(value).map(Value::from).map_err(|cause| Error::Template(cause.to_string()))
}

/// A chat with one tool call, which ends there or goes on to the tool's `result` and an answer.
fn tool_chat(result: Option<Value>) -> Conversation {
    let message = |fields: Value| Message {
        fields: fields.as_object().cloned().unwrap_or_default(),
        lesson: Lesson::Context,
    };
    let function = json!({ "name": FUNCTION, "arguments": { "value": ARGUMENT } });
    let call = json!({ "id": "call00001", "type": "function", "function": function });
    let calling = message(json!({ "role": "assistant", "tool_calls": [call] }));
    let mut messages = vec![Message::new("user", "?"), calling];
    if let Some(content) = result {
        let reply = json!({ "role": "tool", "tool_call_id": "call00001", "content": content });
        messages.extend([message(reply), Message::new("assistant", ANSWER)]);
    }
    let properties = json!({ "value": { "type": "string", "description": "A value" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["value"] });
    let tool = json!({ "name": "tool", "description": "A tool", "parameters": parameters });
    let tools = Some(json!([{ "type": "function", "function": tool }]));
    Conversation { messages, tools, ..Conversation::default() }
}
