//! Conversations as the model's own template writes them, and which of their tokens are answers.
//!
//! Templates trim, rewrite and reorder, so an answer cannot be found by searching for its text.
//! The chat is rendered again with that answer replaced, and what differs is the answer.

use std::ops::Range;

use serde::Serialize;
use serde_json::{Map, Value, json};
use tokenizers::Offsets;

use crate::template::Template;
use crate::tokenizer::Model;
use crate::{Error, Result, Tokenizer};

/// Takes the place of an answer. Private-use characters survive trimming and changes of case.
const STAND_IN: &str = "\u{F8F0}\u{F8F1}";
/// The work for a chat grows with the square of this.
const MAX_MESSAGES: usize = 1000;

/// Tokens, and for each whether it belongs to an answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marked {
    /// The tokens.
    pub ids: Vec<u32>,
    /// One for each id.
    pub trained: Vec<bool>,
}

/// A compiled chat template with its tokenizer.
pub struct Chat {
    tokenizer: Tokenizer,
    template: Template,
    /// What the template writes after an answer, up to and including the first special token.
    end_of_turn: String,
}

#[derive(Serialize)]
struct Variables<'a> {
    messages: &'a [Value],
    tools: Option<&'a Value>,
    documents: (),
    add_generation_prompt: bool,
    #[serde(flatten)]
    named_tokens: &'a Map<String, Value>,
}

impl Chat {
    /// Compiles the tokenizer's template.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let source = tokenizer.chat_template().filter(|source| !source.trim().is_empty());
        let source = source.ok_or_else(|| {
            Error::Template(
                "the tokenizer has no chat template; use an instruct model, give its tokenizer \
                 with --tokenizer, or put a chat_template.jinja beside tokenizer.json"
                    .into(),
            )
        })?;
        let template = Template::compile(source)?;
        let mut chat = Self { tokenizer: tokenizer.clone(), template, end_of_turn: String::new() };
        // A template that refuses so plain a chat says why when it is given a real one.
        let probe = [json!({ "role": "user", "content": "?" }), stand_in()];
        let text = chat.render(&probe, None, false).unwrap_or_default();
        let after = text.split_once(STAND_IN).map_or("", |(_, after)| after);
        let (ids, offsets) = chat.encode_with_offsets(after)?;
        let marker = ids.iter().position(|&id| tokenizer.is_special(id));
        chat.end_of_turn = marker.map_or(after.trim_end(), |at| &after[..offsets[at].1]).into();
        Ok(chat)
    }

    /// The special token with which the template ends an answer.
    pub fn end_of_turn(&self) -> Option<u32> {
        let ids = self.tokenizer.encode_bare(&self.end_of_turn).ok()?;
        ids.last().copied().filter(|&id| self.tokenizer.is_special(id))
    }

    /// The tokens after which the model answers `messages`.
    pub fn prompt(&self, messages: &[Value]) -> Result<Vec<u32>> {
        self.tokenizer.encode_bare(&self.render(messages, None, true)?)
    }

    /// The tokens of a whole chat. Each answer and its end-of-turn token is marked.
    pub fn example(&self, messages: &[Value], tools: Option<&Value>) -> Result<Marked> {
        if messages.len() > MAX_MESSAGES {
            let count = messages.len();
            let cause = format!(
                "the chat has {count} messages; split it into chats of up to {MAX_MESSAGES}"
            );
            return Err(Error::Template(cause));
        }
        let text = self.render(messages, tools, false)?;
        let (ids, offsets) = self.encode_with_offsets(&text)?;
        let mut trained = vec![false; ids.len()];
        let mut altered = messages.to_vec();
        for turn in (0..messages.len()).filter(|&turn| messages[turn]["role"] == "assistant") {
            let answer = std::mem::replace(&mut altered[turn], stand_in());
            let span = replaced_span(&text, &self.render(&altered, tools, false)?);
            altered[turn] = answer;
            let Some(span) = span else { continue };

            let ends_as_usual =
                text.as_bytes()[span.end..].starts_with(self.end_of_turn.as_bytes());
            let end = span.end + if ends_as_usual { self.end_of_turn.len() } else { 0 };
            let first = offsets.partition_point(|&(_, to)| to <= span.start);
            let mut last = offsets.partition_point(|&(from, _)| from < end).max(first);
            // A tool call may end with another marker than a plain answer does.
            if !ends_as_usual && ids.get(last).is_some_and(|&id| self.tokenizer.is_special(id)) {
                last += 1;
            }
            trained[first..last].fill(true);
        }
        Ok(Marked { ids, trained })
    }

    /// The text that `apply_chat_template` gives.
    fn render(&self, messages: &[Value], tools: Option<&Value>, prompt: bool) -> Result<String> {
        self.template.render(Variables {
            messages,
            tools,
            documents: (),
            add_generation_prompt: prompt,
            named_tokens: &self.tokenizer.settings().named_tokens,
        })
    }

    /// The ids, and the bytes of `text` that each covers.
    fn encode_with_offsets(&self, text: &str) -> Result<(Vec<u32>, Vec<Offsets>)> {
        if let Model::HuggingFace(model) = self.tokenizer.model() {
            return model.encode_with_offsets(text);
        }
        // The other tokenizers keep every byte, and add only a space at the start and after markers.
        let ids = self.tokenizer.encode_bare(text)?;
        let (mut end, mut first) = (0, true);
        let cover = |&id: &u32| {
            let start = end;
            end = text.len().min(end + self.tokenizer.bytes_of(id, first).len());
            first = self.tokenizer.is_special(id);
            (start, end)
        };
        let offsets = ids.iter().map(cover).collect();
        Ok((ids, offsets))
    }
}

fn stand_in() -> Value {
    json!({ "role": "assistant", "content": STAND_IN })
}

/// The bytes of `text` that the stand-in took the place of in `altered`, unless the template left
/// that answer out.
fn replaced_span(text: &str, altered: &str) -> Option<Range<usize>> {
    let shared_start = text.bytes().zip(altered.bytes()).take_while(|(a, b)| a == b).count();
    let search_from = altered.floor_char_boundary(shared_start);
    let (before, after) = altered[search_from..].split_once(STAND_IN)?;
    let start = shared_start.min(search_from + before.len());
    let ends = text.as_bytes()[start..].iter().rev().zip(after.as_bytes().iter().rev());
    let mut end = text.len() - ends.take_while(|(a, b)| a == b).count();
    if text.len() - end < after.len() {
        // The markers that follow differ too. Keep the last of them whole and outside the span.
        end = start + text.get(start..end)?.rfind('<').unwrap_or(end - start);
    }
    Some(start..end)
}
