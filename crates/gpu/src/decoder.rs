//! Generating from the caches.

use anetrain_ir::{Decoder, KvCache, Result, check_caches, check_feed};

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

    fn check(&self, tokens: &[u32], logits: &[f32], position: usize) -> Result<()> {
        let Engine { sizes, program, .. } = &self.engine;
        check_feed(tokens, logits, position, sizes.capacity, program.vocabulary())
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
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        self.check(tokens, logits, self.position)?;
        self.engine.context.guarded(|| self.run(tokens, logits))?;
        self.position += tokens.len();
        Ok(())
    }

    fn position(&self) -> usize {
        self.position
    }

    fn truncate(&mut self, position: usize) {
        self.position = self.position.min(position);
    }

    fn prefill_into(
        &mut self,
        tokens: &[u32],
        logits: &mut [f32],
        caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        self.check(tokens, logits, 0)?;
        check_caches(caches, self.engine.caches.iter().map(|cache| cache.heads), tokens.len())?;
        self.position = 0;
        self.feed(tokens, logits)?;
        self.hand_over.write(&self.engine.context, &self.engine.caches, caches, tokens.len())
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.hand_over.notice.take().into_iter().collect()
    }
}
