//! Rows as prompts for a model to answer, each with the answer that the data has for it.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anetrain_text::{Chat, Conversation, Lesson, Tokenizer};

use crate::containers::Container;
use crate::encoder::{Encoded, Encoder, Tally};
use crate::layout::Example;
use crate::reading::no_tokenizer;
use crate::source::{Kind, Source};
use crate::{Error, ReadOptions, Result};

/// One row, as inference would put it to a model.
#[derive(Debug, Default)]
pub struct Question {
    /// The row's number in its split, from 1.
    pub row: u64,
    /// The prompt's tokens.
    pub ids: Vec<u32>,
    /// The prompt, or in a chat its last message.
    pub text: String,
    /// Whether the prompt is in a chat template.
    pub is_chat: bool,
    /// The data's answer as the model would write it, without special tokens.
    pub answer: Option<String>,
}

/// The rows of one split, all checked. They are read again when they are asked, so that none
/// need stay in memory.
pub struct Questions<'a> {
    encoder: Encoder<'a>,
    files: Vec<(PathBuf, Container)>,
    /// The name of the split, unless it is all of one file.
    pub split_name: Option<String>,
    /// How many there are.
    pub count: usize,
    /// How many rows the split has, including those that are skipped.
    pub rows: u64,
    /// The question with the most tokens in its prompt.
    pub longest: Question,
    /// The most tokens in an answer.
    pub answer_tokens: usize,
    /// What the user should be told about the files.
    pub warnings: Vec<String>,
}

impl<'a> Questions<'a> {
    /// Checks every row. With `needs_answers`, one that has no answer is skipped or refused.
    pub fn open(path: &Path, options: &'a ReadOptions, needs_answers: bool) -> Result<Self> {
        options.check(needs_answers)?;
        let tokenizer = options.tokenizer.ok_or_else(|| no_tokenizer(path))?;
        let source = Source::find(path, options)?;
        let name = source.split_to_judge(options);
        let mut files = Vec::new();
        for file in source.files(&name)? {
            let Kind::Rows(container) = file.kind else {
                let cause = "this has no rows to answer; give JSON, CSV, TSV or Parquet";
                return Err(Error::file(&file.path, cause));
            };
            files.push((file.path, container));
        }
        let mut questions = Self {
            encoder: Encoder::new(options, tokenizer, needs_answers),
            files,
            split_name: (!source.is_file()).then_some(name),
            count: 0,
            rows: 0,
            longest: Question::default(),
            answer_tokens: 0,
            warnings: source.warnings,
        };
        let (mut count, mut longest, mut answer_tokens) = (0, Question::default(), 0);
        let tally = questions.read(|question| -> Result<_> {
            let answer = tokenizer.encode_bare(question.answer.as_deref().unwrap_or_default());
            let answer = answer.map_err(|cause| Error::file(path, cause))?;
            answer_tokens = answer_tokens.max(answer.len());
            if question.ids.len() > longest.ids.len() {
                longest = question;
            }
            count += 1;
            Ok(ControlFlow::Continue(()))
        })?;
        tally.check_some_kept(path)?;
        if count == 0 {
            let cause = "there is no row to answer; give data that is not empty";
            return Err(Error::file(path, cause));
        }
        (questions.count, questions.rows) = (count, tally.rows);
        (questions.longest, questions.answer_tokens) = (longest, answer_tokens);
        questions.warnings.extend(tally.into_warnings(path));
        Ok(questions)
    }

    /// If any row is a chat, the tokenizer with its template.
    pub fn chat_tokenizer(&self) -> Option<&Tokenizer> {
        self.encoder.chat_tokenizer()
    }

    /// Gives each question to `ask`, in order, until that fails or breaks off.
    pub fn ask_each<E: From<Error>>(
        &self,
        ask: impl FnMut(Question) -> Result<ControlFlow<()>, E>,
    ) -> Result<(), E> {
        self.read(ask).map(drop)
    }

