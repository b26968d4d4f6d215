//! What generation takes and gives. These types are public through the `anetrain` crate.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

/// How to generate. Start from `GenerateOptions::default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most new tokens for one prompt or one answer. Default: 256.
    pub max_tokens: usize,
    /// Divides the logits. 0 always takes the likeliest token. Default: 0.8.
    pub temperature: f64,
    /// Draws from the likeliest tokens that together have this probability. Default: 0.95.
    pub top_p: f64,
    /// Draws from at most this many tokens. 0, the default, sets no limit.
    pub top_k: usize,
    /// The same seed gives the same text.
    pub seed: u64,
    /// Ends generation after the present token once it is set.
    pub stop: Option<Arc<AtomicBool>>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.8, top_p: 0.95, top_k: 0, seed: 0, stop: None }
    }
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote one of its stop tokens.
    StopToken,
    /// It wrote [`GenerateOptions::max_tokens`].
    MaxTokens,
    /// The model's context is full.
    Context,
    /// [`GenerateOptions::stop`] was set.
    Interrupted,
}

/// What a model wrote, and how long that took. Loading the model is not counted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The new text, without special tokens. It may hold control characters.
    pub text: String,
    /// The new tokens, including the stop token if there was one.
    pub token_ids: Vec<u32>,
    /// Why there are no more.
    pub finish: Finish,
    /// The length of the prompt, which in a conversation is all that came before the answer.
    pub prompt_tokens: usize,
    /// How many of those were already in the cache.
    pub cached_tokens: usize,
    /// The time to read the rest of the prompt and choose a token.
    pub time_to_first_token: Duration,
    /// The time for all later tokens.
    pub decode_time: Duration,
    /// What the user should be told, such as that a device fell back to another.
    pub notices: Vec<String>,
}

impl Generation {
    /// The rate of the tokens after the first, if there were any.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let later = self.token_ids.len().checked_sub(1).filter(|&later| later > 0)?;
        Some(later as f64 / self.decode_time.as_secs_f64())
    }
}
