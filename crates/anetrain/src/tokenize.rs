//! The tokens of some data, as a run would train on them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anetrain_data::{Corpus, DataOptions, Dataset, Feedback};
use anetrain_text::{Detokenizer, Tokenizer};

use crate::{Error, Model, Objective, Result};

/// How to tokenize data. Start from `TokenizeOptions::default()`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct TokenizeOptions {
    /// Write a token file, which a run then takes in place of the text.
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Which rows are read, and how each becomes an example.
    #[command(flatten)]
    pub data: DataOptions,
    /// The column or key of each plain text.
    #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
    pub text_field: Option<String>,
    /// Held-out data, in place of a split of the training data.
    #[arg(long, value_name = "P", conflicts_with = "split", help_heading = "Data")]
    pub valid: Option<PathBuf>,
    /// Train on prompts and users' turns too, not only on answers.
    #[arg(long, help_heading = "Data")]
    pub train_on_prompts: bool,
    /// Read the data as this objective does. Each side of a pair is then an example [default: sft].
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub objective: Option<Objective>,
}

/// The tokens of some data, from [`Model::tokenize`]. Those of large data stay on disk.
#[derive(Debug)]
pub struct Tokenized {
    dataset: Dataset,
    tokenizer: Option<Tokenizer>,
}

/// An example, or one file of running text. It may be too long to hold in memory, so its tokens
/// come in blocks.
#[derive(Debug)]
pub struct Example<'a> {
    /// Such as `train` or `valid`.
    pub split: &'a str,
    /// Its place in that split, from 1.
    pub number: usize,
    /// In preference data, whether it is the better of a pair or is labelled as good.
    pub is_good: Option<bool>,
    corpus: &'a Corpus,
    at: Range<u64>,
    tokenizer: Option<&'a Tokenizer>,
}

impl Model {
    /// Reads and tokenizes the file, folder or data set `data`.
    pub fn tokenize(&self, data: impl AsRef<Path>, options: &TokenizeOptions) -> Result<Tokenized> {
        let data = data.as_ref();
        let feedback = options.objective.unwrap_or_default().feedback();
        if let Some(out) = &options.out {
            if feedback != Feedback::None {
                return Err(Error::options(
                    "a token file cannot hold preferences; leave out --out",
                ));
            }
            anetrain_data::check_replaceable(out)?;
            anetrain_data::check_outside(data, out)?;
        }
        let model = self.clone().with_template(&options.data)?;
        let mut reading = model.reading(&options.data, options.text_field.as_deref());
        (reading.may_grow, reading.tuned_joined) = (true, false);
        (reading.train_on_prompts, reading.feedback) = (options.train_on_prompts, feedback);
        let dataset = match (&options.data.split, options.valid.as_deref()) {
            (Some(_), Some(_)) => return Err(Error::options("give --split or --valid, not both")),
            (Some(_), None) => Dataset::open_split(data, &reading)?,
            (None, valid) => Dataset::open(data, valid, &reading)?,
        };
        let tokenized =
            Tokenized { tokenizer: dataset.chat_tokenizer.clone().or(model.tokenizer), dataset };
        if tokenized.tokens() == 0 {
            let cause = format!("{} has 0 tokens; give data that is not empty", data.display());
            return Err(Error::data([tokenized.notices(), &[cause]].concat().join(" ")));
        }
        options.out.iter().try_for_each(|out| tokenized.dataset.write(out))?;
        Ok(tokenized)
    }
}

impl Tokenized {
    /// The number of tokens.
    pub fn tokens(&self) -> u64 {
        self.dataset.corpora().iter().map(|corpus| corpus.tokens()).sum()
    }

    /// Whether any example is a chat.
    pub fn has_chats(&self) -> bool {
        self.dataset.chat_tokenizer.is_some()
    }

    /// What the user should know, such as skipped rows.
    pub fn notices(&self) -> &[String] {
        self.dataset.warnings()
    }

    /// The examples to train on, then any held-out ones.
    pub fn examples(&self) -> impl Iterator<Item = Example<'_>> {
        let splits = [self.dataset.split_name.as_deref().unwrap_or("train"), "valid"];
        let tokenizer = self.tokenizer.as_ref();
        splits.into_iter().zip(self.dataset.corpora()).flat_map(move |(split, corpus)| {
            let feedback = corpus.feedback();
            corpus.sequences().enumerate().map(move |(index, (at, is_good))| {
                let (number, is_good) = (1 + index / feedback.sequences(), Some(is_good));
                let is_good = is_good.filter(|_| feedback != Feedback::None);
                Example { split, number, is_good, corpus, at, tokenizer }
            })
        })
    }
}

impl Example<'_> {
    /// The number of tokens.
    pub fn tokens(&self) -> u64 {
        self.at.end - self.at.start
    }

    /// The number of those that train.
    pub fn trained_tokens(&self) -> Result<u64> {
        Ok(self.corpus.count_trained(self.at.clone())?)
    }

    /// The ids.
    pub fn ids(&self) -> impl Iterator<Item = Result<Vec<u32>>> {
        Corpus::blocks(self.at.clone()).map(|block| Ok(self.corpus.ids(block)?))
    }

    /// Whether each token trains.
    pub fn trained(&self) -> impl Iterator<Item = Result<Vec<bool>>> {
        Corpus::blocks(self.at.clone()).map(|block| Ok(self.corpus.trained(block)?))
    }

    /// The text that each token completes. With no tokenizer it is the id and a space.
    pub fn texts(&self) -> impl Iterator<Item = Result<Vec<String>>> {
        let mut detokenizer = self.tokenizer.map(Detokenizer::new);
        let mut text =
            move |id| detokenizer.as_mut().map_or_else(|| format!("{id} "), |it| it.push(id));
        self.ids().map(move |ids| Ok(ids?.into_iter().map(&mut text).collect()))
    }
}
