//! Rows that judge their answers: pairs of a better and a worse one, and answers with a label.

use anetrain_text::Lesson;
use serde_json::Value;

use super::fields::{Remaining, flag_of, text_of};
use super::messages::unquote_list;
use super::{Example, Interpreter, LABELS, Layout};
use crate::Feedback;

/// The names of a pair's prompt, in order. The first three always hold messages.
const PROMPTS: [&str; 8] = [
    "conversations",
    "conversation",
    "messages",
    "prompt",
    "question",
    "query",
    "problem",
    "input",
];
const SIDES: [&str; 2] = ["chosen", "rejected"];

impl Interpreter<'_> {
    /// The example in a row of preference data, which has `layout` if that is known.
    pub(super) fn judged(&self, layout: Layout, row: &mut Remaining) -> Result<Example, String> {
        let wanted = self.options.feedback;
        let label = LABELS.into_iter().find(|name| row.get(name).is_some());
        let is_text = matches!(layout, Layout::Text | Layout::NamedText);
        match (wanted, layout, label) {
            (Feedback::Pairs, Layout::Preferences, _) => self.preference_pair(row),
            (_, Layout::Preferences, _) => Err(found_pair(wanted)),
            (Feedback::Labels, _, Some(name)) if !is_text => self.labelled(layout, name, row),
            (Feedback::Labels, _, Some(_)) => {
                Err(format!("the layout is unknown: {}", row.advice()))
            }
            (_, _, Some(name)) if !is_text && row.get(name).and_then(flag_of).is_some() => {
                Err(Feedback::Labels
                    .mismatch(&format!("{name:?} marks this answer as good or bad"), wanted))
            }
            _ => Err(Feedback::None.mismatch("this row does not judge its answer", wanted)),
        }
    }

    fn labelled(&self, layout: Layout, name: &str, row: &mut Remaining) -> Result<Example, String> {
        let label = row.require(name)?;
        let example = self.example(layout, row)?;
        if label.is_null() {
            return Ok(Example::Skipped("have no label"));
        }
        let is_good = flag_of(&label).ok_or_else(|| {
            format!("{name:?} is {label}; expected true for a good answer, or false for a bad one")
        })?;
        Ok(Example::Labelled(Box::new(only_the_reply(example)), is_good))
    }

    pub(super) fn preference_pair(&self, row: &mut Remaining) -> Result<Example, String> {
        let mut side = |name| -> Result<Value, String> {
            let value = unquote_list(name, row.require(name)?)?;
            Ok(if value.is_object() { vec![value].into() } else { value })
        };
        let answers = [side(SIDES[0])?, side(SIDES[1])?];
        if answers.iter().any(Value::is_null) {
            return Ok(Example::Skipped("have no answer"));
        }
        if answers[0] == answers[1] {
            return Ok(Example::Skipped("have the same answer twice"));
        }
        // Each side takes the row's system message and tools.
        let [chosen, rejected] = match self.prompt_of(row, answers)? {
            (Prompt::Alpaca, answers) => both_sides(row, answers, |row, name, answer| {
                Ok(only_the_reply(self.alpaca(row, text_of(name, answer)?)?))
            })?,
            (Prompt::Field(field, prompt), answers) => {
                both_sides(row, answers, |row, name, answer| {
                    let is_chat =
                        self.wants_chat() || field != "prompt" && self.tokenizer.is_hugging_face();
                    self.question_and_answer(row, (&field, prompt.clone()), (name, answer), is_chat)
                })?
            }
            (Prompt::SharedText(prompt), answers) => {
                both_sides(row, answers, |_, name, answer| {
                    Ok(Example::Joined {
                        prompt: prompt.clone(),
                        completion: text_of(name, answer)?,
                    })
                })?
            }
        };
        Ok(Example::Pair(Box::new([chosen, rejected])))
    }

    /// Finds the prompt, and takes it out of the answers if they repeat it.
    fn prompt_of(
        &self,
        row: &mut Remaining,
        answers: [Value; 2],
    ) -> Result<(Prompt, [Value; 2]), String> {
        let named = self.options.data.prompt_field.as_deref();
        if named.is_none()
            && row.has("instruction")
            && !row.has("prompt")
            && let [Some(chosen), Some(rejected)] = answers.each_ref().map(as_one_text)
        {
            return Ok((Prompt::Alpaca, [chosen, rejected]));
        }
        // Beside a prompt, `messages` repeats the better side.
        let usual = PROMPTS.into_iter().filter(|&name| name != "messages" || !row.has("prompt"));
        let field = named
            .or(usual.clone().find(|name| row.has(name)))
            .or(usual.clone().find(|name| row.get(name).is_some()));
        let given = field.map(|name| unquote_list(name, row.require(name)?)).transpose()?;

        if let [Value::Array(chosen), Value::Array(rejected)] = &answers {
            let pairs = chosen
                .iter()
                .zip(rejected)
                .take(chosen.len().min(rejected.len()).saturating_sub(1));
            let shared = pairs.take_while(|(a, b)| a == b).count();
            let repeats_prompt = match &given {
                Some(Value::Array(prompt)) => chosen.starts_with(prompt),
                _ => chosen.first().is_some_and(|first| !is_an_answer(first)),
            };
            let goes_on_asking =
                |side: &Vec<Value>| side.get(shared).is_some_and(|next| !is_an_answer(next));
            if repeats_prompt && (shared == 0 || goes_on_asking(chosen) || goes_on_asking(rejected))
            {
                return Err("\"chosen\" and \"rejected\" differ before their answers; a pair has one prompt".into());
            }
            if repeats_prompt {
                let prompt = Prompt::Field(SIDES[0].into(), chosen[..shared].into());
                return Ok((prompt, [chosen, rejected].map(|side| side[shared..].into())));
            }
        }
        if let Some((field, prompt)) = field.zip(given) {
            return Ok((Prompt::Field(field.into(), prompt), answers));
        }
        let texts = answers[0].as_str().zip(answers[1].as_str());
        match texts.map(|(chosen, rejected)| (shared_words(chosen, rejected), chosen, rejected)) {
            // Two answers may start alike by chance. If another field could be their question, only a whole line counts.
            Some((end @ 1.., chosen, rejected)) if !row.has_words() || chosen[..end].contains('\n') => {
                Ok((Prompt::SharedText(chosen[..end].into()), [chosen, rejected].map(|it| it[end..].into())))
            }
            _ => Err("this pair has no \"prompt\", and \"chosen\" and \"rejected\" do not start with one; name the \
                      field of the prompts with --prompt-field".into()),
        }
    }
}

