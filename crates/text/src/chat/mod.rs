//! Conversations as the model's own template writes them, and which of their tokens train.
//!
//! An answer is all that the model must write after the generation prompt, through the token that
//! ends its turn. `dialect` spells messages as a template needs them, `tags` follows them through
//! it, and `answers` finds what trains. `calls` reads the tool calls that a model writes.

mod answers;
mod calls;
mod dialect;
mod tags;

use std::ops::Range;
use std::sync::OnceLock;

use serde_json::{Map, Value};
use tokenizers::Offsets;

use crate::settings::DEFAULT;
use crate::tokenizer::Model;
use crate::{Error, Result, Tokenizer};
pub use calls::{CallSyntax, ToolCall};
use dialect::Dialect;

/// The work for a chat grows with the square of this.
const MAX_MESSAGES: usize = 1000;
/// The template that `transformers` takes for a chat with tools.
const TOOL_USE: &str = "tool_use";

/// Whether the model should learn to write a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lesson {
    /// It is an answer to learn.
    Answer,
    /// It is part of a prompt.
    Context,
    /// It is an answer that the data marks as bad. It never trains, even where prompts do.
    Unwanted,
}

/// One turn of a [`Conversation`].
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// What a template reads: `role`, and `content`, `reasoning_content` or `tool_calls`.
    pub fields: Map<String, Value>,
    /// Whether it trains.
    pub lesson: Lesson,
}

impl Message {
    /// A message of plain text. It trains if it is the assistant's.
    pub fn new(role: &str, content: &str) -> Self {
        let fields = [("role", role), ("content", content)];
        Self {
            fields: fields.into_iter().map(|(key, text)| (key.into(), text.into())).collect(),
            lesson: if role == "assistant" { Lesson::Answer } else { Lesson::Context },
        }
    }

    /// Such as `user`.
    pub fn role(&self) -> &str {
        self.text("role").unwrap_or_default()
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.fields.get(key)?.as_str()
    }

    fn calls_tools(&self) -> bool {
        self.fields.contains_key("tool_calls")
    }
}

/// What a chat template is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// In order.
    pub messages: Vec<Message>,
    /// The list of tools that the model may call.
    pub tools: Option<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub arguments: Map<String, Value>,
}

impl Conversation {
    /// The index of the last message to learn.
    pub fn last_answer(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.lesson == Lesson::Answer)
    }
}

/// A way in which a chat trains that its author may not expect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caveat {
    /// The template leaves reasoning out of earlier turns.
    EarlierReasoningDropped,
    /// The template writes the same with the list of tools as without it.
    ToolsIgnored,
    /// The template would drop part of the last turn, so the chat was put together as at inference.
    Reassembled,
    /// An answer does not go on from the template's generation prompt.
    PromptNotContinued,
    /// The template ends an answer with no special token.
    NoEndOfTurn,
    /// An answer has no text and no tool call.
    EmptyAnswer,
    /// An answer starts with a space, as padded cells and completions for joining do.
    PaddedAnswer,
}

impl Caveat {
    /// Completes a sentence that starts with "in 3 chats,".
    pub fn explanation(self) -> &'static str {
        match self {
            Self::EarlierReasoningDropped => {
                "the template drops the reasoning of earlier turns, as it does at inference, so \
                 that reasoning does not train"
            }
            Self::ToolsIgnored => "the template has no place for the list of tools",
            Self::Reassembled => {
                "the template would drop the last turn's reasoning or system message, so that \
                 turn trains after the prompt that inference gives it"
            }
            Self::PromptNotContinued => {
                "an answer does not go on from the template's generation prompt as it would at \
                 inference; see whether --chat-template-kwargs should turn its reasoning on or off"
            }
            Self::NoEndOfTurn => {
                "the template ends an answer with no special token, so the model does not \
                 learn to stop there; --chat-template chatml has one"
            }
            Self::EmptyAnswer => "an answer is empty, and trains as such",
            Self::PaddedAnswer => "an answer starts with a space, which is kept as it is written",
        }
    }
}

/// Tokens, and for each whether it trains.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marked {
    /// The tokens.
    pub ids: Vec<u32>,
    /// One for each id.
    pub trained: Vec<bool>,
    /// What to tell the user about it.
    pub caveats: Vec<Caveat>,
}

/// A tokenizer's compiled chat templates.
pub struct Chat {
    tokenizer: Tokenizer,
    default: Dialect,
    tool_use: Option<Dialect>,
    /// Learnt when it is first needed.
    call_syntax: OnceLock<Result<CallSyntax, String>>,
}

