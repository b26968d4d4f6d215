//! Chooses the examples that are held out, so that no example is on both sides.

use std::collections::{BTreeMap, HashSet};

use crate::shuffle::mix;
use crate::{Corpus, Result};

/// Groups of duplicates that are weighed beyond those wanted, since some are too large to take.
const SPARE_GROUPS: usize = 64;

/// For each example, whether it is one of about `count` that `seed` picks. Duplicates go together,
/// and at least one example always remains.
pub fn at_random(corpus: &Corpus, count: usize, seed: u64) -> Result<Vec<bool>> {
    // Examples are drawn in the order of a seeded hash of their tokens, which duplicates share.
    // `front` counts the copies of only the lowest hashes, since no others can be drawn.
    let place = |index| corpus.example_hash(index).map(|hash| mix(seed, hash));
    let (all, mut front) = (corpus.ends.len(), BTreeMap::<u64, usize>::new());
    for index in 0..all {
        *front.entry(place(index)?).or_default() += 1;
        if front.len() > count + SPARE_GROUPS {
            front.pop_last();
        }
    }
    let (mut chosen, mut room) = (HashSet::new(), count);
    for (&group, &copies) in &front {
        if copies <= room {
            chosen.insert(group);
            room -= copies;
        }
    }
    if chosen.is_empty() && front.len() > 1 {
        chosen.extend(front.iter().min_by_key(|(_, copies)| **copies).map(|(group, _)| *group));
    }
    (0..all).map(|index| Ok(chosen.contains(&place(index)?))).collect()
}

/// For each example of `train`, whether `valid` has it too.
pub fn also_in(train: &Corpus, valid: &Corpus) -> Result<Vec<bool>> {
    let held = (0..valid.ends.len()).map(|index| valid.example_hash(index));
    let held: HashSet<u64> = held.collect::<Result<_>>()?;
    (0..train.ends.len()).map(|index| Ok(held.contains(&train.example_hash(index)?))).collect()
}
