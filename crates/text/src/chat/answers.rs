//! Finds the answers in a rendered chat, and makes sure that the template lost nothing.
//!
//! An answer starts where the generation prompt for it ends, and ends where the chat would end if
//! it were the last message. Both are found by rendering the chat up to there.

use std::ops::Range;

use super::dialect::Dialect;
use super::tags::{self, END_OF_REASONING, Kind, Piece, Rendering};
use super::{Caveat, Conversation, Lesson, Message};
use crate::{Error, Result};

/// The text that trains.
pub struct Answers {
    pub text: String,
    /// The bytes of each answer, wanted or not.
    pub spans: Vec<(Lesson, Range<usize>)>,
    pub caveats: Vec<Caveat>,
}

/// `conversation` is spelt as `dialect` needs it.
pub fn find(dialect: &Dialect, conversation: &Conversation) -> Result<Answers> {
    let count = conversation.messages.len();
    let text = dialect.render(conversation, count, false)?;
    let (tagged, pieces) = tags::tag(conversation);
    let last = conversation.last_answer().unwrap_or(count.saturating_sub(1));
    let search = Search { dialect, conversation: &tagged, pieces: &pieces, last };

    let mut whole = search.render(count, false)?;
    // Tags change nothing else, unless the template looks into the text, say for its length.
    let tags_are_harmless = whole.text == text;
    let is_reassembled = tags_are_harmless && search.first_loss(&whole).is_some();
    if is_reassembled {
        whole = search.reassemble()?;
    }
    if let Some(piece) = search.first_loss(&whole) {
        return Err(loss(piece, conversation));
    }
    let mut caveats = search.other_caveats(conversation)?;
    caveats.extend(is_reassembled.then_some(Caveat::Reassembled));
    caveats.extend(search.missing(&whole).next().map(|_| Caveat::EarlierReasoningDropped));

    // Without tags, an answer is found only where the chat goes on from its generation prompt.
    let (search, whole) = match tags_are_harmless {
        true => (search, whole),
        false => (Search { conversation, ..search }, Rendering { text, ..Rendering::default() }),
    };
    let written = &conversation.messages[..if is_reassembled { last + 1 } else { count }];
    let mut spans = Vec::new();
    for (turn, message) in written.iter().enumerate().filter(|(_, m)| m.lesson != Lesson::Context) {
        let (span, continues_prompt) = search.span(&whole, turn)?;
        if !continues_prompt && !tags_are_harmless {
            return Err(Error::Template(format!(
                "the chat template rewrites message {} in a way that hides where it starts; give \
                 another --chat-template",
                turn + 1
            )));
        }
        caveats.extend((turn == last && !continues_prompt).then_some(Caveat::PromptNotContinued));
        spans.push((message.lesson, span));
    }
    Ok(Answers { text: whole.text, spans, caveats })
}

struct Search<'a> {
    dialect: &'a Dialect,
    conversation: &'a Conversation,
    pieces: &'a [Piece],
    /// The last answer that trains.
    last: usize,
}

