//! Generating text on any device's [`Decoder`].
//!
//! A [`Generator`] loads a model, continues prompts and holds conversations. `sample` continues one
//! prompt on a decoder that a run already has.

mod bench;
mod generator;
mod options;
mod sampler;
mod sequence;

use anetrain_ir::Decoder;
use anetrain_text::Tokenizer;

pub use bench::Rates;
pub use generator::{Conversation, Generator};
pub use options::{Finish, GenerateOptions, Generation};

use crate::Result;
use sampler::Sampler;
use sequence::{Request, Sequence};

/// The text with which `decoder`, which has room for `capacity` tokens, continues `prompt`.
pub(crate) fn sample(
    decoder: &mut dyn Decoder,
    tokenizer: &Tokenizer,
    vocabulary: usize,
    capacity: usize,
    prompt: &[u32],
    max_tokens: usize,
    seed: u64,
) -> Result<String> {
    let options = GenerateOptions { max_tokens, seed, ..GenerateOptions::default() };
    let stop_tokens = tokenizer.stop_tokens();
    let request = Request { prompt, tokenizer, stop_tokens, context: capacity, options: &options };
    let mut sampler = Sampler::new(&options)?;
    let mut sequence = Sequence::new(vocabulary);
    Ok(sequence.generate(decoder, None, &request, &mut sampler, &mut |_| ())?.text)
}
