//! The tokens that a device trains on or scores.

use crate::{Error, Result, Workload};

/// One micro-batch: `batch` rows of `seq` tokens, row after row.
///
/// A row may hold several examples. Token `t` attends to tokens `t - positions[t] ..= t`, so the
/// positions give both RoPE's angles and the attention mask.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// Input ids.
    pub tokens: Vec<u32>,
    /// The id to predict, or [`Batch::UNTRAINED`].
    pub targets: Vec<u32>,
    /// 0 at the start of a row, an example or a padding token. Otherwise one more than before.
    pub positions: Vec<u32>,
}

impl Batch {
    /// The target of a token that adds nothing to the loss.
    pub const UNTRAINED: u32 = u32::MAX;

    /// So many tokens of padding.
    pub fn padding(tokens: usize) -> Self {
        let (zeros, targets) = (vec![0; tokens], vec![Self::UNTRAINED; tokens]);
        Self { tokens: zeros.clone(), targets, positions: zeros }
    }

    /// The number of tokens that have a target.
    pub fn trained_tokens(&self) -> usize {
        self.targets.iter().filter(|&&target| target != Self::UNTRAINED).count()
    }

    /// Whether a token is padding, which is an example of one token that does not train.
    #[doc(hidden)]
    pub fn is_padding(&self, token: usize) -> bool {
        self.targets[token] == Self::UNTRAINED
            && self.positions[token..].iter().take(2).all(|&position| position == 0)
    }

    /// Checks all that kernels rely on to stay in bounds. It allocates only to report a failure.
    #[doc(hidden)]
    pub fn check(&self, workload: &Workload, vocabulary: usize) -> Result<()> {
        let (batch, seq) = (workload.batch, workload.seq);
        let lengths = [&self.tokens, &self.targets, &self.positions].map(Vec::len);
        if lengths != [batch * seq; 3] {
            return Err(Error::Input(format!(
                "the batch does not have {batch} rows of {seq} tokens"
            )));
        }
        Self::check_ids(&self.tokens, vocabulary)?;
        let targets = self.targets.iter().filter(|&&target| target != Self::UNTRAINED);
        Self::check_ids(targets, vocabulary)?;
        let counts_up = |row: &[u32]| {
            row[0] == 0 && row.windows(2).all(|pair| pair[1] == 0 || pair[1] == pair[0] + 1)
        };
        if !self.positions.chunks(seq).all(counts_up) {
            return Err(Error::Input(
                "the positions in a batch must count up from 0 in each example".into(),
            ));
        }
        Ok(())
    }

    /// Checks the batch, and as many ids for each of its tokens. Returns how many that is.
    #[doc(hidden)]
    pub fn check_choices(
        &self,
        choices: &[u32],
        workload: &Workload,
        vocabulary: usize,
    ) -> Result<usize> {
        self.check(workload, vocabulary)?;
        let count = choices.len() / self.targets.len().max(1);
        if count == 0 || choices.len() != count * self.targets.len() {
            return Err(Error::Input("give the same number of choices for every token".into()));
        }
        let of_tokens = choices.chunks(count).zip(&self.targets);
        let scored = of_tokens.filter(|&(_, &target)| target != Self::UNTRAINED);
        Self::check_ids(scored.flat_map(|(ids, _)| ids), vocabulary).map(|()| count)
    }

    /// Checks that every id has a row in the embedding.
    #[doc(hidden)]
    pub fn check_ids<'a>(ids: impl IntoIterator<Item = &'a u32>, vocabulary: usize) -> Result<()> {
        match ids.into_iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => Err(Error::Input(format!(
                "token id {id} is outside the vocabulary of {vocabulary}"
            ))),
            None => Ok(()),
        }
    }
}
