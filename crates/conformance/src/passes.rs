//! The forward and backward passes of every case.

use anetrain_ir::{Batch, Executable, Optimizer, Slot, Workload};

use crate::compare::{Outcome, loss_error, on_both, scalars_agree, slots_agree, within};
use crate::{Case, Suite};

/// How many tokens of a batch have their loss compared on its own.
const PROBES: usize = 8;

impl Suite<'_> {
    /// Evaluates every case, with no optimizer: the whole loss, and that of single tokens.
    pub fn forward(&self) {
        self.each_case("forward", |case| self.check_forward(case));
    }

    /// Compares every trained parameter's gradient in every case, after one batch and after two.
    pub fn gradients(&self) {
        self.each_case("gradients", |case| self.check_gradients(case, false));
    }

    /// The same as [`Suite::gradients`], with each layer repeated in the backward pass.
    pub fn recomputed_gradients(&self) {
        self.each_case("recomputed gradients", |case| self.check_gradients(case, true));
    }

    pub(crate) fn check_forward(&self, case: &Case) -> Outcome {
        self.losses_agree(&mut self.load_both(case, &case.workload(None))?, &case.batch(3))
    }

    /// Errors cancel in a sum over tokens, so some tokens are also made the only target in turn.
    pub(crate) fn losses_agree(
        &self,
        both: &mut [Box<dyn Executable>; 2],
        batch: &Batch,
    ) -> Outcome {
        scalars_agree("the loss", on_both(both, |it| it.evaluate(batch))?, self.tolerance)?;
        let count = batch.tokens.len();
        let trained: Vec<usize> =
            (0..count).rev().filter(|&token| batch.targets[token] != Batch::UNTRAINED).collect();
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        for &token in trained.iter().step_by(trained.len().div_ceil(PROBES)) {
            let mut probe = Batch { targets: vec![Batch::UNTRAINED; count], ..batch.clone() };
            probe.targets[token] = batch.targets[token];
            let losses = on_both(both, |it| it.evaluate(&probe))?;
            actual.push(losses[0] as f32);
            expected.push(losses[1] as f32);
        }
        within("the loss of single tokens", loss_error(&actual, &expected), self.tolerance)
    }

    pub(crate) fn check_gradients(&self, case: &Case, recompute: bool) -> Outcome {
        let workload = Workload { recompute, ..case.workload(Some(Optimizer::Sgd)) };
        let mut both = self.load_both(case, &workload)?;
        for (seed, share, what) in [(3, 1.0, "gradient"), (5, 0.6, "accumulated gradient")] {
            let batch = case.batch(seed);
            let weight = share / batch.trained_tokens() as f32;
            let losses = on_both(&mut both, |it| it.accumulate(&batch, weight, None))?;
            scalars_agree("the training loss", losses, self.tolerance)?;
            slots_agree(what, &case.program, &both, Slot::Gradient, self.tolerance)?;
        }
        let norms = on_both(&mut both, |it| it.gradient_norm())?;
        scalars_agree("the gradient norm", norms, self.tolerance)
    }
}
