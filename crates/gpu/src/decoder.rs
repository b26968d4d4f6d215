//! Generating from the caches.

use anetrain_ir::{Decoder, Error, Feed, KvCache, Result, check_caches, check_feed, check_feeds};

use crate::engine::Engine;
use crate::handover::HandOver;

pub(crate) struct GpuDecoder {
    engine: Engine,
    position: usize,
    hand_over: HandOver,
}

impl GpuDecoder {
    pub fn new(engine: Engine) -> Self {
        Self { hand_over: HandOver::new(&engine.context), engine, position: 0 }
    }

    fn run(&self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        let engine = &self.engine;
        let positions = self.position as u32..;
        let placed: Vec<[u32; 2]> = tokens.iter().copied().zip(positions).map(Into::into).collect();
        let mut passes = placed.chunks(engine.sizes.pass_tokens);
        let last = passes.next_back().expect("there is at least one token");
        let start = |pass: &[[u32; 2]]| engine.start_pass(pass, pass[0][1] as usize);
        for pass in passes {
            engine.context.queue.submit([start(pass).finish()]);
        }
        engine.classify(start(last), &[[last.len() as u32 - 1, 0]], logits)
    }
}

impl Decoder for GpuDecoder {
    /// Its caches are bound into its passes, so it has one set.
    fn most_sequences(&self) -> usize {
        1
    }

    fn feed_each(&mut self, feeds: &[Feed<'_>], logits: &mut [f32]) -> Result<()> {
        let Engine { sizes, program, .. } = &self.engine;
        check_feeds(self, feeds, logits, sizes.capacity, program.vocabulary())?;
        for Feed { tokens, .. } in feeds {
            self.engine.context.guarded(|| self.run(tokens, logits))?;
            self.position += tokens.len();
        }
        Ok(())
    }

    fn position(&self, _: usize) -> usize {
        self.position
    }

    fn truncate(&mut self, _: usize, position: usize) {
        self.position = self.position.min(position);
    }

    fn copy_prefix(&mut self, _: usize, _: usize, _: usize) -> Result<()> {
        Err(Error::Input("the GPU holds one sequence".into()))
    }

    fn prefill_into(
        &mut self,
        tokens: &[u32],
        logits: &mut [f32],
        caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        check_feed(
            tokens,
            logits,
            0,
            self.engine.sizes.capacity,
            self.engine.program.vocabulary(),
        )?;
        check_caches(caches, self.engine.caches.iter().map(|cache| cache.heads), tokens.len())?;
        self.position = 0;
        self.feed(tokens, logits)?;
        self.hand_over.write(&self.engine.context, &self.engine.caches, caches, tokens.len())
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.hand_over.notice.take().into_iter().collect()
    }
}