impl Chat {
    /// Compiles the tokenizer's templates.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let compile = |wanted: &str| {
            let named = tokenizer.chat_templates().find(|(name, _)| *name == wanted);
            named.map(|(_, source)| Dialect::new(source, tokenizer)).transpose()
        };
        let missing = "the model has no chat template; use an instruct model or one that was \
                       tuned on chats, or give a --chat-template";
        let default = compile(DEFAULT)?.ok_or_else(|| Error::Template(missing.into()))?;
        Ok(Self {
            tokenizer: tokenizer.clone(),
            default,
            tool_use: compile(TOOL_USE)?,
            call_syntax: OnceLock::new(),
        })
    }

    /// The tokenizer that it encodes with.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The special token with which the template ends an answer.
    pub fn end_of_turn(&self) -> Option<u32> {
        self.default.closing.token
    }

    /// Whether the template has a form for reasoning, which may come before any answer.
    pub fn reasons(&self) -> bool {
        self.default.has_think_tags
    }

    /// How the model writes tool calls. It fails if the template has no place for tools or for their calls.
    pub fn call_syntax(&self) -> Result<&CallSyntax> {
        let dialect = self.tool_use.as_ref().unwrap_or(&self.default);
        let learn =
            || CallSyntax::learn(dialect, &self.tokenizer).map_err(|cause| cause.to_string());
        self.call_syntax.get_or_init(learn).as_ref().map_err(|cause| Error::Template(cause.clone()))
    }

    /// The tokens after which the model writes the next message of `conversation`.
    pub fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.tokenizer.encode_bare(&self.prompt_text(conversation)?)
    }

    /// The text of [`Chat::prompt`].
    pub fn prompt_text(&self, conversation: &Conversation) -> Result<String> {
        let dialect = self.dialect(conversation)?;
        let spelt = dialect.spell(conversation)?;
        dialect.render(&spelt, spelt.messages.len(), true)
    }

    /// The tokens of a whole chat, with its answers marked, or with `prompts_train` all that is
    /// not [`Lesson::Unwanted`].
    pub fn example(&self, conversation: &Conversation, prompts_train: bool) -> Result<Marked> {
        let dialect = self.dialect(conversation)?;
        let mut found = answers::find(dialect, &dialect.spell(conversation)?)?;
        let (ids, offsets) = encode_with_offsets(&self.tokenizer, &found.text)?;
        let mut trained = vec![prompts_train; ids.len()];
        for (lesson, Range { start, end }) in found.spans {
            // A token that spans the start of an answer belongs to it. One of white space alone,
            // such as two newlines, is rather a prompt that inference tokenizes differently.
            let mut first = offsets.partition_point(|&(_, to)| to <= start);
            let spans_start = offsets.get(first).is_some_and(|&(from, _)| from < start);
            if spans_start && self.tokenizer.decode(&ids[first..=first]).trim().is_empty() {
                first += 1;
                found.caveats.push(Caveat::PromptNotContinued);
            }
            let last = offsets.partition_point(|&(from, _)| from < end).max(first);
            trained[first..last].fill(lesson == Lesson::Answer);
            let ends_turn =
                ids[first..last].last().is_some_and(|&id| self.tokenizer.is_special(id));
            if !ends_turn || dialect.closing.token.is_none() {
                found.caveats.push(Caveat::NoEndOfTurn);
            }
        }
        found.caveats.sort();
        found.caveats.dedup();
        Ok(Marked { ids, trained, caveats: found.caveats })
    }

    fn dialect(&self, conversation: &Conversation) -> Result<&Dialect> {
        let count = conversation.messages.len();
        if count > MAX_MESSAGES {
            return Err(Error::Template(format!(
                "the chat has {count} messages; split it into chats of up to {MAX_MESSAGES}"
            )));
        }
        // `transformers` goes by the list of tools alone. A call without one needs the template
        // for tools too, if the default cannot write it.
        let has_calls = conversation.messages.iter().any(Message::calls_tools);
        let needs_tools =
            conversation.tools.is_some() || (has_calls && !self.default.has_tool_calls());
        Ok(self.tool_use.as_ref().filter(|_| needs_tools).unwrap_or(&self.default))
    }
}

/// The ids, and the bytes of `text` that each covers.
fn encode_with_offsets(tokenizer: &Tokenizer, text: &str) -> Result<(Vec<u32>, Vec<Offsets>)> {
    if let Model::HuggingFace(model) = tokenizer.model() {
        return model.encode_with_offsets(text);
    }
    // The other tokenizers keep every byte, and add only a space at the start and after markers.
    let ids = tokenizer.encode_bare(text)?;
    let (mut end, mut first) = (0, true);
    let cover = |&id: &u32| {
        let start = end;
        end = text.len().min(end + tokenizer.bytes_of(id, first).len());
        first = tokenizer.is_special(id);
        (start, end)
    };
    let offsets = ids.iter().map(cover).collect();
    Ok((ids, offsets))
}
