//! Has a model answer the rows of some data, and compares its answers with theirs.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::Path;

use anetrain_data::{DataOptions, Feedback, Question, Questions};
use anetrain_text::Chat;

use crate::generate::{Batcher, Finish, GenerateOptions, Generation, Prompt, Request, check_room};
use crate::{Device, EvalOptions, Model, Result};

/// The misses that a [`Matches`] keeps.
const MISSES: usize = 5;
/// An answer may run to twice the longest in the data and this many tokens more. By then it is
/// wrong, and the rest would only take time.
const SLACK_TOKENS: usize = 16;
/// A model whose template has reasoning gets this many further tokens for it.
const REASONING_TOKENS: usize = 1024;

/// A model's answer to one row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The row's number in its split, from 1.
    pub row: u64,
    /// The prompt, or in a chat its last message.
    pub prompt: String,
    /// Whether the prompt went into a chat template.
    pub is_chat: bool,
    /// The row's own answer, if it has one.
    pub expected: Option<String>,
    /// What the model wrote.
    pub generation: Generation,
}

impl Answer {
    /// Whether the two answers are the same, but for outer white space and any reasoning before
    /// `</think>`. `None` if the row has no answer.
    pub fn is_exact_match(&self) -> Option<bool> {
        let conclusion =
            |text: &str| text.rsplit("</think>").next().unwrap_or(text).trim().to_owned();
        Some(conclusion(self.expected.as_ref()?) == conclusion(&self.generation.text))
    }
}

/// How many of a model's greedy answers equal those of the data.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Matches {
    /// The rows that were answered.
    pub examples: u64,
    /// Those that were answered exactly.
    pub right: u64,
    /// Those whose answer the model ended by itself.
    pub stopped: u64,
    /// The first few that were not right.
    pub misses: Vec<Answer>,
    /// What the user should know, such as skipped rows or a device's fallback.
    pub notices: Vec<String>,
}

impl Matches {
    /// The share that is right, from 0 to 1.
    pub fn exact_match(&self) -> f64 {
        self.right as f64 / self.examples as f64
    }
}

/// What [`Model::answer`] tells as it goes.
#[derive(Debug)]
#[non_exhaustive]
pub enum Answering<'a> {
    /// Every row has been checked, and the model is about to load.
    Start {
        /// How many rows will be answered.
        rows: usize,
        /// Which split they are, unless they are all of one file.
        split: Option<&'a str>,
        /// What the user should know about them.
        notices: &'a [String],
    },
    /// The answer to the next row.
    Answer(&'a Answer),
    /// The next row has no prompt.
    Skipped {
        /// Its number in its split, from 1.
        row: u64,
    },
}

/// How to answer rows. Start from `AnswerOptions::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AnswerOptions {
    /// Which rows are read, and how each becomes a prompt.
    pub data: DataOptions,
    /// The field that holds a text to continue.
    pub text_field: Option<String>,
    /// How the answers are drawn.
    pub generate: GenerateOptions,
}

impl Model {
    /// Answers each row of `data`, several at a time. `observer` hears that every row has
    /// been checked, and then each answer in order.
    pub fn answer(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        options: &AnswerOptions,
        mut observer: impl FnMut(Answering),
    ) -> Result<()> {
        ask(self, device, data.as_ref(), options, Purpose::Answer, &mut observer)
    }

    /// Answers each row of `data` greedily, and counts the answers that equal the row's own.
    pub fn exact_match(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        options: &EvalOptions,
    ) -> Result<Matches> {
        self.exact_match_with_progress(device, data.as_ref(), options, &mut |_, _| ())
    }

