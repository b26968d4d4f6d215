//! The forward and backward passes of every case.

use anetrain_ir::{Batch, Executable, Optimizer, Slot, Workload, cross_entropy};

use crate::compare::{Outcome, ensure, loss_error, on_both, scalars_agree, slots_agree, within};
use crate::random::{generator, uniform};
use crate::{Case, Suite};

impl Suite<'_> {
    /// Evaluates every case, with no optimizer: the whole loss, and that of single tokens.
    pub fn forward(&self) {
        self.each_case("forward", |case| self.check_forward(case));
    }

    /// Compares every trained parameter's gradient in every case, after each of three batches.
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

    /// Errors cancel in a sum over tokens, so each token's score is compared too.
    pub(crate) fn losses_agree(
        &self,
        both: &mut [Box<dyn Executable>; 2],
        batch: &Batch,
    ) -> Outcome {
        scalars_agree("the loss", on_both(both, |it| it.evaluate(batch))?, self.tolerance)?;
        let [actual, expected] = on_both(both, |it| {
            let scores = it.score(batch)?.iter().zip(&batch.targets);
            let kept =
                scores.filter(|&(&score, &target)| score != 0.0 || target != Batch::UNTRAINED);
            Ok(kept.map(|(&score, _)| score as f32).collect::<Vec<_>>())
        })?;
        ensure(actual.len() == expected.len(), "a token with no target has a score")?;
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
        // A weight of its own for each token, of either sign, as other objectives give.
        let batch = case.batch(6);
        let size = 1.0 / batch.trained_tokens() as f32;
        let weights = uniform(&mut generator(4), batch.tokens.len(), 0.5 * size, size);
        let losses = on_both(&mut both, |it| it.forward(&batch).map(cross_entropy))?;
        scalars_agree("the loss of a forward pass", losses, self.tolerance)?;
        on_both(&mut both, |it| it.backward(&weights, None))?;
        slots_agree("weighted gradient", &case.program, &both, Slot::Gradient, self.tolerance)?;
        let norms = on_both(&mut both, |it| it.gradient_norm())?;
        scalars_agree("the gradient norm", norms, self.tolerance)
    }
}
