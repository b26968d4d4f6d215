//! Fitting examples into rows.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::rows::within_reach;
use crate::shuffle::mix;
use crate::{Corpus, Feedback, Result};

/// Inputs `start..start + len` of a corpus, whose targets are one further on. For a pair,
/// `len` counts the inputs of both sides.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: u64,
    pub len: u32,
    /// Its row, while spans are being packed. It fits in padding, so it costs no memory.
    row: u32,
}

impl Span {
    pub fn new(start: u64, len: u32) -> Self {
        Self { start, len, row: 0 }
    }
}

/// Examples made to fit a row, and what that cost.
#[derive(Default)]
pub struct Fitted {
    pub spans: Vec<Span>,
    pub trained_tokens: u64,
    pub examples: usize,
    longest: u64,
    untrained: usize,
    out_of_reach: usize,
    /// Pairs whose sides differ only past the cut.
    alike: usize,
    cut: usize,
    continued: usize,
}

impl Fitted {
    /// An example that is too long goes on in further rows if all of it trains. Otherwise its end
    /// is cut off, since an answer without its question would teach the wrong thing.
    pub fn new(corpus: &Corpus, examples: impl Iterator<Item = usize>, seq: u32) -> Result<Self> {
        let mut fitted = Self::default();
        for index in examples {
            fitted.examples += 1;
            if corpus.feedback() != Feedback::None {
                fitted.add_judged(corpus, index, seq)?;
                continue;
            }
            let Range { start, end } = corpus.example(index);
            let (inputs, trained) = (end - start - 1, corpus.count_trained(start + 1..end)?);
            fitted.longest = fitted.longest.max(inputs);
            if trained == 0 {
                fitted.untrained += 1;
            } else if inputs <= seq.into() || trained == inputs {
                fitted.continued += usize::from(inputs > seq.into());
                let span = |start: u64| Span::new(start, (end - 1 - start).min(seq.into()) as u32);
                fitted.spans.extend((start..end - 1).step_by(seq as usize).map(span));
                fitted.trained_tokens += trained;
            } else if let kept @ 1.. =
                corpus.count_trained(start + 1..start + 1 + u64::from(seq))?
            {
                fitted.cut += 1;
                fitted.spans.push(Span::new(start, seq));
                fitted.trained_tokens += kept;
            } else {
                fitted.out_of_reach += 1;
            }
        }
        Ok(fitted)
    }

    /// An example of preference data stays whole in one row, and each of its sides is cut at `seq`.
    fn add_judged(&mut self, corpus: &Corpus, index: usize, seq: u32) -> Result<()> {
        let (mut inputs, mut trained, mut is_cut) = (0, Vec::new(), false);
        for (tokens, _) in corpus.sequences_of(index) {
            let kept = within_reach(tokens.clone(), seq);
            self.longest = self.longest.max(tokens.end - tokens.start - 1);
            is_cut |= kept != tokens;
            inputs += (kept.end - kept.start - 1) as u32;
            trained.push(corpus.count_trained(kept)?);
        }
        if trained.contains(&0) {
            self.out_of_reach += 1;
            return Ok(());
        }
        if is_cut && corpus.feedback() == Feedback::Pairs {
            let sides =
                corpus.sequences_of(index).map(|(tokens, _)| corpus.ids(within_reach(tokens, seq)));
            let sides: Vec<_> = sides.collect::<Result<_>>()?;
            if sides[0] == sides[1] {
                self.alike += 1;
                return Ok(());
            }
        }
        self.cut += usize::from(is_cut);
        self.trained_tokens += trained.iter().sum::<u64>();
        self.spans.push(Span::new(corpus.example(index).start, inputs));
        Ok(())
    }

    /// The examples that were not skipped.
    pub fn kept(&self) -> usize {
        self.examples - self.untrained - self.out_of_reach - self.alike
    }

    /// A sentence for each kind of example that did not fit as it was.
    pub fn misfits(&self, seq: u32) -> Vec<String> {
        let remedy = format!("--seq {} would fit every example", self.longest);
        let kinds = [
            ("skipped", self.untrained, "with no answer or other token to train on".to_owned()),
            ("skipped", self.out_of_reach, format!("whose prompt fills --seq {seq}; {remedy}")),
            (
                "skipped",
                self.alike,
                format!("whose answers are the same as far as --seq {seq}; {remedy}"),
            ),
            ("cut the end off", self.cut, format!("longer than --seq {seq}; {remedy}")),
            ("split", self.continued, format!("longer than --seq {seq} over several rows")),
        ];
        let sentence =
            |(verb, count, why)| format!("{verb} {count} of {} examples {why}", self.examples);
        kinds.into_iter().filter(|(_, count, _)| *count > 0).map(sentence).collect()
    }
}

/// Rows of spans.
#[derive(Debug)]
pub struct Packed {
    spans: Vec<Span>,
    /// Where each row starts in `spans`, and where the last ends.
    bounds: Vec<usize>,
}

impl Packed {
    /// Keeps the order, and starts a row whenever the next span does not fit.
    pub fn in_order(spans: Vec<Span>, seq: u32) -> Self {
        let (mut bounds, mut free) = (Vec::new(), 0);
        for (index, span) in spans.iter().enumerate() {
            if span.len > free {
                bounds.push(index);
                free = seq;
            }
            free -= span.len;
        }
        bounds.push(spans.len());
        Self { spans, bounds }
    }

    /// Best fit, longest first. `seed` decides among spans of one length.
    pub fn tightly(mut spans: Vec<Span>, seq: u32, seed: u64) -> Self {
        let order = |a: &Span, b: &Span| {
            b.len.cmp(&a.len).then_with(|| mix(seed, a.start).cmp(&mix(seed, b.start)))
        };
        spans.sort_unstable_by(order);
        // The rows that have room, by how much.
        let (mut open, mut rows) = (BTreeSet::new(), 0_u32);
        for span in &mut spans {
            let (free, row) = open.range((span.len, 0)..).next().copied().unwrap_or((seq, rows));
            rows = rows.max(row + 1);
            open.remove(&(free, row));
            open.extend((free > span.len).then_some((free - span.len, row)));
            span.row = row;
        }
        drop(open);
        spans.sort_unstable_by(|a, b| a.row.cmp(&b.row).then_with(|| order(a, b)));
        let bounds = (0..=rows).map(|row| spans.partition_point(|span| span.row < row)).collect();
        Self { spans, bounds }
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn row(&self, index: usize) -> &[Span] {
        &self.spans[self.bounds[index]..self.bounds[index + 1]]
    }
}