enum Prompt {
    /// It is still in the row, as an instruction and its input.
    Alpaca,
    /// Text or messages, from the field of this name.
    Field(String, Value),
    /// The text that both sides start with. It is already laid out, so it takes no template.
    SharedText(String),
}

pub(super) fn found_pair(wanted: Feedback) -> String {
    Feedback::Pairs.mismatch("\"chosen\" and \"rejected\" make this a preference pair", wanted)
}

fn both_sides(
    row: &mut Remaining,
    [chosen, rejected]: [Value; 2],
    read: impl Fn(&mut Remaining, &str, Value) -> Result<Example, String>,
) -> Result<[Example; 2], String> {
    Ok([read(&mut row.clone(), SIDES[0], chosen)?, read(row, SIDES[1], rejected)?])
}

fn is_an_answer(message: &Value) -> bool {
    super::messages::messages("", vec![message.clone()].into())
        .is_ok_and(|it| it[0].role() == "assistant")
}

/// An answer that is a text, or one message of the assistant's with only a text.
fn as_one_text(answer: &Value) -> Option<Value> {
    if answer.is_string() {
        return Some(answer.clone());
    }
    match &super::messages::messages("", answer.clone()).ok()?[..] {
        [only] if only.role() == "assistant" && only.fields.len() == 2 => {
            only.fields.get("content").cloned()
        }
        _ => None,
    }
}

/// The bytes of the whole words that two texts start with. A space at the end of those belongs to the word after it.
fn shared_words(a: &str, b: &str) -> usize {
    let alike = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    let mut shared = &a[..alike.map(|(a, _)| a.len_utf8()).sum()];
    // Scripts with no spaces have no other place to cut.
    if [a, b].iter().any(|text| text[shared.len()..].starts_with(char::is_alphanumeric)) {
        shared = shared.trim_end_matches(|c: char| c.is_ascii_alphanumeric());
    }
    shared.strip_suffix(' ').unwrap_or(shared).len()
}

/// A judgement is of what follows the user's last message, so earlier answers become context.
fn only_the_reply(mut example: Example) -> Example {
    if let Example::Chat(chat) = &mut example {
        let before = chat.last_answer().unwrap_or(0);
        let asked = chat.messages[..before].iter().rposition(|it| it.role() == "user").unwrap_or(0);
        chat.messages[..asked].iter_mut().for_each(|message| message.lesson = Lesson::Context);
    }
    example
}
