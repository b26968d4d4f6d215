//! Holds part of the data out, and lays each part out in rows.

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::packing::{Fitted, Packed};
use crate::rows::Contents;
use crate::{Corpus, Dataset, Error, Feedback, Result, Rows, held_out};

/// The share that is held out by default.
const HELD_OUT_SHARE: f64 = 0.05;
/// The default holds out no more than about this, so that an evaluation stays quick.
const HELD_OUT_TOKENS: u64 = 8192;
/// With fewer windows or examples than this, the default trains on all of them.
const FEWEST_TO_HOLD_OUT: usize = 10;
const NO_LOSS: &str = "there will be no held-out loss";

/// Which examples are held out. A stream always gives its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HoldOut {
    /// Some that the seed picks. No example that is held out also trains.
    #[default]
    Random,
    /// The last ones, as for data in order of time. Duplicates are not looked for, and only a
    /// stream's whole windows are scored.
    End,
}

impl FromStr for HoldOut {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "random" => Ok(Self::Random),
            "end" => Ok(Self::End),
            _ => Err(format!("unknown choice {name:?}; use random or end")),
        }
    }
}

/// How tokens become rows.
#[derive(Clone, Copy, Debug)]
pub struct SplitOptions {
    /// Tokens in a row, or half of those if the examples are pairs.
    pub seq: usize,
    /// The share to hold out when there is no `valid` split. `None` chooses a small one.
    pub share: Option<f64>,
    /// Which examples that share is.
    pub hold_out: HoldOut,
    /// Decides those examples, and the order.
    pub seed: u64,
    /// If not, the order is that of the files.
    pub shuffle: bool,
}

/// The rows of a run.
#[derive(Debug)]
pub struct Split {
    /// What the run trains on.
    pub train: Rows,
    /// What is held out, in a fixed order.
    pub valid: Option<Rows>,
    /// What the user should be told, such as how many examples were skipped.
    pub warnings: Vec<String>,
}

/// Some of the windows or examples of a corpus.
enum Selection<'a> {
    Range(Range<usize>),
    /// The examples whose mark has this value.
    Marked(&'a [bool], bool),
}

impl Dataset {
    /// Lays the data out for training.
    pub fn split(&self, options: &SplitOptions) -> Result<Split> {
        let seq = row_length(options.seq)?;
        if let Some(share) = options.share.filter(|share| !(0.0..1.0).contains(share)) {
            let cause = format!("--val-fraction must be at least 0 and less than 1, not {share}");
            return Err(Error::Setting(cause));
        }
        let (all, mut warnings) = (units(&self.train, seq), Vec::new());
        let count = self.held_out_count(options.share, seq);
        let compares = options.hold_out == HoldOut::Random && !self.train.is_stream();
        let marks;
        // Data that was given to be held out is scored as `eval` scores it.
        let whole = self.valid.as_ref().map(|valid| match options.hold_out {
            HoldOut::Random => (valid, Selection::Range(0..scored_units(valid, seq))),
            HoldOut::End => (valid, Selection::Range(0..units(valid, seq))),
        });
        let (kept, held) = match &self.valid {
            Some(valid) if compares => {
                marks = held_out::also_in(&self.train, valid)?;
                match marks.iter().filter(|&&shared| shared).count() {
                    0 => (Selection::Range(0..all), whole),
                    shared if shared == all => {
                        warnings.push(format!("{NO_LOSS}: that data has every training example"));
                        (Selection::Range(0..all), None)
                    }
                    shared => {
                        warnings.push(format!(
                            "{shared} of {all} training examples are also in the held-out data, \
                             so they do not train"
                        ));
                        (Selection::Marked(&marks, false), whole)
                    }
                }
            }
            Some(valid) => {
                let is_repeated = self.train.is_stream()
                    && held_out::also_in(&self.train, valid)?.contains(&true);
                warnings.extend(is_repeated.then(|| {
                    "a held-out text also trains, so the held-out loss will be too low; take it out \
                     of the training data".into()
                }));
                (Selection::Range(0..all), whole)
            }
            None if count == 0 => {
                let is_wanted = options.share != Some(0.0);
                warnings.extend(is_wanted.then(|| format!("{NO_LOSS}: the data is too small")));
                (Selection::Range(0..all), None)
            }
            None if compares => {
                marks = held_out::at_random(&self.train, count, options.seed)?;
                let held = marks.contains(&true).then_some(Selection::Marked(&marks, true));
                warnings.extend(held.is_none().then(|| format!("{NO_LOSS}: all rows are alike")));
                (Selection::Marked(&marks, false), held.map(|held| (&self.train, held)))
            }
            None => {
                let held = Selection::Range(all - count..all);
                (Selection::Range(0..all - count), Some((&self.train, held)))
            }
        };

        let shuffle = options.shuffle.then_some(options.seed);
        let train = match lay_out(&self.train, kept, seq, shuffle, "", &mut warnings) {
            // The default share must not take the only examples that fit.
            Err(Error::File(_)) if options.share.is_none() && self.valid.is_none() && count > 0 => {
                let mut whole = self.split(&SplitOptions { share: Some(0.0), ..*options })?;
                whole.warnings.push(format!("{NO_LOSS}: too few examples fit"));
                return Ok(whole);
            }
            train => Rows { shuffle, ..train? },
        };
        let lay_out_held =
            |(corpus, held)| lay_out(corpus, held, seq, Some(0), "held out: ", &mut warnings);
        let valid = match held.map(lay_out_held).transpose() {
            Err(unusable @ Error::File(_)) => {
                warnings.push(format!("{NO_LOSS}: {unusable}"));
                None
            }
            valid => valid?,
        };
        Ok(Split { train, valid, warnings })
    }

