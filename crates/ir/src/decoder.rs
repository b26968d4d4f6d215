//! The seam for generation, and the checks that every decoder makes.

use crate::{Batch, Error, Result};

/// Generates one sequence, keeping the keys and values of the tokens that it has seen.
pub trait Decoder {
    /// Appends at least one token, and writes the logits that follow the last into `logits`.
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()>;

    /// The number of tokens in the cache.
    fn position(&self) -> usize;

    /// Forgets every token from `position` on.
    fn truncate(&mut self, position: usize);

    /// Lets `fill` write the keys and values of the first `tokens` positions, as another device's
    /// [`Decoder::prefill_into`] does, and continues from there.
    fn adopt_cache(
        &mut self,
        _tokens: usize,
        _fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        Err(Error::Unsupported("this device cannot take over another device's prompt".into()))
    }

    /// Reads a prompt from position 0 like [`Decoder::feed`], and writes its keys and values into
    /// `caches`: one for each attention op that the program runs, in order.
    fn prefill_into(
        &mut self,
        _tokens: &[u32],
        _logits: &mut [f32],
        _caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        Err(Error::Unsupported("this device cannot hand a prompt over to another device".into()))
    }

    /// What the user should be told once, such as a fallback. Each notice is returned once.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }
}

/// Checks the arguments of [`Decoder::feed`], for a decoder that holds `position` of at most
/// `capacity` tokens. A decoder calls it first, so that a refusal changes nothing.
pub fn check_feed(
    tokens: &[u32],
    logits: &[f32],
    position: usize,
    capacity: usize,
    vocabulary: usize,
) -> Result<()> {
    let total = position + tokens.len();
    let fault = if tokens.is_empty() {
        "there are no tokens to read".into()
    } else if total > capacity {
        format!("{total} tokens do not fit in a context of {capacity}")
    } else if logits.len() != vocabulary {
        format!("there is room for {} logits, but the vocabulary has {vocabulary}", logits.len())
    } else {
        return Batch::check_ids(tokens, vocabulary);
    };
    Err(Error::Input(fault))
}

/// The keys (after RoPE) and values of one attention op, as unscaled fp16 bits, channel first.
///
/// Channel `c` of head `h` at position `p` is element `h * head_stride + c * channel_stride + p`.
/// A writer leaves every other element as it is. On a Mac each slice is a whole, page-aligned
/// surface, which a GPU can map.
#[derive(Debug)]
pub struct KvCache<'a> {
    /// The keys.
    pub keys: &'a mut [u16],
    /// The values.
    pub values: &'a mut [u16],
    /// Elements from one head to the next.
    pub head_stride: usize,
    /// Elements from one channel to the next; even.
    pub channel_stride: usize,
}
