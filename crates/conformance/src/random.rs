//! Seeded weights and batches.

use anetrain_ir::{Batch, Param, ParamId, Program, Type};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(crate) fn generator(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Uniform within `radius` of `centre`.
pub(crate) fn uniform(rng: &mut ChaCha8Rng, count: usize, centre: f32, radius: f32) -> Vec<f32> {
    (0..count).map(|_| centre + radius * rng.random_range(-1.0..1.0f32)).collect()
}

/// A value for every element of every parameter, sized to keep activations and logits near 1.
///
/// A vector whose name ends in `bias` is drawn around 0, and any other around 1.
pub fn random_weights(program: &Program, seed: u64) -> Vec<Vec<f32>> {
    let mut rng = generator(seed);
    let draw = |(id, param): (ParamId, &Param)| {
        let (centre, radius) = match param.ty {
            _ if id == program.embedding && id != program.classifier => (0.0, 3f32.sqrt()),
            Type::Matrix(_, columns) => (0.0, (3.0 / columns as f32).sqrt()),
            _ if param.name.ends_with("bias") => (0.0, 0.7),
            _ => (1.0, 0.6),
        };
        uniform(&mut rng, param.elements(), centre, radius)
    };
    program.each_param().map(draw).collect()
}

/// `count` token ids.
pub fn random_tokens(count: usize, vocabulary: usize, seed: u64) -> Vec<u32> {
    let mut rng = generator(seed);
    (0..count).map(|_| rng.random_range(0..vocabulary as u32)).collect()
}

/// One example to a row, and a target for every token.
pub fn whole_batch(rows: usize, seq: usize, vocabulary: usize, seed: u64) -> Batch {
    Batch {
        tokens: random_tokens(rows * seq, vocabulary, seed),
        targets: random_tokens(rows * seq, vocabulary, !seed),
        positions: (0..rows).flat_map(|_| 0..seq as u32).collect(),
    }
}

/// About three examples to a row, and no target for about a quarter of the tokens.
/// The last token always has one.
pub fn packed_batch(rows: usize, seq: usize, vocabulary: usize, seed: u64) -> Batch {
    let mut batch = whole_batch(rows, seq, vocabulary, seed);
    let mut rng = generator(seed.wrapping_add(1));
    for token in 0..rows * seq {
        let starts = token % seq == 0 || rng.random_range(0..seq.max(8)) < 2;
        batch.positions[token] = if starts { 0 } else { batch.positions[token - 1] + 1 };
        if token + 1 < rows * seq && rng.random_ratio(1, 4) {
            batch.targets[token] = Batch::UNTRAINED;
        }
    }
    batch
}
