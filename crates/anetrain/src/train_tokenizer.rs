//! Training a tokenizer on a user's data.

use std::path::Path;

use anetrain_data::{Corpus, DataOptions, Dataset};
use anetrain_disk as disk;
use anetrain_text::{Tokenizer, WordCounts};
use rayon::prelude::*;

use crate::model::reading_for;
use crate::{Error, Result};

const DEFAULT_VOCAB: usize = 4096;
const LARGEST_VOCAB: usize = 1 << 20;

/// How to train a tokenizer. Start from `TokenizerOptions::default()`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct TokenizerOptions {
    /// The number of tokens, of which 256 are bytes and 3 are markers [default: 4096].
    #[arg(long, value_name = "N")]
    pub vocab: Option<usize>,
    /// Which rows are read, and how each becomes a text.
    #[command(flatten)]
    pub data: DataOptions,
    /// The column or key of each plain text.
    #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
    pub text_field: Option<String>,
}

/// What [`train_tokenizer`] made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainedTokenizer {
    /// The number of tokens, which is less than was asked for if the data has too few words.
    pub vocab: usize,
    /// The mean length of a token in the data.
    pub bytes_per_token: f64,
    /// What the user should know, such as skipped rows.
    pub notices: Vec<String>,
}

/// Trains a byte-level BPE on the training split of `data`, and writes it to the new or empty folder `out`,
/// which [`crate::LoadOptions::tokenizer`] and `transformers` take.
pub fn train_tokenizer(
    data: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &TokenizerOptions,
) -> Result<TrainedTokenizer> {
    let (data, out, untrained) = (data.as_ref(), out.as_ref(), Tokenizer::untrained());
    let wanted = options.vocab.unwrap_or(DEFAULT_VOCAB);
    if !(untrained.len()..=LARGEST_VOCAB).contains(&wanted) {
        let least = untrained.len();
        return Err(Error::options(format!(
            "--vocab must be from {least}, for the bytes and the markers, to {LARGEST_VOCAB}"
        )));
    }
    if options.data.chat_template.is_some() || options.data.chat_template_kwargs.is_some() {
        return Err(Error::options(
            "a new tokenizer has no chat template; give those options to `anetrain train`",
        ));
    }
    // A model is of no use without the very tokenizer that it was trained with.
    let check_unused =
        || match out.exists() && !out.read_dir().is_ok_and(|mut it| it.next().is_none()) {
            true => Err(Error::io(format!(
                "{} is not an empty folder; remove it, or give another --out",
                out.display()
            ))),
            false => Ok(()),
        };
    check_unused()?;

    let reading =
        reading_for(Some(&untrained), 1 << 16, &options.data, options.text_field.as_deref());
    let dataset = Dataset::open(data, None, &reading)?;
    let corpus = dataset.corpora()[0];
    if corpus.tokens() == 0 || dataset.layout.contains("token ids") {
        return Err(Error::data(format!(
            "{} has no text, or has token ids; give text to learn from",
            data.display()
        )));
    }
    let count =
        |block| -> Result<WordCounts> { Ok(WordCounts::of_untrained(&corpus.ids(block)?)?) };
    let blocks: Vec<_> = Corpus::blocks(0..corpus.tokens()).collect();
    let words = blocks
        .into_par_iter()
        .map(count)
        .try_reduce(WordCounts::default, |a, b| Ok(a.joined(b)))?;
    let (tokenizer, bytes_per_token) = words.train(wanted)?;

    check_unused()?;
    // The folder may be the working one, so it is filled and not replaced. `tokenizer.json` comes last.
    std::fs::create_dir_all(out).map_err(|cause| Error::writing(out, cause))?;
    for (name, bytes) in tokenizer.files() {
        disk::replace_file(&out.join(name), |output| output.put(bytes))?;
    }
    let (vocab, mut notices) = (tokenizer.len(), dataset.warnings().to_vec());
    if vocab < wanted {
        notices
            .push(format!("The data has enough repeated text for {vocab} tokens, not {wanted}."));
    }
    Ok(TrainedTokenizer { vocab, bytes_per_token, notices })
}
