//! What generation takes and gives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Prompt;
use crate::options::{non_negative, probability};

/// How to generate. Start from `GenerateOptions::default()`: 256 tokens, at temperature 0.8 and
/// top-p 0.95.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most new tokens, for one prompt or for each answer in a chat.
    #[arg(long, value_name = "N", default_value_t = Self::default().max_tokens)]
    pub max_tokens: usize,
    /// Divides the logits: higher is more random, and 0 always takes the likeliest token.
    #[arg(long, value_name = "T", value_parser = non_negative, allow_negative_numbers = true,
        default_value_t = Self::default().temperature)]
    pub temperature: f64,
    /// Draw from the likeliest tokens that together have this probability.
    #[arg(long, value_name = "P", value_parser = probability, allow_negative_numbers = true,
        default_value_t = Self::default().top_p)]
    pub top_p: f64,
    /// Draw from at most this many tokens; 0 sets no limit.
    #[arg(long, value_name = "K", default_value_t = Self::default().top_k)]
    pub top_k: usize,
    /// The same seed gives the same text.
    #[arg(skip)]
    pub seed: u64,
    /// Ends generation after the present token once it is set.
    #[arg(skip)]
    pub stop: Option<Arc<AtomicBool>>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.8, top_p: 0.95, top_k: 0, seed: 0, stop: None }
    }
}

impl GenerateOptions {
    pub(crate) fn is_stopped(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| stop.load(Ordering::Relaxed))
    }

    /// The most tokens that any of the prompts can come to.
    pub(crate) fn capacity_for(&self, prompts: &[Prompt], context: usize) -> usize {
        let lengths = prompts.iter().map(|prompt| prompt.ids.len());
        context.min(lengths.fold(0, usize::max).saturating_add(self.max_tokens))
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
    /// The time for all later tokens, some of which may have gone into the others of a batch.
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
