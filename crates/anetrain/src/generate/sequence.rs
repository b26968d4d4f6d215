//! The loop that reads a prompt and then writes one token at a time.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anetrain_ir::{Batch, Decoder};
use anetrain_text::{Detokenizer, Tokenizer};

use super::sampler::Sampler;
use super::{Finish, GenerateOptions, Generation};
use crate::{Error, Result};

pub struct Request<'a> {
    pub prompt: &'a [u32],
    pub tokenizer: &'a Tokenizer,
    pub stop_tokens: &'a [u32],
    /// The most tokens, prompt and new ones together.
    pub context: usize,
    pub options: &'a GenerateOptions,
}

impl Request<'_> {
    pub fn check(&self, vocabulary: usize) -> Result<()> {
        check_room(self.prompt.len(), self.context)?;
        Batch::check_ids(self.prompt, vocabulary).map_err(|cause| {
            Error::data(format!("in the prompt, {cause}; give the model's own tokenizer"))
        })
    }

    /// The most tokens that the prompt and its continuation can come to.
    pub fn longest(&self) -> usize {
        self.context.min(self.prompt.len().saturating_add(self.options.max_tokens))
    }

    fn finish(&self, written: &[u32]) -> Option<Finish> {
        if written.last().is_some_and(|id| self.stop_tokens.contains(id)) {
            Some(Finish::StopToken)
        } else if written.len() == self.options.max_tokens {
            Some(Finish::MaxTokens)
        } else if self.prompt.len() + written.len() == self.context {
            Some(Finish::Context)
        } else {
            let stop = self.options.stop.as_ref()?;
            stop.load(Ordering::Relaxed).then_some(Finish::Interrupted)
        }
    }
}

pub fn check_room(prompt_tokens: usize, context: usize) -> Result<()> {
    if prompt_tokens < context {
        return Ok(());
    }
    Err(Error::data(format!(
        "the prompt has {prompt_tokens} tokens, which leaves no room in the model's context of \
         {context}; shorten it"
    )))
}

/// A decoder, and the tokens that its cache holds.
pub struct Sequence<'a> {
    pub decoder: Box<dyn Decoder + 'a>,
    /// The most tokens that the cache has room for.
    pub capacity: usize,
    cached: Vec<u32>,
    /// Those that follow the last cached token.
    pub logits: Vec<f32>,
}

impl<'a> Sequence<'a> {
    pub fn new(decoder: Box<dyn Decoder + 'a>, vocabulary: usize, capacity: usize) -> Self {
        Self { decoder, capacity, cached: Vec::new(), logits: vec![0.0; vocabulary] }
    }

    /// Makes the next prompt be read from its start.
    pub fn clear(&mut self) {
        self.cached.clear();
    }

    /// Continues the prompt, and gives `on_text` each piece of new text as it is completed.
    pub fn generate(
        &mut self,
        mut prefill: Option<&mut (dyn Decoder + 'static)>,
        request: &Request,
        sampler: &mut Sampler,
        on_text: &mut dyn FnMut(&str),
    ) -> Result<Generation> {
        request.check(self.logits.len())?;
        let Request { prompt, tokenizer, .. } = *request;
        let mut detokenizer = Detokenizer::new(tokenizer);
        prompt.iter().for_each(|&id| drop(detokenizer.push(id)));
        let mut text = String::new();
        let mut emit = |piece: String| {
            if !piece.is_empty() {
                on_text(&piece);
                text.push_str(&piece);
            }
        };

        let (mut token_ids, mut cached_tokens) = (Vec::new(), 0);
        let (mut time_to_first_token, mut decode_time) = (Duration::ZERO, Duration::ZERO);
        let finish = loop {
            if let Some(finish) = request.finish(&token_ids) {
                break finish;
            }
            let start = Instant::now();
            match token_ids.last() {
                None => cached_tokens = self.read(prefill.as_deref_mut(), prompt)?,
                Some(&last) => self.feed(&[last])?,
            }
            let id = sampler.draw(&self.logits)?;
            if token_ids.is_empty() {
                time_to_first_token = start.elapsed();
            } else {
                decode_time += start.elapsed();
            }
            token_ids.push(id);
            if !tokenizer.is_special(id) && !request.stop_tokens.contains(&id) {
                emit(detokenizer.push(id));
            }
        };
        // A character that a limit cut in two is left out. One that the model ended on is its error.
        if finish == Finish::StopToken {
            emit(detokenizer.finish());
        }

        let mut notices = prefill.map(Decoder::take_notices).unwrap_or_default();
        notices.extend(self.decoder.take_notices());
        Ok(Generation {
            text,
            token_ids,
            finish,
            prompt_tokens: prompt.len(),
            cached_tokens,
            time_to_first_token,
            decode_time,
            notices,
        })
    }

    /// Makes the cache hold `prompt`, and returns how many of its tokens were there already.
    /// `prefill` reads a prompt of which nothing is cached, and hands its keys and values over.
    pub fn read(
        &mut self,
        prefill: Option<&mut (dyn Decoder + 'static)>,
        prompt: &[u32],
    ) -> Result<usize> {
        // The last token is always read again, for its logits.
        let all_but_last = &prompt[..prompt.len().saturating_sub(1)];
        let kept = self.cached.iter().zip(all_but_last).take_while(|(a, b)| a == b).count();
        self.cached.truncate(kept);
        self.decoder.truncate(kept);
        match prefill.filter(|_| kept == 0) {
            None => self.feed(&prompt[kept..])?,
            Some(prefill) => {
                prefill.truncate(0);
                let adopted = self.decoder.adopt_cache(prompt.len(), &mut |caches| {
                    prefill.prefill_into(prompt, &mut self.logits, caches)
                });
                let remedy = "leave --prefill-device out";
                adopted.map_err(|cause| Error::device(format!("{cause}; {remedy}")))?;
                self.cached.extend(prompt);
            }
        }
        Ok(kept)
    }

    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.decoder.feed(tokens, &mut self.logits)?;
        self.cached.extend(tokens);
        Ok(())
    }
}
