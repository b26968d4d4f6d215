//! One prompt's continuation, as it grows token by token.

use std::time::Instant;

use anetrain_text::{Detokenizer, Tokenizer};

use super::{Finish, GenerateOptions, Generation, Prompt, Sampler};
use crate::Result;

pub struct Request {
    pub prompt: Prompt,
    pub max_tokens: usize,
    pub sampler: Sampler,
    /// The special tokens that appear in the text, as those of a tool call must.
    pub shown_markers: Vec<u32>,
}

impl Request {
    /// Requests of one seed draw alike only if they have the same `number`.
    pub fn new(prompt: Prompt, options: &GenerateOptions, number: u64) -> Result<Self> {
        let sampler = Sampler::new(options, number)?;
        Ok(Self { prompt, max_tokens: options.max_tokens, sampler, shown_markers: Vec::new() })
    }
}

pub struct Writing {
    request: Request,
    /// The prompt, and then the new tokens.
    pub tokens: Vec<u32>,
    /// How many of the prompt's were cached. It is known once reading begins.
    pub cached_tokens: Option<usize>,
    tokenizer: Tokenizer,
    detokenizer: Detokenizer,
    text: String,
    pub started: Instant,
    /// When the first new token was drawn, and the last.
    drawn: Option<[Instant; 2]>,
}

impl Writing {
    pub fn new(request: Request, tokenizer: &Tokenizer) -> Self {
        let mut detokenizer = Detokenizer::new(tokenizer);
        request.prompt.ids.iter().for_each(|&id| drop(detokenizer.push(id)));
        Self {
            tokens: request.prompt.ids.clone(),
            cached_tokens: None,
            tokenizer: tokenizer.clone(),
            text: String::new(),
            started: Instant::now(),
            drawn: None,
            detokenizer,
            request,
        }
    }

    pub fn written(&self) -> &[u32] {
        &self.tokens[self.request.prompt.ids.len()..]
    }

    fn is_stop(&self, id: u32) -> bool {
        self.tokenizer.stop_tokens().contains(&id) || self.request.prompt.end_of_turn == Some(id)
    }

    /// Why it is over, if it is.
    pub fn finish(&self, context: usize) -> Option<Finish> {
        if self.written().last().is_some_and(|&id| self.is_stop(id)) {
            Some(Finish::StopToken)
        } else if self.written().len() == self.request.max_tokens {
            Some(Finish::MaxTokens)
        } else {
            (self.tokens.len() >= context).then_some(Finish::Context)
        }
    }

    /// Draws the next token, and gives the text that it completes.
    pub fn draw(&mut self, logits: &mut [f32]) -> Result<&str> {
        let id = self.request.sampler.draw(logits)?;
        self.tokens.push(id);
        let now = Instant::now();
        self.drawn.get_or_insert([now; 2])[1] = now;
        let before = self.text.len();
        if self.is_stop(id) {
            // A character that a limit cut in two is left out. One that the model ended on is its error.
            self.text += &self.detokenizer.finish();
        } else if !self.tokenizer.is_special(id) || self.request.shown_markers.contains(&id) {
            self.text += &self.detokenizer.push(id);
        }
        Ok(&self.text[before..])
    }

    pub fn into_generation(self, finish: Finish, notices: Vec<String>) -> Generation {
        let [first, last] = self.drawn.unwrap_or([self.started; 2]);
        Generation {
            token_ids: self.written().to_vec(),
            prompt_tokens: self.request.prompt.ids.len(),
            cached_tokens: self.cached_tokens.unwrap_or(0),
            time_to_first_token: first - self.started,
            decode_time: last - first,
            text: self.text,
            finish,
            notices,
        }
    }
}
