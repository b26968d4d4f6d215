//! From logits to the next token: temperature, then top-k, then top-p, as in `transformers`.

use std::collections::HashMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::GenerateOptions;
use crate::{Error, Result};

pub struct Sampler {
    temperature: f64,
    top_p: f64,
    top_k: usize,
    random: ChaCha8Rng,
    /// What a logit loses once its token has been drawn, and for each time.
    penalties: [f32; 2],
    times_drawn: HashMap<u32, f32>,
    /// Each token that is still in the draw, with its weight. Kept only for its memory.
    candidates: Vec<(f64, u32)>,
}

impl Sampler {
    /// Each `stream` of one seed draws apart from the others.
    pub fn new(options: &GenerateOptions, stream: u64) -> Result<Self> {
        let &GenerateOptions { temperature, top_p, top_k, seed, .. } = options;
        if !(temperature.is_finite() && temperature >= 0.0) {
            let rule = format!("the temperature must be at least 0, not {temperature}");
            return Err(Error::options(rule));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return Err(Error::options(format!("top-p must be from 0 to 1, not {top_p}")));
        }
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(stream);
        let (penalties, times_drawn) = Default::default();
        Ok(Self {
            temperature,
            top_p,
            top_k,
            random,
            penalties,
            times_drawn,
            candidates: Vec::new(),
        })
    }

    /// OpenAI's two penalties.
    pub fn penalize_repeats(&mut self, presence: f32, frequency: f32) {
        self.penalties = [presence, frequency];
    }

    pub fn draw(&mut self, logits: &mut [f32]) -> Result<u32> {
        let [presence, frequency] = self.penalties;
        for (&id, times) in &self.times_drawn {
            logits[id as usize] -= presence + frequency * times;
        }
        let id = self.choose(logits)?;
        if self.penalties != [0.0; 2] {
            *self.times_drawn.entry(id).or_default() += 1.0;
        }
        Ok(id)
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        let best = likeliest(logits)?;
        if self.temperature == 0.0 {
            return Ok(best);
        }
        let (top, temperature) = (f64::from(logits[best as usize]), self.temperature);
        let weight =
            |&logit: &f32| f64::from((((f64::from(logit) - top) / temperature) as f32).exp());
        self.candidates.clear();
        self.candidates.extend(logits.iter().map(weight).zip(0..));
        self.narrow();

        let mut left = self.random.random::<f64>() * total(&self.candidates);
        let drawn = self.candidates.iter().find(|(weight, _)| {
            left -= weight;
            left < 0.0
        });
        Ok(drawn.map_or(best, |&(_, id)| id))
    }

    /// Applies top-k and top-p. The likeliest token always stays.
    fn narrow(&mut self) {
        let candidates = &mut self.candidates;
        let likelier = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, likelier);
            candidates.truncate(self.top_k);
            candidates.sort_unstable_by(likelier);
        }
        if self.top_p < 1.0 {
            let all = total(candidates);
            // Tokens under this cannot add up to what is left out, so they need no sorting.
            let negligible = ((1.0 - self.top_p) * all / candidates.len() as f64).min(1.0);
            candidates.retain(|&(weight, _)| weight >= negligible);
            candidates.sort_unstable_by(likelier);
            let mut sum = 0.0;
            let last = candidates.iter().position(|(weight, _)| {
                sum += weight;
                sum >= self.top_p * all
            });
            candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
    }
}

/// The first token with the largest logit.
pub fn likeliest(logits: &[f32]) -> Result<u32> {
    let (mut best, mut top) = (0, f32::NEG_INFINITY);
    for (id, &logit) in (0..).zip(logits) {
        if !logit.is_finite() {
            return Err(Error::numeric(format!(
                "the model's logit for token {id} is {logit}: its values overflow on this device; \
                 try --device cpu, or an earlier checkpoint"
            )));
        }
        if logit > top {
            (best, top) = (id, logit);
        }
    }
    Ok(best)
}

fn total(candidates: &[(f64, u32)]) -> f64 {
    candidates.iter().map(|(weight, _)| weight).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAWS: usize = 20_000;

    /// How often each token is drawn from the probabilities 0.1, 0.4, 0.2 and 0.3.
    fn assert_shares(temperature: f64, top_k: usize, top_p: f64, weights: [f64; 4]) {
        let options = GenerateOptions { temperature, top_k, top_p, ..Default::default() };
        let mut sampler = Sampler::new(&options, 0).unwrap();
        let mut shares = [0.0; 4];
        for _ in 0..DRAWS {
            let id = sampler.draw(&mut [0.1, 0.4, 0.2, 0.3].map(f32::ln)).unwrap();
            shares[id as usize] += 1.0 / DRAWS as f64;
        }
        for (share, weight) in shares.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            // Four standard deviations, which is nothing for a token that must never be drawn.
            let tolerance = 4.0 * (expected * (1.0 - expected) / DRAWS as f64).sqrt() + 1e-9;
            assert!((share - expected).abs() < tolerance, "{shares:?} against {weights:?}");
        }
    }

    #[test]
    fn draws_follow_the_softmax_at_each_temperature() {
        assert_shares(1.0, 0, 1.0, [1.0, 4.0, 2.0, 3.0]);
        assert_shares(0.5, 0, 1.0, [1.0, 16.0, 4.0, 9.0]);
        assert_shares(0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(1e-300, 0, 1.0, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_k_and_top_p_keep_only_the_likeliest() {
        assert_shares(1.0, 2, 1.0, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(1.0, 9, 0.75, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(1.0, 3, 0.75, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(1.0, 0, 0.0, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn a_token_loses_its_penalties_as_it_repeats() {
        let draws = |presence, frequency| {
            let mut sampler =
                Sampler::new(&GenerateOptions { temperature: 0.0, ..Default::default() }, 0)
                    .unwrap();
            sampler.penalize_repeats(presence, frequency);
            [(); 4].map(|()| sampler.draw(&mut [1.5, 0.0]).unwrap())
        };
        assert_eq!(
            [draws(1.0, 0.0), draws(2.0, 0.0), draws(0.0, 1.0)],
            [[0; 4], [0, 1, 0, 0], [0, 0, 1, 0]]
        );
    }

    #[test]
    fn a_logit_that_is_not_finite_is_an_error() {
        assert!(likeliest(&[0.0, f32::NAN]).unwrap_err().to_string().contains("token 1 is NaN"));
    }
}
