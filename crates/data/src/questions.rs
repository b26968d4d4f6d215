//! Rows as prompts for a model to answer, each with the answer that the data has for it.

use std::path::{Path, PathBuf};

use anetrain_text::{Conversation, Lesson, Tokenizer};

use crate::containers::Container;
use crate::encoder::{Encoded, Encoder, Tally};
use crate::layout::Example;
use crate::reading::no_tokenizer;
use crate::source::{Kind, Source, TEST, TRAIN, VALID, canonical};
use crate::{Error, ReadOptions, Result};

/// One row, as inference would put it to a model.
#[derive(Debug)]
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
    /// The most tokens in a prompt, and in an answer.
    pub longest: [usize; 2],
    /// What the user should be told about the files.
    pub warnings: Vec<String>,
}

impl<'a> Questions<'a> {
    /// Checks every row. With `needs_answers`, one that has no answer is skipped or refused.
    pub fn open(path: &Path, options: &'a ReadOptions, needs_answers: bool) -> Result<Self> {
        options.check(needs_answers)?;
        let tokenizer = options.tokenizer.ok_or_else(|| no_tokenizer(path))?;
        let source = Source::find(path, options)?;
        let named = options.data.split.as_deref().map(canonical);
        let name = named.unwrap_or_else(|| source.first_of(&[TEST, VALID, TRAIN]));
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
            longest: [0; 2],
            warnings: source.warnings,
        };
        let (mut count, mut longest) = (0, [0; 2]);
        let tally = questions.read(|question| {
            let answer = tokenizer.encode_bare(question.answer.as_deref().unwrap_or_default());
            let answer = answer.map_err(|cause| Error::file(path, cause))?;
            longest = [longest[0].max(question.ids.len()), longest[1].max(answer.len())];
            count += 1;
            Ok(())
        })?;
        tally.check_some_kept(path)?;
        if count == 0 {
            return Err(Error::file(
                path,
                "there is no row to answer; give data that is not empty",
            ));
        }
        (questions.count, questions.longest) = (count, longest);
        questions.warnings.extend(tally.into_warnings(path));
        Ok(questions)
    }

    /// If any row is a chat, the tokenizer with its template.
    pub fn chat_tokenizer(&self) -> Option<&Tokenizer> {
        self.encoder.chat_tokenizer()
    }

    /// Gives each question to `ask`, in order, until that returns an error or `false`.
    pub fn ask_each<E: From<Error>>(
        &self,
        mut ask: impl FnMut(Question) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut ended = None;
        let read = self.read(|question| match ask(question) {
            Ok(true) => Ok(()),
            end => {
                ended = Some(end.map(drop));
                Err(Error::Setting("the reading was ended".into()))
            }
        });
        ended.unwrap_or_else(|| Ok(read.map(drop)?))
    }

    fn read(&self, mut take: impl FnMut(Question) -> Result<()>) -> Result<Tally> {
        let mut tally = Tally::default();
        for (path, container) in &self.files {
            let encode = |example| self.question(example);
            let numbered = |row, question| take(Question { row, ..question });
            self.encoder.each_row((path, *container), &mut tally, encode, numbered)?;
        }
        Ok(tally)
    }

    fn question(&self, example: Example) -> Result<Encoded<Question>, String> {
        let interpreter = &self.encoder.interpreter;
        let question = match example {
            Example::Skipped(reason) => return Ok(Encoded::Skipped(reason)),
            Example::Chat(conversation) => self.chat_question(conversation)?,
            Example::Joined { prompt, .. } if prompt.is_empty() && interpreter.needs_answers => {
                return Err(
                    "the row is one text, with no answer to compare with; give prompt and \
                            completion, or name them with --prompt-field and --completion-field"
                        .into(),
                );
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
        let messages = &conversation.messages;
        let is_open = messages.last().is_some_and(|last| last.role() != "assistant");
        let last = conversation.last_answer();
        let last = last.filter(|_| self.encoder.interpreter.needs_answers || !is_open);
        let mut answer = None;
        if let Some(last) = last {
            conversation.messages.truncate(last + 1);
            for earlier in &mut conversation.messages[..last] {
                earlier.lesson = Lesson::Context;
            }
            let marked = chat.example(&conversation, false).map_err(|cause| cause.to_string())?;
            let trained = marked.ids.into_iter().zip(marked.trained).filter(|(_, trains)| *trains);
            let words = trained.map(|(id, _)| id).filter(|&id| !chat.tokenizer().is_special(id));
            answer = Some(chat.tokenizer().decode(&words.collect::<Vec<_>>()));
        }
        if last.is_some() || !is_open {
            conversation.messages.pop();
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
