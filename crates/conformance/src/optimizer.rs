//! Optimizer steps, and the slots that they read and write.

use anetrain_ir::{Executable, Optimizer, ParamId, Slot, Update};

use crate::cases::token_rows;
use crate::compare::{
    Outcome, ensure, on_both, read_trained, scalars_agree, slots_agree, trained, trained_agree,
    within,
};
use crate::family_cases::hybrid;
use crate::random::{generator, uniform};
use crate::suite::Check;
use crate::{ADAMW, Case, F32_TOLERANCE, Llama, Suite, random_weights, read_slot, relative_error};

const MUON: Optimizer = Optimizer::Muon { momentum: 0.9, betas: [0.8, 0.95], epsilon: 0.02 };

/// A model with matrices, which decay, and vectors, which do not.
pub(crate) fn model() -> Case {
    Case::new("model", Llama { biases: true, tied: true, ..Llama::ODD }.program())
}

pub(crate) fn adapted() -> Case {
    Case::new("adapted", Llama { lora: Some(2), layers: 1, ..Llama::ODD }.program())
}

pub(crate) fn update(step: u64) -> Update {
    Update { step, learning_rate: 0.03, weight_decay: 0.2, gradient_scale: 0.7 }
}

/// What a checkpoint holds for a parameter that [`ADAMW`] trains.
pub(crate) fn kept_slots(id: ParamId) -> impl Iterator<Item = Slot> {
    ADAMW.state_names().iter().map(move |name| Slot::State(id, name)).chain([Slot::Weight(id)])
}

