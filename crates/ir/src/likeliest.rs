//! The few likeliest ids for a token, which is what distillation keeps of a teacher.

use crate::{Error, Result};

/// Which ids [`crate::Executable::likeliest`] looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopK {
    /// How many for each token.
    pub count: usize,
    /// Only ids below this count.
    pub among: usize,
}

impl TopK {
    /// Checks that a model with this vocabulary has so many.
    pub fn check(self, vocabulary: usize) -> Result<()> {
        let Self { count, among } = self;
        if (1..=among).contains(&count) && among <= vocabulary {
            return Ok(());
        }
        Err(Error::Input(format!("cannot keep {count} of the first {among} of {vocabulary} ids")))
    }
}

/// The highest of the scores that it is offered, with their ids. Of equal ones the lower id wins.
#[derive(Clone, Debug)]
pub struct Highest {
    wanted: TopK,
    kept: Vec<(u32, f32)>,
    /// A score that is not above this can no longer be among them.
    floor: f32,
}

impl Highest {
    /// It has been offered nothing.
    pub fn new(wanted: TopK) -> Self {
        Self { wanted, kept: Vec::with_capacity(2 * wanted.count), floor: f32::NEG_INFINITY }
    }

    /// Ids must come in ascending order.
    #[inline]
    pub fn offer(&mut self, id: usize, score: f32) {
        if score > self.floor && id < self.wanted.among {
            self.kept.push((id as u32, score));
            if self.kept.len() == 2 * self.wanted.count {
                self.prune();
            }
        }
    }

    fn prune(&mut self) {
        self.kept.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        self.kept.truncate(self.wanted.count);
        self.floor = self.kept.last().map_or(self.floor, |last| last.1);
    }

    /// The highest first.
    pub fn finish(mut self) -> Result<Vec<(u32, f32)>> {
        self.prune();
        match self.kept.len() == self.wanted.count {
            true => Ok(self.kept),
            false => Err(Error::Numeric("the model's logits are not finite".into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_scores_among_the_allowed_ids_are_kept_in_order() {
        let mut highest = Highest::new(TopK { count: 3, among: 90 });
        (0..100).for_each(|id| highest.offer(id, (id * 7 % 40) as f32 + (id / 90 * 50) as f32));
        assert_eq!(highest.finish().unwrap(), [(17, 39.0), (57, 39.0), (34, 38.0)]);
    }
}
