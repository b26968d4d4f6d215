//! What a device promises to the sum of gradients across machines.

use anetrain_ir::{
    GradientSum, Lend, Optimizer, PART_ROWS, ParamId, Program, Result, Slot, Stage, Unfinished,
};

use crate::compare::{Outcome, ensure, trained};
use crate::contract::without_targets;
use crate::{Case, Suite, read_slot};

/// Stands for a second machine with the same gradients. It works at once, in the smallest parts,
/// so a gradient that is lent too early ends up wrong.
#[derive(Default)]
struct Doubler {
    order: Vec<ParamId>,
    squares: f64,
}

impl GradientSum for Doubler {
    fn during<'device>(
        &mut self,
        program: &Program,
        pass: &mut dyn FnMut(Lend<'_, 'device>) -> Result<()>,
    ) -> Result<()> {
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
        // A machine whose batch has no targets must still take part in the sum.
        for batch in [case.batch(3), without_targets(case)] {
            let load = || self.load(case, Some(Optimizer::Sgd));
            let (mut alone, mut summed, mut sum) = (load()?, load()?, Doubler::default());
            alone.accumulate(&batch, 0.05, None)?;
            summed.accumulate(&batch, 0.05, Some(&mut sum))?;

            let order = Unfinished::new(program).finish(Stage::Embedding);
            ensure(sum.order == order, "the gradients are not lent in the order of every device")?;
            for id in trained(program) {
                let once = read_slot(&*alone, program, Slot::Gradient(id))?;
                let twice = read_slot(&*summed, program, Slot::Gradient(id))?;
                let is_doubled = once.iter().map(|value| 2.0 * value).eq(twice);
                ensure(is_doubled, &format!("{} does not hold its sum", program.param(id).name))?;
            }
            let error = (summed.gradient_norm()? - sum.norm()).abs();
            ensure(error <= 1e-5 * sum.norm(), "the norm is not that of the sums")?;
        }
        Ok(())
    }
}
