//! Turns the rows of a file into tokens, and keeps count of what the user should be told.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::OnceLock;

use anetrain_text::{Caveat, Chat, Marked, Tokenizer};
use rayon::prelude::*;

use crate::containers::{Container, Row};
use crate::judgement::Judgement;
use crate::layout::{Example, Interpreter, Layout, ParsedRow};
use crate::{Error, ReadOptions, Result};

/// About how much is encoded in parallel at a time.
const ROUND_BYTES: usize = 1 << 20;
/// The most unused fields that are named.
const MAX_UNUSED: usize = 30;

pub struct Encoder<'a> {
    pub interpreter: Interpreter<'a>,
    /// Made at the first chat.
    chat: OnceLock<Result<Chat, String>>,
}

impl<'a> Encoder<'a> {
    pub fn new(options: &'a ReadOptions, tokenizer: &'a Tokenizer, needs_answers: bool) -> Self {
        let interpreter = Interpreter { options, tokenizer, needs_answers };
        Self { interpreter, chat: OnceLock::new() }
    }

    /// Gives `take` what `encode` makes of each row of a file, in order, with the row's number. A
    /// row that is skipped is only counted.
    pub fn each_row<T: Send, E: From<Error>>(
        &self,
        (path, container): (&Path, Container),
        tally: &mut Tally,
        encode: impl Fn(Example) -> Result<Encoded<T>, String> + Sync,
        mut take: impl FnMut(u64, T) -> Result<ControlFlow<()>, E>,
    ) -> Result<ControlFlow<()>, E> {
        let known = |names: &[String]| self.interpreter.known_names(names);
        let mut rows = container.rows(path, &known, &mut tally.warnings)?;
        let read = |row: Result<Row>| {
            let Row { place, fields, .. } = row?;
            let at = |cause| Error::at(path, place, cause);
            let ParsedRow { example, layout, unused } =
                self.interpreter.read(fields, container).map_err(at)?;
            Ok((encode(example).map_err(at)?, layout, unused))
        };
        loop {
            let round = next_round(&mut rows);
            if round.is_empty() {
                return Ok(ControlFlow::Continue(()));
            }
            for result in round.into_par_iter().map(read).collect::<Vec<Result<_>>>() {
                let (encoded, layout, unused) = result?;
                tally.count_row(layout, unused);
                match encoded {
                    Encoded::Skipped(reason) => *tally.skipped.entry(reason).or_default() += 1,
                    Encoded::Kept(value, caveats) => {
                        for caveat in caveats {
                            *tally.caveats.entry(caveat).or_default() += 1;
                        }
                        if take(tally.rows, value)?.is_break() {
                            return Ok(ControlFlow::Break(()));
                        }
                    }
                }
            }
        }
    }

    /// The tokens of an example, with those that train marked, and what the data says of its answers.
    pub fn judged(&self, example: Example) -> Result<Encoded<(Marked, Option<Judgement>)>, String> {
        let (sides, label) = match example {
            Example::Pair(sides) => (Vec::from(*sides), None),
            Example::Labelled(answer, is_good) => (vec![*answer], Some(Judgement::Label(is_good))),
            plain => (vec![plain], None),
        };
        let (mut whole, mut all_caveats, mut judgement) = (Marked::default(), Vec::new(), label);
        let is_judged = sides.len() > 1 || label.is_some();
        for (index, side) in sides.into_iter().enumerate() {
            let (mut side, caveats) = match self.marked(side)? {
                Encoded::Kept(side, caveats) => (side, caveats),
                Encoded::Skipped(reason) => return Ok(Encoded::Skipped(reason)),
            };
            side.trained[0] = false;
            if is_judged {
                // What a template writes after the answer has no bearing on its probability.
                let Some(last) = side.trained.iter().rposition(|&trains| trains) else {
                    return Ok(Encoded::Skipped("have no answer"));
                };
                side.ids.truncate(last + 1);
                side.trained.truncate(last + 1);
            }
            if index == 1 {
                judgement = Some(Judgement::Pair(whole.ids.len() as u32));
            }
            whole.ids.append(&mut side.ids);
            whole.trained.append(&mut side.trained);
            all_caveats.extend(caveats);
        }
        all_caveats.sort();
        all_caveats.dedup();
        Ok(Encoded::Kept((whole, judgement), all_caveats))
    }

    fn marked(&self, example: Example) -> Result<Encoded<Marked>, String> {
        let prompts_train = self.interpreter.options.train_on_prompts;
        let mut marked = match example {
            Example::Skipped(reason) => return Ok(Encoded::Skipped(reason)),
            Example::Pair(_) | Example::Labelled(..) => unreachable!("each side comes by itself"),
            Example::Chat(chat) => {
                self.chat()?.example(&chat, prompts_train).map_err(|cause| cause.to_string())?
            }
            Example::Joined { prompt, completion } => {
                self.joined(&prompt, &completion.unwrap_or_default())?
            }
        };
        if marked.ids.is_empty() {
            return Ok(Encoded::Skipped("have no text"));
        }
        self.check_ids(&marked.ids)?;
        let caveats = std::mem::take(&mut marked.caveats);
        Ok(Encoded::Kept(marked, caveats))
    }

