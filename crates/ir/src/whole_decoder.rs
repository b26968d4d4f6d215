//! What every device's decoder needs around it: the cap on logits, and a way back for a recurrent state.

use crate::{Decoder, Error, Feed, KvCache, Op, Program, Result};

/// Completes a device's own decoder, which gives logits with no cap. If the program has a state other
/// than keys and values, that decoder's sequences are never copied, and only ever truncated to nothing.
pub fn whole_decoder<'a>(program: &Program, inner: impl Decoder + 'a) -> Box<dyn Decoder + 'a> {
    let mut nodes = program.functions.iter().flat_map(|function| function.nodes());
    let is_recurrent = nodes.any(|node| matches!(node.op, Op::Conv { .. } | Op::DeltaRule { .. }));
    let tokens = is_recurrent.then(|| vec![Vec::new(); inner.most_sequences()]);
    Box::new(Whole { inner, logit_cap: program.logit_cap, tokens })
}

struct Whole<D> {
    inner: D,
    logit_cap: Option<f32>,
    /// For a recurrent program: each sequence's tokens. Those that `inner` has forgotten are read again.
    tokens: Option<Vec<Vec<u32>>>,
}

impl<D> Whole<D> {
    fn cap(&self, logits: &mut [f32]) {
        if let Some(cap) = self.logit_cap {
            logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
    }

    fn refuse_recurrent(&self) -> Result<()> {
        let cause = "a model with convolutions or a recurrent state cannot hand its prompt over";
        if self.tokens.is_some() { Err(Error::Unsupported(cause.into())) } else { Ok(()) }
    }
}

impl<D: Decoder> Decoder for Whole<D> {
    fn most_sequences(&self) -> usize {
        self.inner.most_sequences()
    }

    fn feed_each(&mut self, feeds: &[Feed<'_>], logits: &mut [f32]) -> Result<()> {
        match &mut self.tokens {
            Some(all)
                if feeds.iter().all(|it| it.sequence < all.len() && !it.tokens.is_empty()) =>
            {
                let unread = |it: &Feed| {
                    [&all[it.sequence][self.inner.position(it.sequence)..], it.tokens].concat()
                };
                let unread: Vec<Vec<u32>> = feeds.iter().map(unread).collect();
                let longer: Vec<Feed> =
                    feeds.iter().zip(&unread).map(|(it, tokens)| Feed { tokens, ..*it }).collect();
                // A failure may have left a state anywhere among these tokens.
                let fed = self.inner.feed_each(&longer, logits);
                fed.inspect_err(|_| {
                    feeds.iter().for_each(|it| self.inner.truncate(it.sequence, 0))
                })?;
                feeds.iter().for_each(|it| all[it.sequence].extend(it.tokens));
            }
            _ => self.inner.feed_each(feeds, logits)?,
        }
        self.cap(logits);
        Ok(())
    }

    fn position(&self, sequence: usize) -> usize {
        self.tokens.as_ref().map_or(self.inner.position(sequence), |all| all[sequence].len())
    }

    fn cached(&self, sequence: usize) -> usize {
        self.inner.position(sequence)
    }

    fn truncate(&mut self, sequence: usize, position: usize) {
        let Some(all) = &mut self.tokens else { return self.inner.truncate(sequence, position) };
        all[sequence].truncate(position);
        if position < self.inner.position(sequence) {
            self.inner.truncate(sequence, 0);
        }
    }

    fn copy_prefix(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        let Some(all) = &mut self.tokens else { return self.inner.copy_prefix(from, to, tokens) };
        all[to] = all[from].iter().take(tokens).copied().collect();
        self.inner.truncate(to, 0);
        Ok(())
    }

    fn adopt_cache(
        &mut self,
        tokens: usize,
        fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        self.refuse_recurrent()?;
        self.inner.adopt_cache(tokens, fill)
    }

    fn prefill_into(
        &mut self,
        tokens: &[u32],
        logits: &mut [f32],
        caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        self.refuse_recurrent()?;
        self.inner.prefill_into(tokens, logits, caches)?;
        self.cap(logits);
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.inner.take_notices()
    }
}