impl Suite<'_> {
    /// Each optimizer, from given gradients and from the device's own, and reads and writes of slots.
    pub fn optimizer(&self) {
        let checks: &[(&str, Check<'_>)] = &[
            ("sgd_formula", |suite| suite.follows_formula(model(), Optimizer::Sgd)),
            ("adamw_formula", |suite| suite.follows_formula(model(), ADAMW)),
            ("muon_formula", |suite| suite.follows_formula(model(), MUON)),
            ("muon_formula_with_taps", |suite| suite.follows_formula(hybrid(), MUON)),
            ("muon_formula_with_token_rows", |suite| suite.follows_formula(token_rows(true), MUON)),
            ("sgd_training", |suite| suite.trains(&model(), Optimizer::Sgd)),
            ("adamw_training", |suite| suite.trains(&model(), ADAMW)),
            ("adapter_training", |suite| suite.trains(&adapted(), ADAMW)),
            ("token_rows_tied", |suite| suite.trains(&token_rows(true), ADAMW)),
            ("token_rows_untied", |suite| suite.trains(&token_rows(false), Optimizer::Sgd)),
            ("slots_round_trip", Self::slots_round_trip),
            ("written_weights_are_used", Self::written_weights_are_used),
            ("written_gradients_are_added_to", Self::written_gradients_are_added_to),
        ];
        self.each_check("optimizer", checks);
    }

    /// Every device keeps the state of a trained parameter in f32, so given the same gradients it
    /// is held to f32's tolerance.
    fn follows_formula(&self, case: Case, optimizer: Optimizer) -> Outcome {
        let mut rng = generator(7);
        let mut both = self.load_both(&case, &case.workload(Some(optimizer)))?;
        for step in 1..=3 {
            for id in trained(&case.program) {
                let gradient = uniform(&mut rng, case.weights[id.0].len(), 0.0, 0.3);
                on_both(&mut both, |it| it.write(Slot::Gradient(id), &gradient))?;
            }
            let norms = on_both(&mut both, |it| it.gradient_norm())?;
            scalars_agree("the gradient norm", norms, F32_TOLERANCE)?;
            on_both(&mut both, |it| it.update(&update(step)))?;
        }
        changes_agree(&case, &both, F32_TOLERANCE)?;
        for id in trained(&case.program) {
            for name in case.program.optimizer_of(id, optimizer).state_names() {
                let read =
                    |it: &mut dyn Executable| read_slot(it, &case.program, Slot::State(id, name));
                let [actual, expected] = on_both(&mut both, read)?;
                let what = format!("the {name} of {}", case.program.param(id).name);
                within(&what, relative_error(&actual, &expected), F32_TOLERANCE)?;
            }
        }
        let gradients = read_trained(&*both[0], &case.program, Slot::Gradient)?.concat();
        ensure(gradients.iter().all(|&x| x == 0.0), "gradients are not zero after an update")?;
        ensure(both[0].gradient_norm()? == 0.0, "the gradient norm is not zero after an update")?;
        self.losses_agree(&mut both, &case.batch(3))
    }

    fn trains(&self, case: &Case, optimizer: Optimizer) -> Outcome {
        let mut both = self.load_both(case, &case.workload(Some(optimizer)))?;
        for step in 1..=3 {
            let batch = case.batch(10 * step);
            let weight = 1.0 / batch.trained_tokens() as f32;
            let losses = on_both(&mut both, |it| it.accumulate(&batch, weight, None))?;
            scalars_agree(&format!("the loss of step {step}"), losses, self.tolerance)?;
            on_both(&mut both, |it| it.update(&update(step)))?;
        }
        changes_agree(case, &both, self.tolerance)?;
        for (id, param) in case.program.each_param().filter(|(_, param)| !param.trainable) {
            let mut weight = read_slot(&*both[0], &case.program, Slot::Weight(id))?;
            let mut first = case.weights[id.0].clone();
            for (_, rows) in case.program.tables_with_rows().filter(|&(table, _)| table == id) {
                // Only the other rows of a table are frozen.
                case.program.place_token_rows(&case.weights[rows.0], &mut weight);
                case.program.place_token_rows(&case.weights[rows.0], &mut first);
            }
            // Rounding to fp16 moves a value by 2⁻¹¹ at most; decay would have moved it by 2%.
            let what = format!("frozen {}", param.name);
            within(&what, relative_error(&weight, &first), self.tolerance.min(5e-4))?;
        }
        self.losses_agree(&mut both, &case.batch(3))
    }

    fn slots_round_trip(&self) -> Outcome {
        let (case, mut rng) = (model(), generator(8));
        let mut device =
            self.device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights)?;
        let mut written = Vec::new();
        for id in trained(&case.program) {
            for slot in kept_slots(id).chain([Slot::Gradient(id)]) {
                let given = &case.weights[id.0];
                let first =
                    if slot == Slot::Weight(id) { given.clone() } else { vec![0.0; given.len()] };
                let starts_right = read_slot(&*device, &case.program, slot)? == first;
                ensure(starts_right, &format!("{slot:?} starts with the wrong values"))?;
                let data = uniform(&mut rng, given.len(), 0.5, 0.5);
                device.write(slot, &data)?;
                written.push((slot, data));
            }
        }
        written.iter().try_for_each(|(slot, data)| {
            let kept = read_slot(&*device, &case.program, *slot)? == *data;
            ensure(kept, &format!("{slot:?} does not read back as it was written"))
        })
    }

    /// Both passes must see a write, of a trained or a frozen weight, through any packed copy.
    fn written_weights_are_used(&self) -> Outcome {
        for case in [model(), adapted(), token_rows(true), token_rows(false)] {
            let mut both = self.load_both(&case, &case.workload(Some(Optimizer::Sgd)))?;
            let batch = case.batch(3);
            on_both(&mut both, |it| it.accumulate(&batch, 0.05, None))?;
            on_both(&mut both, |it| it.update(&update(1)))?;
            for (index, weight) in random_weights(&case.program, 9).iter().enumerate() {
                on_both(&mut both, |it| it.write(Slot::Weight(ParamId(index)), weight))?;
            }
            self.losses_agree(&mut both, &batch)?;
            on_both(&mut both, |it| it.accumulate(&batch, 0.05, None))?;
            slots_agree("gradient", &case.program, &both, Slot::Gradient, self.tolerance)?;
        }
        Ok(())
    }

    /// A device that skips zeroing, by overwriting on the first pass of a step, must notice a write.
    fn written_gradients_are_added_to(&self) -> Outcome {
        let (case, mut rng) = (model(), generator(9));
        let mut both = self.load_both(&case, &case.workload(Some(Optimizer::Sgd)))?;
        for id in trained(&case.program).step_by(2) {
            let gradient = uniform(&mut rng, case.weights[id.0].len(), 0.0, 0.05);
            on_both(&mut both, |it| it.write(Slot::Gradient(id), &gradient))?;
        }
        on_both(&mut both, |it| it.accumulate(&case.batch(3), 0.05, None))?;
        slots_agree("gradient", &case.program, &both, Slot::Gradient, self.tolerance)
    }
}

/// Compares how far the weights have moved, since the weights themselves would hide an error.
fn changes_agree(case: &Case, both: &[Box<dyn Executable>; 2], tolerance: f64) -> Outcome {
    let changes = |executable: &dyn Executable| -> Outcome<Vec<Vec<f32>>> {
        let mut weights = read_trained(executable, &case.program, Slot::Weight)?;
        for (weight, id) in weights.iter_mut().zip(trained(&case.program)) {
            weight.iter_mut().zip(&case.weights[id.0]).for_each(|(now, first)| *now -= first);
        }
        Ok(weights)
    };
    trained_agree("change", &case.program, [&changes(&*both[0])?, &changes(&*both[1])?], tolerance)
}