    fn read<E: From<Error>>(
        &self,
        mut take: impl FnMut(Question) -> Result<ControlFlow<()>, E>,
    ) -> Result<Tally, E> {
        let mut tally = Tally::default();
        for (path, container) in &self.files {
            let encode = |example| self.question(example);
            let numbered = |row, question| take(Question { row, ..question });
            if self.encoder.each_row((path, *container), &mut tally, encode, numbered)?.is_break() {
                break;
            }
        }
        Ok(tally)
    }

    fn question(&self, example: Example) -> Result<Encoded<Question>, String> {
        let interpreter = &self.encoder.interpreter;
        let question = match example {
            Example::Skipped(reason) => return Ok(Encoded::Skipped(reason)),
            Example::Pair(sides) => {
                return self.question(sides.into_iter().next().expect("two sides"));
            }
            Example::Labelled(good, true) => return self.question(*good),
            Example::Labelled(_, false) => return Ok(Encoded::Skipped("have a bad answer")),
            Example::Chat(conversation) => self.chat_question(conversation)?,
            Example::Joined { prompt, .. } if prompt.is_empty() && interpreter.needs_answers => {
                let cause = "the row is one text, with no answer to compare with; give prompt and \
                             completion, or name them with --prompt-field and --completion-field";
                return Err(cause.into());
            }
            Example::Joined { prompt, completion } => {
                // A plain text is continued.
                let (text, answer) = match prompt.is_empty() {
                    true => (completion.unwrap_or_default(), None),
                    false => (prompt, completion),
                };
                let ids = interpreter.tokenizer.encode(&text).map_err(|cause| cause.to_string())?;
                Question { row: 0, ids, text, is_chat: false, answer }
            }
        };
        if question.ids.is_empty() {
            return Ok(Encoded::Skipped("have no prompt"));
        }
        if question.answer.is_none() && interpreter.needs_answers {
            return Ok(Encoded::Skipped("have no answer"));
        }
        self.encoder.check_ids(&question.ids)?;
        Ok(Encoded::Kept(question, Vec::new()))
    }

    /// The question is all before the last answer. Where answers are not needed, a chat that goes
    /// on past its last answer is a question as a whole.
    fn chat_question(&self, mut conversation: Conversation) -> Result<Question, String> {
        let chat = self.encoder.chat()?;
        let ends_with_answer =
            conversation.messages.last().is_some_and(|last| last.role() == "assistant");
        let mut answer = None;
        if self.encoder.interpreter.needs_answers || ends_with_answer {
            if let Some(last) = conversation.last_answer() {
                conversation.messages.truncate(last + 1);
                answer = Some(last_answer_text(chat, conversation.clone())?);
            }
            conversation.messages.pop_if(|last| last.role() == "assistant");
        }
        let Some(asking) = conversation.messages.last() else {
            return Err("the chat has no message before its answer".into());
        };
        let content = asking.fields.get("content").cloned().unwrap_or_default();
        let text = content.as_str().map_or_else(|| content.to_string(), String::from);
        let ids = chat.prompt(&conversation).map_err(|cause| cause.to_string())?;
        Ok(Question { row: 0, ids, text, is_chat: true, answer })
    }
}

/// The last message as the template has the model write it, without special tokens.
fn last_answer_text(chat: &Chat, mut conversation: Conversation) -> Result<String, String> {
    for earlier in conversation.messages.iter_mut().rev().skip(1) {
        earlier.lesson = Lesson::Context;
    }
    let marked = chat.example(&conversation, false).map_err(|cause| cause.to_string())?;
    let trained = marked.ids.into_iter().zip(marked.trained).filter(|(_, trains)| *trains);
    let words = trained.map(|(id, _)| id).filter(|&id| !chat.tokenizer().is_special(id));
    Ok(chat.tokenizer().decode(&words.collect::<Vec<_>>()))
}
