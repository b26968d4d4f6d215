//! A loaded program. Evaluation and decoding are both passes that append to its caches.

use std::sync::Arc;

use anetrain_ir::{Error, Program, Result, Weights, WithTokenRows};
use wgpu::{Buffer, CommandEncoder};

use crate::context::Context;
use crate::kernels::{Grid, Kernel};
use crate::launch::{Sequence, View, shape};
use crate::layers::{Binder, BoundProduct, Cache};
use crate::sizes::{Sizes, row_bytes};
use crate::weights::{PackedWeights, Source};

/// What becomes of the logits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Logits,
    Losses,
}

pub(crate) struct Engine {
    pub context: Arc<Context>,
    pub program: Program,
    pub sizes: Sizes,
    pub tensors: Vec<PackedWeights>,
    pub caches: Vec<Cache>,
    tokens: Buffer,
    layers: Sequence,
    head: Head,
}

/// The classifier, which runs on the tokens that are picked for it.
struct Head {
    picks: Buffer,
    sequence: Sequence,
    result: Buffer,
    staging: Buffer,
}

impl Engine {
    pub fn load(
        context: &Arc<Context>,
        program: &Program,
        sizes: Sizes,
        output: Output,
        weights: &dyn Weights,
    ) -> Result<Self> {
        let mut binder = Binder::new(context, program, &sizes);
        let (layers, hidden) = binder.layers();
        let head = Head::new(context, program, &mut binder, &hidden, sizes.picks, output);
        let Binder { tokens, tensors, caches, .. } = binder;
        let weights = WithTokenRows(program, weights);
        tensors
            .iter()
            .try_for_each(|tensor| tensor.upload(context, program, &sizes.schedule, &weights))?;
        let (context, program) = (context.clone(), program.clone());
        Ok(Self { context, program, sizes, tensors, caches, tokens, layers, head })
    }

    /// Starts the layers on up to `pass_tokens` tokens, each an id and a position, that follow
    /// `base` cached ones. The encoder must be submitted before the next pass.
    pub fn start_pass(&self, tokens: &[[u32; 2]], base: usize) -> CommandEncoder {
        self.context.write(&self.tokens, tokens);
        self.layers.start(self.context.encoder(), tokens.len(), base)
    }

    /// Submits `encoder`, and classifies `picks`: each a token of the last pass, and its target.
    /// `into` receives one token's logits, or every pick's negative log-probability.
    pub fn classify(
        &self,
        encoder: CommandEncoder,
        picks: &[[u32; 2]],
        into: &mut [f32],
    ) -> Result<()> {
        let Head { sequence, result, staging, .. } = &self.head;
        self.context.write(&self.head.picks, picks);
        let encoder = sequence.start(encoder, picks.len(), 0);
        self.context.download(encoder, [result, staging], into)?;
        if into.iter().all(|x| x.is_finite()) {
            return Ok(());
        }
        let suspect =
            if self.context.limits.half { ", or its keys or values overflow f16" } else { "" };
        Err(Error::Numeric(format!(
            "the GPU's results are not finite: the model's weights are damaged{suspect}; \
             try --device cpu"
        )))
    }
}

impl Head {
    fn new(
        context: &Arc<Context>,
        program: &Program,
        binder: &mut Binder<'_>,
        hidden: &Buffer,
        rows: usize,
        output: Output,
    ) -> Self {
        let (state, classes) = (View::whole(program.width()), View::whole(program.vocabulary()));
        let [picked, logits] =
            [state, classes].map(|view| context.storage(rows * row_bytes(view.width)));
        let picks = context.storage(8 * rows);
        let mut sequence = Sequence::new(context, rows);
        let quads = state.stride / 4;
        let grid = Grid::per_item(Kernel::Pick, quads);
        sequence.push(&[grid], &shape(&[], &[quads], &[]), &[&picks, hidden, &picked]);
        let product = BoundProduct {
            x: (&picked, state),
            norm: None,
            weights: vec![Source::Param(program.classifier)],
            gated: false,
            residual: None,
            y: (&logits, classes),
        };
        binder.product(&mut sequence, product);
        let result = match output {
            Output::Logits => logits,
            Output::Losses => {
                let (losses, grid) = (context.storage(4 * rows), Grid::per_token(Kernel::Loss, 1));
                let shape = shape(&[classes], &[], &[program.logit_cap.unwrap_or(0.0)]);
                sequence.push(&[grid], &shape, &[&picks, &logits, &losses]);
                losses
            }
        };
        Self { picks, sequence, staging: context.staging(result.size() as usize), result }
    }
}
