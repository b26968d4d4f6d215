//! Holds part of the data out, and lays each part out in rows.

use std::ops::Range;
use std::sync::Arc;

use crate::packing::{Fitted, Packed};
use crate::rows::{Contents, Part};
use crate::{Corpus, Dataset, Error, Result, Rows};

/// The share that is held out by default.
const HELD_OUT_SHARE: f64 = 0.05;
/// The default holds out no more than about this, so that an evaluation stays quick.
const HELD_OUT_TOKENS: u64 = 8192;
/// With fewer windows or examples than this, the default trains on all of them.
const FEWEST_TO_HOLD_OUT: usize = 10;

/// How tokens become rows.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Tokens in a row.
    pub seq: usize,
    /// The share to hold out when there is no `valid` split. `None` chooses a small one.
    pub held_out: Option<f64>,
    /// The seed of the order. `None` keeps the order of the files.
    pub shuffle: Option<u64>,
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

impl Dataset {
    /// Lays the data out for training.
    pub fn split(&self, layout: &Layout) -> Result<Split> {
        let (seq, shuffle) = (row_length(layout.seq)?, layout.shuffle);
        if let Some(share) = layout.held_out.filter(|share| !(0.0..1.0).contains(share)) {
            let cause = format!("--val-fraction must be at least 0 and less than 1, not {share}");
            return Err(Error::Setting(cause));
        }
        let all = units(&self.train, seq);
        let (corpus, held) = match &self.valid {
            Some(valid) => (valid, 0..units(valid, seq)),
            None => (&self.train, all - self.held_out(layout.held_out, seq)..all),
        };
        let kept = if self.valid.is_some() { all } else { held.start };

        let mut warnings = Vec::new();
        let train = match lay_out(&self.train, 0..kept, seq, shuffle, "", &mut warnings) {
            // The default share must not take the only examples that fit.
            Err(Error::File(_)) if layout.held_out.is_none() && kept < all => {
                let mut whole = self.split(&Layout { held_out: Some(0.0), ..*layout })?;
                whole.warnings.push("there will be no held-out loss: too few examples fit".into());
                return Ok(whole);
            }
            train => train?,
        };
        let mut valid = None;
        if self.valid.is_some() || !held.is_empty() {
            match lay_out(corpus, held, seq, Some(0), "held out: ", &mut warnings) {
                Ok(part) => valid = Some(Rows { parts: vec![part], seq, shuffle: None }),
                Err(unusable @ Error::File(_)) => {
                    warnings.push(format!("there will be no held-out loss: {unusable}"));
                }
                Err(other) => return Err(other),
            }
        } else if layout.held_out != Some(0.0) {
            warnings.push("there will be no held-out loss: the data is too small to split".into());
        }
        Ok(Split { train: Rows { parts: vec![train], seq, shuffle }, valid, warnings })
    }

    /// Lays out all of the data, both splits, for scoring. Also returns warnings.
    pub fn all_rows(&self, seq: usize) -> Result<(Rows, Vec<String>)> {
        let (seq, mut warnings) = (row_length(seq)?, Vec::new());
        let mut whole =
            |corpus| lay_out(corpus, 0..units(corpus, seq), seq, Some(0), "", &mut warnings);
        let mut parts = vec![whole(&self.train)?];
        match self.valid.as_ref().map(whole).transpose() {
            Ok(part) => parts.extend(part),
            Err(unusable @ Error::File(_)) => {
                warnings.push(format!("the valid split is left out: {unusable}"));
            }
            Err(other) => return Err(other),
        }
        Ok((Rows { parts, seq, shuffle: None }, warnings))
    }

    /// How many windows or examples to take from the end. One always remains.
    fn held_out(&self, share: Option<f64>, seq: u32) -> usize {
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

/// Makes rows of these windows or examples. With a seed, examples are packed out of order.
fn lay_out(
    corpus: &Arc<Corpus>,
    units: Range<usize>,
    seq: u32,
    seed: Option<u64>,
    label: &str,
    warnings: &mut Vec<String>,
) -> Result<Part> {
    let unusable = |cause: String| Err(Error::file(&corpus.path, cause));
    if corpus.is_stream() {
        if units.is_empty() {
            let (needed, found) = (u64::from(seq) + 1, corpus.tokens());
            return unusable(format!(
                "one window at --seq {seq} needs {needed} tokens, and the data has {found}; give \
                 more data or a smaller --seq"
            ));
        }
        let trained_tokens = units.len() as u64 * u64::from(seq);
        return Ok(Part {
            corpus: corpus.clone(),
            contents: Contents::Windows(units),
            trained_tokens,
        });
    }
    if units.is_empty() {
        return unusable("at least 1 example is needed, and the data has 0; give more data".into());
    }
    let fitted = Fitted::new(corpus, units, seq)?;
    let misfits = fitted.misfits(seq);
    if fitted.spans.is_empty() {
        return unusable(format!("no example is left: {}", misfits.join("; ")));
    }
    let path = corpus.path.display();
    warnings.extend(misfits.iter().map(|misfit| format!("{label}{path}: {misfit}")));
    let contents = Contents::Examples(match seed {
        Some(seed) => Packed::tightly(fitted.spans, seq, seed),
        None => Packed::in_order(fitted.spans, seq),
    });
    Ok(Part { corpus: corpus.clone(), contents, trained_tokens: fitted.trained_tokens })
}