    /// Lays out all of the first split for scoring, a stream's last tokens included. Also returns
    /// warnings.
    pub fn all_rows(&self, seq: usize) -> Result<(Rows, Vec<String>)> {
        let (seq, corpus, mut warnings) = (row_length(seq)?, &self.train, Vec::new());
        if let (true, found @ ..2) = (corpus.is_stream(), corpus.tokens()) {
            let cause = format!("a score needs 2 tokens, and the data has {found}; give more");
            return Err(Error::file(&corpus.path, cause));
        }
        let all = Selection::Range(0..scored_units(corpus, seq));
        let rows = lay_out(corpus, all, seq, Some(0), "", &mut warnings)?;
        Ok((rows, warnings))
    }

    /// How many windows or examples to hold out. One always remains.
    fn held_out_count(&self, share: Option<f64>, seq: u32) -> usize {
        let all = units(&self.train, seq);
        let of_all = |share: f64| ((all as f64 * share).round() as usize).max(1);
        let count = match share {
            Some(share) if share > 0.0 => of_all(share),
            None if all >= FEWEST_TO_HOLD_OUT => {
                let affordable = HELD_OUT_TOKENS.div_ceil(self.train.tokens() / all as u64);
                of_all(HELD_OUT_SHARE).min(affordable as usize)
            }
            _ => 0,
        };
        count.min(all.saturating_sub(1))
    }
}

fn row_length(seq: usize) -> Result<u32> {
    let invalid = || Error::Setting(format!("--seq must be from 1 to {}, not {seq}", u32::MAX));
    u32::try_from(seq).ok().filter(|&seq| seq > 0).ok_or_else(invalid)
}

/// The number of whole windows in a stream, or of examples.
fn units(corpus: &Corpus, seq: u32) -> usize {
    if corpus.is_stream() {
        (corpus.tokens().saturating_sub(1) / u64::from(seq)) as usize
    } else {
        corpus.ends.len()
    }
}

/// Like [`units`], with a stream's last window even if it is short.
fn scored_units(corpus: &Corpus, seq: u32) -> usize {
    if corpus.is_stream() {
        corpus.tokens().saturating_sub(1).div_ceil(seq.into()) as usize
    } else {
        corpus.ends.len()
    }
}

/// Makes rows, in a fixed order. With a seed, examples are packed out of order.
fn lay_out(
    corpus: &Arc<Corpus>,
    selection: Selection,
    seq: u32,
    seed: Option<u64>,
    label: &str,
    warnings: &mut Vec<String>,
) -> Result<Rows> {
    let unusable = |cause: String| Err(Error::file(&corpus.path, cause));
    let rows = |contents, trained_tokens, labelled| {
        Ok(Rows { corpus: corpus.clone(), contents, trained_tokens, seq, shuffle: None, labelled })
    };
    let fitted = match selection {
        Selection::Range(windows) if corpus.is_stream() && windows.is_empty() => {
            let (needed, found) = (u64::from(seq) + 1, corpus.tokens());
            return unusable(format!(
                "one window at --seq {seq} needs {needed} tokens, and the data has {found}; give \
                 more data or a smaller --seq"
            ));
        }
        Selection::Range(windows) if corpus.is_stream() => {
            let [start, end] = [windows.start, windows.end].map(|at| at as u64 * u64::from(seq));
            return rows(
                Contents::Windows(windows),
                end.min(corpus.tokens() - 1) - start,
                Vec::new(),
            );
        }
        Selection::Range(examples) => Fitted::new(corpus, examples, seq)?,
        Selection::Marked(marks, wanted) => {
            Fitted::new(corpus, (0..marks.len()).filter(|&index| marks[index] == wanted), seq)?
        }
    };
    if fitted.examples == 0 {
        return unusable("at least 1 example is needed, and the data has 0; give more data".into());
    }
    let misfits = fitted.misfits(seq);
    if fitted.spans.is_empty() {
        return unusable(format!("no example is left: {}", misfits.join("; ")));
    }
    let path = corpus.path.display();
    warnings.extend(misfits.iter().map(|misfit| format!("{label}{path}: {misfit}")));
    let kept = fitted.kept();
    let labelled = fitted.spans.iter().filter(|_| corpus.feedback() == Feedback::Labels);
    let labelled = labelled.map(|span| corpus.example_at(span.start)).collect();
    let row = seq.saturating_mul(corpus.feedback().sequences() as u32);
    let packed = match seed {
        Some(seed) => Packed::tightly(fitted.spans, row, seed),
        None => Packed::in_order(fitted.spans, row),
    };
    rows(Contents::Examples(packed, kept), fitted.trained_tokens, labelled)
}
