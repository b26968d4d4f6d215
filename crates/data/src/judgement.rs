//! What preference data says of its answers.

use std::ops::Range;

use crate::Corpus;

/// What data must say of its answers, which depends on the objective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Feedback {
    /// Nothing: each is to be imitated.
    #[default]
    None,
    /// Each prompt has a better answer and a worse one.
    Pairs,
    /// Each answer is good or bad.
    Labels,
}

impl Feedback {
    /// The error for data that has this kind, where `wanted` was asked for.
    pub(crate) fn mismatch(self, found: &str, wanted: Self) -> String {
        let right = match self {
            Self::None => "plain tuning: give --objective sft, the default",
            Self::Pairs => "DPO or ORPO: give --objective dpo or --objective orpo",
            Self::Labels => "KTO: give --objective kto",
        };
        let other = match (wanted, self) {
            (Self::Pairs, _) => "Preference pairs have \"prompt\", \"chosen\" and \"rejected\"",
            (Self::Labels, _) => "KTO's rows have \"prompt\", \"completion\" and \"label\"",
            (Self::None, Self::Pairs) => "To imitate the better answers instead, keep only those",
            (Self::None, _) => {
                "To imitate the good answers instead, keep only their rows. If the field means \
                 something else, rename it"
            }
        };
        format!("{found}, which is for {right}. {other}")
    }

    /// How many sequences an example has, each a prompt with one answer.
    pub fn sequences(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }
}

/// What the data says of one example.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Judgement {
    /// The example is two sequences, each with the prompt. The better is first, and has so many tokens.
    Pair(u32),
    /// Whether the answer is good.
    Label(bool),
}

impl Corpus {
    /// What it says of its answers.
    pub fn feedback(&self) -> Feedback {
        match self.judgements.first() {
            None => Feedback::None,
            Some(Judgement::Pair(_)) => Feedback::Pairs,
            Some(Judgement::Label(_)) => Feedback::Labels,
        }
    }

    /// The tokens of each sequence of an example, and whether its answer is a good one.
    pub(crate) fn sequences_of(
        &self,
        index: usize,
    ) -> impl Iterator<Item = (Range<u64>, bool)> + use<> {
        let Range { start, end } = self.example(index);
        let (middle, is_good) = match self.judgements.get(index) {
            Some(&Judgement::Pair(tokens)) => (start + u64::from(tokens), true),
            Some(&Judgement::Label(is_good)) => (end, is_good),
            None => (end, true),
        };
        [(start..middle, is_good), (middle..end, false)].into_iter().filter(|it| !it.0.is_empty())
    }

    /// Like [`Corpus::examples`] with the two sides of a pair apart, each with whether it is good.
    pub fn sequences(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        (0..self.ends.len()).flat_map(|index| self.sequences_of(index))
    }

    /// The example that has this token.
    pub(crate) fn example_at(&self, token: u64) -> usize {
        self.ends.partition_point(|&end| end <= token)
    }
}
