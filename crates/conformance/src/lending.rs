//! What a device promises to the sum of gradients across machines.

use anetrain_ir::{
    Action, BackwardPass, GradientSum, Optimizer, PART_ROWS, ParamId, Program, Result, Schedule,
    Slot, Update,
};

use crate::compare::{Outcome, ensure, trained};
use crate::contract::without_targets;
use crate::optimizer::update;
use crate::{Case, Suite, read_slot};

/// Stands for a second machine with the same gradients. It works at once, in the smallest parts,
/// so a gradient that is lent too early ends up wrong.
#[derive(Default)]
struct Doubler {
    order: Vec<ParamId>,
    squares: f64,
}

impl GradientSum for Doubler {
    fn during(&mut self, program: &Program, pass: BackwardPass<'_, '_>) -> Result<()> {
        pass(&mut |id, mut loan| {
            self.order.push(id);
            let (rows, columns) = program.param(id).ty.dims(0);
            for row in (0..rows).step_by(PART_ROWS) {
                let mut part = vec![f32::NAN; PART_ROWS.min(rows - row) * columns];
                loan.read(row, &mut part);
                part.iter_mut().for_each(|value| *value *= 2.0);
                self.squares += part.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
                loan.write(row, &part);
            }
        })
    }

    fn norm(&self) -> f64 {
        self.squares.sqrt()
    }
}

impl Suite<'_> {
    pub(crate) fn lends_its_gradients(&self, case: &Case) -> Outcome {
        let program = &case.program;
        let load = || self.load(case, Some(Optimizer::Sgd));
        let (mut alone, mut summed) = (load()?, load()?);
        // A machine with no targets must take part too, whatever the last step left in its memory.
        for batches in [&[case.batch(3), case.batch(4)][..], &[without_targets(case)]] {
            let mut sum = Doubler::default();
            for (index, batch) in batches.iter().enumerate() {
                alone.accumulate(batch, 0.05, None)?;
                summed.accumulate(batch, 0.05, (index + 1 == batches.len()).then_some(&mut sum))?;
            }

            let steps =
                Schedule::training(program, anetrain_ir::Repeats::CheapOps).steps.into_iter();
            let order = steps.map(|step| step.action).filter(|it| matches!(it, Action::Finish(_)));
            let is_ordered = sum.order.iter().map(|&id| Action::Finish(id)).eq(order);
            ensure(is_ordered, "the gradients are not lent in the order of the schedule")?;
            sum.order.sort();
            let once_each = sum.order.iter().copied().eq(trained(program));
            ensure(once_each, "the gradient of each trained parameter is not lent once")?;
            for id in trained(program) {
                let once = read_slot(&*alone, program, Slot::Gradient(id))?;
                let twice = read_slot(&*summed, program, Slot::Gradient(id))?;
                let is_doubled = once.iter().map(|value| 2.0 * value).eq(twice);
                ensure(is_doubled, &format!("{} does not hold its sum", program.param(id).name))?;
            }
            let error = (summed.gradient_norm()? - sum.norm()).abs();
            ensure(error <= 1e-5 * sum.norm(), "the norm is not that of the sums")?;
            let standstill = Update { learning_rate: 0.0, ..update(1) };
            alone.update(&standstill)?;
            summed.update(&standstill)?;
        }
        Ok(())
    }
}
