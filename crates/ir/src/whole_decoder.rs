//! What every device's decoder needs around it: the cap on logits, and a way back for a recurrent state.

use crate::{Decoder, Error, KvCache, Op, Program, Result};

/// Completes a device's own decoder, which gives logits with no cap. If the program has a state other
/// than keys and values, that decoder is only ever truncated to nothing.
pub fn whole_decoder<'a>(program: &Program, inner: impl Decoder + 'a) -> Box<dyn Decoder + 'a> {
    let mut nodes = program.functions.iter().flat_map(|function| function.nodes());
    let is_recurrent = nodes.any(|node| matches!(node.op, Op::Conv { .. } | Op::DeltaRule { .. }));
    Box::new(Whole { inner, logit_cap: program.logit_cap, tokens: is_recurrent.then(Vec::new) })
}

struct Whole<D> {
    inner: D,
    logit_cap: Option<f32>,
    /// For a recurrent program: all tokens so far. Those that `inner` has forgotten are read again.
    tokens: Option<Vec<u32>>,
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
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        match &mut self.tokens {
            Some(all) if !tokens.is_empty() => {
                let unread = [&all[self.inner.position()..], tokens].concat();
                // A failure may have left the state anywhere among these tokens.
                self.inner.feed(&unread, logits).inspect_err(|_| self.inner.truncate(0))?;
                all.extend(tokens);
            }
            _ => self.inner.feed(tokens, logits)?,
        }
        self.cap(logits);
        Ok(())
    }

    fn position(&self) -> usize {
        self.tokens.as_ref().map_or(self.inner.position(), Vec::len)
    }

    fn truncate(&mut self, position: usize) {
        let Some(all) = &mut self.tokens else { return self.inner.truncate(position) };
        all.truncate(position);
        if position < self.inner.position() {
            self.inner.truncate(0);
        }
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
