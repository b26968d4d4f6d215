//! Timing prefill and decode.

use std::time::{Duration, Instant};

use super::Generator;
use super::generator::Loaded;
use super::sampler::likeliest;
use crate::{Error, Result};

/// The times of each repetition.
#[derive(Debug, Default)]
pub struct Rates {
    /// To read the prompt and choose the first token.
    pub prefill: Vec<Duration>,
    /// For all of the tokens that follow.
    pub decode: Vec<Duration>,
    /// How many weights one decoded token reads: all but an embedding that is only looked up.
    pub weights_per_token: u64,
    /// What the devices want the user to know.
    pub notices: Vec<String>,
}

impl Generator<'_> {
    /// Reads a made-up prompt and decodes greedily, past any stop token, after a short warm-up.
    pub fn bench(&self, prompt_tokens: usize, new_tokens: usize, repeats: usize) -> Result<Rates> {
        let (tokens, context) = (prompt_tokens.saturating_add(new_tokens), self.context());
        if tokens > context {
            return Err(Error(format!(
                "{prompt_tokens} + {new_tokens} tokens do not fit the model's context of \
                 {context}; lower --prompt-tokens or --max-tokens"
            )));
        }
        let program = &self.program;
        let vocabulary = program.vocabulary();
        let Loaded { mut decoder, mut sequence, .. } = self.load(tokens)?;
        let mut prefill = self.load_prefill(prompt_tokens)?;

        let mut rates = Rates::default();
        let prompt: Vec<_> = (0..prompt_tokens).map(|at| (at % vocabulary) as u32).collect();
        for repeat in 0..=repeats {
            let is_warm_up = repeat == 0;
            sequence.clear();
            let start = Instant::now();
            sequence.read(&mut *decoder, prefill.as_deref_mut(), &prompt)?;
            let (mut next, read) = (likeliest(&sequence.logits)?, start.elapsed());
            for _ in 0..if is_warm_up { 1 } else { new_tokens } {
                sequence.feed(&mut *decoder, &[next])?;
                next = likeliest(&sequence.logits)?;
            }
            if !is_warm_up {
                rates.decode.push(start.elapsed() - read);
                rates.prefill.push(read);
            }
        }
        let is_read = |&(id, _): &(_, _)| id != program.embedding || id == program.classifier;
        let read = program.each_param().filter(is_read);
        rates.weights_per_token = read.map(|(_, param)| param.elements() as u64).sum();
        rates.notices = prefill.map(|mut prefill| prefill.take_notices()).unwrap_or_default();
        rates.notices.extend(decoder.take_notices());
        Ok(rates)
    }
}