    /// The two are encoded as one text, so a token that spans the join belongs to the completion.
    fn joined(&self, prompt: &str, completion: &str) -> Result<Marked, String> {
        if prompt.is_empty() && completion.is_empty() {
            return Ok(Marked::default());
        }
        let Interpreter { options, tokenizer, .. } = self.interpreter;
        let encode = |text: &str| tokenizer.encode(text).map_err(|cause| cause.to_string());
        let mut ids = encode(&[prompt, completion].concat())?;
        let given = ids.iter().zip(&encode(prompt)?).take_while(|(a, b)| a == b).count();
        if let Some(end) = tokenizer.end() {
            // Text that a template wrote may have a newline after its end marker.
            let is_blank = |id: u32| tokenizer.decode(&[id]).chars().all(char::is_whitespace);
            let last = ids[given..].iter().rfind(|&&id| id == end || !is_blank(id));
            ids.extend((last != Some(&end)).then_some(end));
        }
        let trained = (0..ids.len()).map(|at| options.train_on_prompts || at >= given).collect();
        Ok(Marked { ids, trained, caveats: Vec::new() })
    }

    /// The model's own template, or ChatML if it has none.
    pub fn chat(&self) -> Result<&Chat, String> {
        let Interpreter { options, tokenizer, .. } = self.interpreter;
        let compile = || match tokenizer.chat_template() {
            Some(_) => Chat::new(tokenizer).map_err(|cause| cause.to_string()),
            None if options.data.joins() => {
                Err("a chat needs a template; leave out --chat-template none".into())
            }
            None => {
                let chat = tokenizer.with_chatml().and_then(|tokenizer| Chat::new(&tokenizer));
                chat.map_err(|cause| cause.to_string())
            }
        };
        self.chat.get_or_init(compile).as_ref().map_err(String::clone)
    }

    /// The tokenizer with the template that was used, if any row was a chat.
    pub fn chat_tokenizer(&self) -> Option<&Tokenizer> {
        self.chat.get()?.as_ref().ok().map(Chat::tokenizer)
    }

    pub fn check_ids(&self, ids: &[u32]) -> Result<(), String> {
        let tokenizer = self.chat_tokenizer().unwrap_or(self.interpreter.tokenizer);
        self.interpreter.options.check_ids(ids, 0, Some(tokenizer))
    }
}

/// What became of a row.
pub enum Encoded<T> {
    Kept(T, Vec<Caveat>),
    /// The reason completes "rows that".
    Skipped(&'static str),
}

/// Few rows, so that a template which fails slowly does not do so for many. An error ends a round.
fn next_round(rows: &mut dyn Iterator<Item = Result<Row>>) -> Vec<Result<Row>> {
    let (mut round, mut bytes) = (Vec::new(), 0);
    for row in rows.take(64 * rayon::current_num_threads()) {
        bytes += row.as_ref().map_or(ROUND_BYTES, |row| row.bytes);
        round.push(row);
        if bytes >= ROUND_BYTES {
            break;
        }
    }
    round
}

/// What the rows of one split were like.
#[derive(Default)]
pub struct Tally {
    pub layouts: BTreeSet<Layout>,
    pub rows: u64,
    unused: Vec<String>,
    skipped: BTreeMap<&'static str, u64>,
    caveats: BTreeMap<Caveat, u64>,
    warnings: Vec<String>,
}

impl Tally {
    fn count_row(&mut self, layout: Layout, unused: Vec<String>) {
        self.rows += 1;
        self.layouts.insert(layout);
        for name in unused {
            if self.unused.len() < MAX_UNUSED && !self.unused.contains(&name) {
                self.unused.push(name);
            }
        }
    }

    /// Fails, with the reasons, if there were rows and all were skipped.
    pub fn check_some_kept(&self, path: &Path) -> Result<()> {
        if self.rows == 0 || self.skipped.values().sum::<u64>() < self.rows {
            return Ok(());
        }
        Err(Error::file(path, format!("no row is left: {}", self.skips().join("; "))))
    }

    fn skips(&self) -> Vec<String> {
        let rows = self.rows;
        let sentence = |(reason, count)| format!("skipped {count} of {rows} rows that {reason}");
        self.skipped.iter().map(sentence).collect()
    }

    /// A sentence for each thing that the user may not expect of the data at `path`.
    pub fn into_warnings(self, path: &Path) -> Vec<String> {
        let (rows, mut sentences) = (self.rows, Vec::new());
        if !self.unused.is_empty() {
            let names: Vec<_> = self.unused.iter().map(|name| format!("{name:?}")).collect();
            let advice = match self.layouts.contains(&Layout::Text) {
                true => "; if one holds the answers, give --prompt-field and --completion-field",
                false => "",
            };
            sentences.push(format!("these fields are not used: {}{advice}", names.join(", ")));
        }
        sentences.extend(self.skips());
        for (caveat, count) in self.caveats {
            sentences.push(format!("in {count} of {rows} chats, {}", caveat.explanation()));
        }
        let about = sentences.iter().map(|sentence| format!("{}: {sentence}", path.display()));
        self.warnings.into_iter().chain(about).collect()
    }
}