    /// The same. `progress` hears the rows done and their total.
    pub fn exact_match_with_progress(
        &self,
        device: &Device,
        data: &Path,
        options: &EvalOptions,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Matches> {
        let mut greedy = AnswerOptions::default();
        (greedy.data, greedy.text_field) = (options.data.clone(), options.text_field.clone());
        greedy.generate.temperature = 0.0;
        let purpose = Purpose::Compare {
            max_tokens: options.max_tokens,
            feedback: options.objective.unwrap_or_default().feedback(),
        };
        let (mut matches, mut total) = (Matches::default(), 0);
        ask(self, device, data, &greedy, purpose, &mut |event| match event {
            Answering::Start { rows, notices, .. } => {
                (total, matches.notices) = (rows, notices.into())
            }
            Answering::Skipped { .. } => {}
            Answering::Answer(answer) => {
                matches.examples += 1;
                matches.stopped += u64::from(answer.generation.finish == Finish::StopToken);
                matches.notices.extend_from_slice(&answer.generation.notices);
                if answer.is_exact_match() == Some(true) {
                    matches.right += 1;
                } else if matches.misses.len() < MISSES {
                    matches.misses.push(answer.clone());
                }
                progress(matches.examples as usize, total);
            }
        })?;
        Ok(matches)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Answer,
    /// Each row needs an answer of its own, and by default those decide how long the model's get.
    Compare {
        max_tokens: Option<usize>,
        feedback: Feedback,
    },
}

fn ask(
    model: &Model,
    device: &Device,
    data: &Path,
    options: &AnswerOptions,
    purpose: Purpose,
    observer: &mut dyn FnMut(Answering),
) -> Result<()> {
    let model = model.clone().with_template(&options.data)?;
    let mut reading = model.reading(&options.data, options.text_field.as_deref());
    if let Purpose::Compare { feedback, .. } = purpose {
        reading.feedback = feedback;
    }
    let questions = Questions::open(data, &reading, purpose != Purpose::Answer)?;
    let chat = questions.chat_tokenizer().map(Chat::new).transpose()?;
    let (longest_prompt, longest_answer) = (questions.longest.ids.len(), questions.answer_tokens);
    let mut options = options.generate.clone();
    if let Purpose::Compare { max_tokens, .. } = purpose {
        let reasoning = if chat.as_ref().is_some_and(Chat::reasons) { REASONING_TOKENS } else { 0 };
        options.max_tokens = max_tokens.unwrap_or(2 * longest_answer + SLACK_TOKENS + reasoning);
    }

    let mut speaker = model.clone();
    speaker.tokenizer = questions.chat_tokenizer().or(model.tokenizer.as_ref()).cloned();
    let generator = speaker.generator(device, &options)?;
    let in_row = format!("{}, row {}", data.display(), questions.longest.row);
    check_room(longest_prompt, generator.context()).map_err(|error| error.at(in_row))?;
    let capacity = longest_prompt.saturating_add(options.max_tokens).min(generator.context());
    let slots = generator.sequences(capacity);
    let split = questions.split_name.as_deref();
    observer(Answering::Start { rows: questions.count, split, notices: &questions.warnings });
    let mut rows =
        InOrder { batcher: None, asked: VecDeque::new(), next_row: 1, options: &options, observer };
    questions.ask_each(|mut question| -> Result<_> {
        let capacity = capacity.min(generator.context_for(question.ids.len(), &options));
        rows.work_while(|it| !it.has_room() || it.capacity != capacity && !it.is_idle())?;
        if options.is_stopped() {
            return Ok(ControlFlow::Break(()));
        }
        let end_of_turn = chat.as_ref().filter(|_| question.is_chat).and_then(Chat::end_of_turn);
        let prompt = Prompt { ids: std::mem::take(&mut question.ids), end_of_turn };
        // One of another capacity goes first, so that the model is never in memory twice.
        let kept = rows.batcher.take().filter(|it| it.capacity == capacity);
        let batcher = rows.batcher.insert(kept.map_or_else(|| generator.batcher(capacity), Ok)?);
        batcher.widen(slots);
        batcher.start(Request::new(prompt, &options, question.row - 1)?, question.row);
        rows.asked.push_back((question, None));
        Ok(ControlFlow::Continue(()))
    })?;
    rows.work_while(|batcher| !batcher.is_idle())?;
    if !options.is_stopped() {
        rows.skip_to(questions.rows + 1);
    }
    Ok(())
}

/// Rows that are answered together, and told in their order.
struct InOrder<'a> {
    /// A request's tag is its row.
    batcher: Option<Batcher<'static, u64>>,
    /// The rows that have not been told, with their answers so far.
    asked: VecDeque<(Question, Option<Generation>)>,
    next_row: u64,
    options: &'a GenerateOptions,
    observer: &'a mut dyn FnMut(Answering),
}

impl InOrder<'_> {
    fn work_while(&mut self, is_due: impl Fn(&Batcher<'static, u64>) -> bool) -> Result<()> {
        while let Some(batcher) = self.batcher.as_mut().filter(|it| is_due(it)) {
            let ended = match self.options.is_stopped() {
                true => batcher.interrupt(|_| true),
                false => batcher.step(|_, _| ControlFlow::Continue(())),
            };
            for (row, generation) in ended {
                let place = self.asked.partition_point(|(question, _)| question.row < row);
                self.asked[place].1 =
                    Some(generation.map_err(|error| error.at(format!("row {row}")))?);
            }
            while let Some((question, Some(generation))) =
                self.asked.pop_front_if(|(_, it)| it.is_some())
            {
                let Question { row, text: prompt, is_chat, answer: expected, .. } = question;
                self.skip_to(row);
                (self.observer)(Answering::Answer(&Answer {
                    row,
                    prompt,
                    is_chat,
                    expected,
                    generation,
                }));
            }
        }
        Ok(())
    }

    /// Tells of the skipped rows before this one.
    fn skip_to(&mut self, row: u64) {
        (self.next_row..row).for_each(|row| (self.observer)(Answering::Skipped { row }));
        self.next_row = row + 1;
    }
}
