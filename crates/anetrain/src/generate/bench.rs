//! Timing prefill and decode.

use std::time::{Duration, Instant};

use anetrain_events::Power;
use anetrain_power::Meter;

use super::Generator;
use super::batcher::hand_over;
use super::sampler::likeliest;
use crate::{Error, Result};

/// The times of each repetition.
#[derive(Debug, Default)]
pub struct Rates {
    /// To read the prompt and choose the first token.
    pub prefill: Vec<Duration>,
    /// For all of the tokens that follow.
    pub decode: Vec<Duration>,
    /// The mean of all repetitions. Its energy is for a decoded token, with its share of the prompt.
    pub power: Option<Power>,
    /// The bytes of the weights that one decoded token reads: all but an embedding that is only looked up.
    pub bytes_per_token: u64,
    /// What the devices want the user to know.
    pub notices: Vec<String>,
}

impl Generator<'_> {
    /// Reads a made-up prompt and decodes greedily, past any stop token, after a short warm-up.
    #[doc(hidden)]
    pub fn bench(&self, prompt_tokens: usize, new_tokens: usize, repeats: usize) -> Result<Rates> {
        let (tokens, context) = (prompt_tokens.saturating_add(new_tokens), self.context());
        if tokens > context {
            return Err(Error::options(format!(
                "{prompt_tokens} + {new_tokens} tokens do not fit the model's context of \
                 {context}; lower --prompt-tokens or --max-tokens"
            )));
        }
        let program = &self.program;
        let vocabulary = program.vocabulary();
        let (mut decoder, mut logits) =
            (self.load(self.device, tokens, tokens)?, vec![0.0; vocabulary]);
        let mut prefill = self.load_prefill(prompt_tokens, tokens)?;

        let prompt: Vec<_> = (0..prompt_tokens).map(|at| (at % vocabulary) as u32).collect();
        let mut time = |new_tokens| -> Result<(Duration, Duration)> {
            decoder.truncate(0, 0);
            let start = Instant::now();
            match &mut prefill {
                Some(prefill) => hand_over(&mut **prefill, &mut *decoder, &prompt, &mut logits)?,
                None => decoder.feed(&prompt, &mut logits)?,
            }
            let (mut next, read) = (likeliest(&logits)?, start.elapsed());
            for _ in 0..new_tokens {
                decoder.feed(&[next], &mut logits)?;
                next = likeliest(&logits)?;
            }
            Ok((read, start.elapsed() - read))
        };
        time(1)?;

        let (meter, start) = (Meter::start(&self.device.kind().to_string()), Instant::now());
        let mut rates = Rates::default();
        (rates.prefill, rates.decode) =
            (0..repeats).map(|_| time(new_tokens)).collect::<Result<_>>()?;
        rates.power =
            meter.mean(repeats as f64 * new_tokens as f64 / start.elapsed().as_secs_f64());
        let is_read = |&(id, _): &(_, _)| id != program.embedding || id == program.classifier;
        let read = program.each_param().filter(is_read);
        rates.bytes_per_token = read.map(|(_, param)| param.stored_bytes()).sum();
        rates.notices = prefill.map(|mut prefill| prefill.take_notices()).unwrap_or_default();
        rates.notices.extend(decoder.take_notices());
        Ok(rates)
    }
}
