//! What the classifier reads and writes for one batch.

use anetrain_ir::{Batch, Highest};

pub(crate) struct Targets {
    /// The tokens that have a target.
    pub(crate) tokens: Vec<u32>,
    /// How many ids are scored for each: its target alone, or several choices.
    pub(crate) count: usize,
    /// Those ids, and room for their logits.
    pub(crate) ids: Vec<u32>,
    pub(crate) logits: Vec<f32>,
    /// These two have `count` numbers for every token of the batch.
    pub(crate) weights: Vec<f32>,
    pub(crate) log_probabilities: Vec<f64>,
    /// Empty, or for each of `tokens` one that is offered every id's probability.
    pub(crate) likeliest: Vec<Highest>,
}

impl Targets {
    /// With room for one target for each of so many tokens.
    pub(crate) fn with_capacity(tokens: usize) -> Self {
        Self {
            tokens: Vec::with_capacity(tokens),
            count: 1,
            ids: Vec::with_capacity(tokens),
            logits: Vec::with_capacity(tokens),
            weights: vec![0.0; tokens],
            log_probabilities: vec![0.0; tokens],
            likeliest: Vec::new(),
        }
    }

    /// Takes a batch and its choices, both checked.
    pub(crate) fn take(&mut self, batch: &Batch, choices: &[u32]) {
        self.count = choices.len() / batch.targets.len();
        self.tokens.clear();
        self.ids.clear();
        for ((token, &target), ids) in (0..).zip(&batch.targets).zip(choices.chunks(self.count)) {
            if target != Batch::UNTRAINED {
                self.tokens.push(token);
                self.ids.extend(ids);
            }
        }
        self.logits.resize(self.ids.len(), 0.0);
        self.weights.resize(choices.len(), 0.0);
        self.log_probabilities.clear();
        self.log_probabilities.resize(choices.len(), 0.0);
    }
}
