//! The seam for generation, and the checks that every decoder makes.

use std::ops::Range;

use crate::{Batch, Error, Heads, Result};

/// The most sequences that any decoder holds.
pub const MOST_SEQUENCES: usize = 32;

/// Tokens to append to one of a decoder's sequences.
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// Its number, from 0.
    pub sequence: usize,
    /// At least one.
    pub tokens: &'a [u32],
}

/// Generates several sequences with one copy of the weights, keeping the keys and values of each. A
/// sequence starts empty, and takes no memory until it is used.
pub trait Decoder: Send {
    /// How many sequences there are. Only [`Decoder::feed_each`] checks their numbers.
    fn most_sequences(&self) -> usize;

    /// Appends to different sequences at once, and writes a row of `logits` for each: those that follow
    /// its last token. Feeds of one token are fastest next to each other.
    fn feed_each(&mut self, feeds: &[Feed<'_>], logits: &mut [f32]) -> Result<()>;

    /// The same for the first sequence alone.
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        self.feed_each(&[Feed { sequence: 0, tokens }], logits)
    }

    /// The number of tokens in a sequence.
    fn position(&self, sequence: usize) -> usize;

    /// How many of those the next feed will not have to read again.
    fn cached(&self, sequence: usize) -> usize {
        self.position(sequence)
    }

    /// Forgets a sequence's tokens from `position` on.
    fn truncate(&mut self, sequence: usize, position: usize);

    /// Replaces the sequence `to` with the first `tokens` of another.
    fn copy_prefix(&mut self, from: usize, to: usize, tokens: usize) -> Result<()>;

    /// Lets `fill` write the keys and values of the first `tokens` positions, as another device's
    /// [`Decoder::prefill_into`] does, and continues the first sequence from there.
    fn adopt_cache(
        &mut self,
        _tokens: usize,
        _fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        Err(Error::Unsupported("this device cannot take over another device's prompt".into()))
    }

    /// Reads a prompt from position 0 like [`Decoder::feed`], and writes its keys and values into
    /// `caches`: one for each attention op that the program runs, in order. A refusal of its
    /// arguments changes nothing.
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

/// Checks the arguments of [`Decoder::feed_each`]. A decoder calls it first, so that a refusal changes nothing.
pub fn check_feeds(
    decoder: &dyn Decoder,
    feeds: &[Feed<'_>],
    logits: &[f32],
    capacity: usize,
    vocabulary: usize,
) -> Result<()> {
    let (most, rows) = (decoder.most_sequences(), logits.chunks(vocabulary));
    if rows.len() != feeds.len() {
        return Err(Error::Input(format!("give a row of {vocabulary} logits for each sequence")));
    }
    for (index, (&Feed { sequence, tokens }, logits)) in feeds.iter().zip(rows).enumerate() {
        if sequence >= most || feeds[..index].iter().any(|earlier| earlier.sequence == sequence) {
            return Err(Error::Input(format!("give each of the {most} sequences at most once")));
        }
        check_feed(tokens, logits, decoder.position(sequence), capacity, vocabulary)?;
    }
    Ok(())
}

/// The same for one sequence, which holds `position` of at most `capacity` tokens.
pub fn check_feed(
    tokens: &[u32],
    logits: &[f32],
    position: usize,
    capacity: usize,
    vocabulary: usize,
) -> Result<()> {
    if tokens.is_empty() {
        return Err(Error::Input("there are no tokens to read".into()));
    }
    check_capacity(position + tokens.len(), capacity)?;
    if logits.len() != vocabulary {
        return Err(Error::Input(format!(
            "there is room for {} logits, but the vocabulary has {vocabulary}",
            logits.len()
        )));
    }
    Batch::check_ids(tokens, vocabulary)
}

/// Checks that a decoder with this capacity can hold `tokens` in all.
pub fn check_capacity(tokens: usize, capacity: usize) -> Result<()> {
    if tokens > capacity {
        return Err(Error::Input(format!("{tokens} tokens do not fit in a context of {capacity}")));
    }
    Ok(())
}

/// Checks that `caches` can take `tokens` positions from attention ops with these `heads`.
pub fn check_caches(
    caches: &[KvCache<'_>],
    heads: impl ExactSizeIterator<Item = Heads>,
    tokens: usize,
) -> Result<()> {
    let ops = heads.len();
    if caches.len() == ops && caches.iter().zip(heads).all(|(it, heads)| it.fits(heads, tokens)) {
        return Ok(());
    }
    Err(Error::Input(format!(
        "the other device's caches cannot take {tokens} tokens from each of {ops} attention ops"
    )))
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
    /// Elements from one head to the next; even.
    pub head_stride: usize,
    /// Elements from one channel to the next; even.
    pub channel_stride: usize,
}

impl KvCache<'_> {
    /// For each channel of each head in turn, the elements of its first `tokens` positions.
    pub fn channels(
        &self,
        heads: Heads,
        tokens: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let Self { head_stride, channel_stride, .. } = *self;
        (0..heads.key_value * heads.size).map(move |channel| {
            let start = channel / heads.size * head_stride + channel % heads.size * channel_stride;
            start..start + tokens
        })
    }

    /// A GPU writes two positions at once, so the strides are even and so is the room that it needs.
    fn fits(&self, heads: Heads, tokens: usize) -> bool {
        let head = (heads.size - 1) * self.channel_stride + tokens.next_multiple_of(2);
        let all = (heads.key_value - 1) * self.head_stride + head;
        self.channel_stride.is_multiple_of(2)
            && self.head_stride.is_multiple_of(2)
            && tokens <= self.channel_stride
            && all <= self.keys.len().min(self.values.len())
    }
}
