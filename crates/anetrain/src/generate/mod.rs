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
pub(crate) use sequence::check_room;

use crate::Result;
use sampler::Sampler;
use sequence::{Request, Sequence};

/// Continues `prompt` on a `decoder` that has room for it and for the new tokens.
pub(crate) fn sample(
    decoder: Box<dyn Decoder + '_>,
    tokenizer: &Tokenizer,
    vocabulary: usize,
    prompt: &[u32],
    options: &GenerateOptions,
) -> Result<String> {
    let (stop_tokens, context) = (tokenizer.stop_tokens(), prompt.len() + options.max_tokens);
    let request = Request { prompt, tokenizer, stop_tokens, context, options };
    let mut sequence = Sequence::new(decoder, vocabulary, context);
    Ok(sequence.generate(None, &request, &mut Sampler::new(options)?, &mut |_| ())?.text)
}