impl Search<'_> {
    fn render(&self, count: usize, prompt: bool) -> Result<Rendering> {
        Ok(Rendering::new(&self.dialect.render(self.conversation, count, prompt)?))
    }

    /// The bytes of answer `turn` in `whole`, and whether it goes on from its generation prompt.
    fn span(&self, whole: &Rendering, turn: usize) -> Result<(Range<usize>, bool)> {
        let (start, continues_prompt) = match self.render(turn, true) {
            // The answer is a greeting, and many templates cannot write a chat of no messages.
            Err(_) if turn == 0 => {
                let prompt = &self.dialect.generation_prompt;
                whole.text.find(prompt).map_or((0, false), |at| (at + prompt.len(), true))
            }
            prompt => start_of_answer(whole, &prompt?),
        };
        let closing = &self.dialect.closing;
        let mut through = self.render(turn + 1, false)?;
        let closed = through.text.strip_suffix(&closing.epilogue);
        through.text.truncate(closed.unwrap_or(through.text.trim_end()).len());
        let (mut end, agrees) = whole.end_of(&through);
        // An earlier turn may close with another marker than a last one, or with the next turn's.
        if !agrees || closing.end_of_turn.is_empty() {
            end = marker_at(&whole.text, end).end;
        }
        Ok((start..end.max(start), continues_prompt))
    }

    /// The pieces up to the last answer that `rendering` lacks.
    fn missing(&self, rendering: &Rendering) -> impl Iterator<Item = Piece> {
        let absent = |(index, _): &(usize, &Piece)| !rendering.places.contains_key(index);
        let missing = self.pieces.iter().enumerate().filter(absent).map(|(_, piece)| *piece);
        missing.filter(|piece| piece.message <= self.last)
    }

    /// The first missing piece that matters. Templates drop earlier reasoning on purpose, and some
    /// take the text beside a tool call for reasoning.
    fn first_loss(&self, rendering: &Rendering) -> Option<Piece> {
        self.missing(rendering).find(|piece| {
            let is_aside = match piece.kind {
                Kind::Reasoning => true,
                Kind::Text => self.conversation.messages[piece.message].calls_tools(),
                Kind::ToolCall => false,
            };
            piece.message == self.last || !is_aside
        })
    }

    /// The chat as inference meets it: the generation prompt, and then the last answer. Some
    /// templates write a system message only into such a prompt, and some drop all reasoning.
    fn reassemble(&self) -> Result<Rendering> {
        let mut whole = self.render(self.last, true)?;
        let through = self.render(self.last + 1, false)?;
        let (mut start, _) = start_of_answer(&through, &whole);
        let mut missing = self.missing(&through).filter(|piece| piece.message == self.last);
        let lacks_reasoning = missing.any(|piece| piece.kind == Kind::Reasoning);
        let may_reason =
            self.dialect.has_think_tags && !whole.text.trim_end().ends_with(END_OF_REASONING);
        if lacks_reasoning && may_reason {
            let reasoning =
                Rendering::new(&inline_reasoning(&self.conversation.messages[self.last]));
            // The prompt may have opened the reasoning already.
            let is_opened = |opening: &&str| whole.text.ends_with(opening);
            let opened = ["<think>\n", "<think>"].into_iter().find(is_opened);
            let opened = opened.filter(|opening| reasoning.text.starts_with(opening));
            whole.append(&reasoning, opened.map_or(0, str::len));
            let answer = through.text[start..].trim_start();
            let answer = answer.strip_prefix(END_OF_REASONING).unwrap_or(answer).trim_start();
            start = through.text.len() - answer.len();
        }
        whole.append(&through, start);
        Ok(whole)
    }

    fn other_caveats(&self, conversation: &Conversation) -> Result<Vec<Caveat>> {
        let is_empty = |(turn, message): (usize, &Message)| {
            message.lesson == Lesson::Answer
                && self.pieces.iter().all(|piece| piece.message != turn)
        };
        let render = |chat: &Conversation| self.dialect.render(chat, chat.messages.len(), false);
        let ignores_tools = conversation.tools.is_some() && {
            let without = Conversation { tools: None, ..conversation.clone() };
            render(&without).ok() == Some(render(conversation)?)
        };
        let is_padded = |message: &Message| {
            message.lesson == Lesson::Answer
                && message.text("content").is_some_and(|text| text.starts_with(' '))
        };
        let caveats = [
            conversation.messages.iter().any(is_padded).then_some(Caveat::PaddedAnswer),
            ignores_tools.then_some(Caveat::ToolsIgnored),
            conversation.messages.iter().enumerate().any(is_empty).then_some(Caveat::EmptyAnswer),
        ];
        Ok(caveats.into_iter().flatten().collect())
    }
}

/// Where the answer to `prompt` starts in `whole`, and whether all of the prompt comes before it.
fn start_of_answer(whole: &Rendering, prompt: &Rendering) -> (usize, bool) {
    match whole.end_of(prompt) {
        (start, true) => (start, true),
        (parting, false) => {
            // If the two part just after `<think>`, the answer starts with that tag.
            let before = &whole.text[..marker_at(&whole.text, parting).start];
            (before.trim_end().strip_suffix("<think>").unwrap_or(before).len(), false)
        }
    }
}

/// The marker such as `<|end|>` that byte `at` starts or lies in, or else the empty range there.
fn marker_at(text: &str, at: usize) -> Range<usize> {
    let is_boundary = |c: char| c == '<' || c == '>' || c.is_whitespace();
    let start = if text[at..].starts_with('<') { Some(at) } else { text[..at].rfind(is_boundary) };
    let marker = start.filter(|&start| text[start..].starts_with('<')).and_then(|start| {
        let end = start + 1 + text[start + 1..].find(is_boundary)?;
        text[end..].starts_with('>').then_some(start..end + 1)
    });
    marker.unwrap_or(at..at)
}

/// An answer's reasoning between think tags, with the white space that follows it.
fn inline_reasoning(answer: &Message) -> String {
    if let Some(reasoning) = answer.text("reasoning_content") {
        return format!("<think>\n{}\n{END_OF_REASONING}\n\n", reasoning.trim_matches('\n'));
    }
    let content = answer.text("content").unwrap_or_default();
    let rest = tags::split_reasoning(content).1.trim_start();
    content[..content.len() - rest.len()].trim_start().to_owned()
}

fn loss(piece: Piece, conversation: &Conversation) -> Error {
    let what = match (piece.kind, conversation.messages[piece.message].role()) {
        (Kind::Reasoning, _) => "the reasoning".into(),
        (Kind::ToolCall, _) => "a tool call".into(),
        (Kind::Text, role) => format!("the {role}'s text"),
    };
    Error::Template(format!(
        "the chat template drops {what} in message {}, so it would not train; take it out of the \
         data, or give a --chat-template that keeps it, such as chatml",
        piece.message + 1
    ))
}
