//! The promises of the seam that are not about arithmetic.

use anetrain_ir::{
    BackwardPass, Batch, Error, Executable, GradientSum, Optimizer, ParamId, Program, Result, Slot,
    Weights,
};

use crate::cases::{shared_layers, token_rows};
use crate::compare::{Outcome, ensure, read_trained, trained};
use crate::optimizer::{adapted, kept_slots, model, update};
use crate::suite::Check;
use crate::{ADAMW, Case, Llama, Suite, read_slot};

impl Suite<'_> {
    /// Bad programs, weights, batches and slots get errors, and evaluation repeats bit for bit.
    pub fn evaluation_contract(&self) {
        let checks: &[(&str, Check<'_>)] = &[
            ("bad_programs", Self::refuses_bad_programs),
            ("failing_weights", Self::passes_on_failing_weights),
            ("bad_batches", Self::refuses_bad_batches),
            ("weight_slots", Self::has_only_weight_slots),
            ("written_token_rows", Self::uses_written_token_rows),
        ];
        self.each_check("evaluation contract", checks);
    }

    /// The gradient sum, bad batches and slots in training, and repeatable bits.
    pub fn training_contract(&self) {
        let checks: &[(&str, Check<'_>)] = &[
            ("sum_tied", |suite| suite.lends_its_gradients(&model())),
            ("sum_untied", |suite| suite.lends_its_gradients(&untied())),
            ("sum_shared", |suite| suite.lends_its_gradients(&shared_layers())),
            ("sum_adapted", |suite| suite.lends_its_gradients(&adapted())),
            ("sum_token_rows_tied", |suite| suite.lends_its_gradients(&token_rows(true))),
            ("sum_token_rows_untied", |suite| suite.lends_its_gradients(&token_rows(false))),
            ("failing_sum", Self::passes_on_a_failing_sum),
            ("bad_batches", Self::refuses_to_train_on_bad_batches),
            ("no_targets", Self::learns_nothing_without_targets),
            ("order_of_passes", Self::refuses_a_stray_backward_pass),
            ("missing_slots", Self::refuses_missing_slots),
            ("repeatable_bits", Self::repeats_bit_for_bit),
        ];
        self.each_check("training contract", checks);
    }

    /// A run that is rebuilt from its slots and saved state continues bit for bit.
    pub fn resumption(&self) {
        let checks: &[(&str, Check<'_>)] = &[
            ("exact_resume", |suite| suite.resumes_bit_for_bit(&model())),
            ("token_rows", |suite| suite.resumes_bit_for_bit(&token_rows(true))),
        ];
        self.each_check("resumption", checks);
    }

    pub(crate) fn load(
        &self,
        case: &Case,
        optimizer: Option<Optimizer>,
    ) -> Result<Box<dyn Executable>> {
        self.device.load(&case.program, &case.workload(optimizer), &case.weights)
    }

    fn refuses_bad_programs(&self) -> Outcome {
        let mut case = model();
        case.program.calls[1].params.pop();
        let refused = matches!(self.load(&case, None), Err(Error::Invalid(_)));
        ensure(refused, "a call with a parameter missing is not refused as invalid")
    }

    fn passes_on_failing_weights(&self) -> Outcome {
        let case = model();
        let error = self.device.load(&case.program, &case.workload(None), &Broken).err();
        ensure(error.is_some_and(Broken::caused), "an error from the weights is not passed on")
    }

    fn refuses_bad_batches(&self) -> Outcome {
        let case = model();
        let mut device = self.load(&case, None)?;
        let before = device.evaluate(&case.batch(3))?;
        for (fault, batch) in bad_batches(&case) {
            ensure(is_refusal(device.evaluate(&batch)), &format!("{fault} is not refused"))?;
        }
        ensure(device.evaluate(&without_targets(&case))? == 0.0, "no targets give a loss")?;
        ensure(device.evaluate(&case.batch(3))? == before, "the same batch gives another loss")
    }

    fn has_only_weight_slots(&self) -> Outcome {
        let case = model();
        let mut both = self.load_both(&case, &case.workload(None))?;
        let length = case.weights[0].len();
        refuses_slot(&mut *both[0], Slot::Gradient(ParamId(0)), length)?;
        refuses_slot(&mut *both[0], Slot::Weight(ParamId(0)), length - 1)?;
        refuses_slot(&mut *both[0], Slot::Weight(ParamId(case.weights.len())), length)?;
        for (index, weight) in crate::random_weights(&case.program, 9).iter().enumerate() {
            let slot = Slot::Weight(ParamId(index));
            both.iter_mut().try_for_each(|it| it.write(slot, weight))?;
            let error = crate::relative_error(&read_slot(&*both[0], &case.program, slot)?, weight);
            ensure(error <= self.tolerance, &format!("{slot:?} does not read back"))?;
        }
        self.losses_agree(&mut both, &case.batch(3))
    }

    /// The rows grow far past the rest of their table, which is then written too.
    fn uses_written_token_rows(&self) -> Outcome {
        let case = token_rows(false);
        let mut both = self.load_both(&case, &case.workload(None))?;
        let other = crate::random_weights(&case.program, 9);
        for (table, rows) in case.program.tables_with_rows() {
            let grown = other[rows.0].iter().map(|value| 5.0 * value).collect();
            for (id, values) in [(rows, &grown), (table, &other[table.0])] {
                both.iter_mut().try_for_each(|it| it.write(Slot::Weight(id), values))?;
                self.losses_agree(&mut both, &case.batch(3))?;
            }
        }
        Ok(())
    }

    fn passes_on_a_failing_sum(&self) -> Outcome {
        let case = model();
        let mut device = self.load(&case, Some(Optimizer::Sgd))?;
        let error = device.accumulate(&case.batch(3), 0.05, Some(&mut Broken)).err();
        ensure(error.is_some_and(Broken::caused), "an error from the sum is not passed on")?;
        let weights = read_trained(&*device, &case.program, Slot::Weight)?;
        ensure(weights == case.weights, "a failed pass changed the weights")
    }

    fn refuses_to_train_on_bad_batches(&self) -> Outcome {
        let case = model();
        let mut device = self.load(&case, Some(Optimizer::Sgd))?;
        bad_batches(&case).iter().try_for_each(|(fault, batch)| {
            let refused = is_refusal(device.accumulate(batch, 0.05, None));
            ensure(refused, &format!("{fault} is not refused"))
        })
    }

    fn learns_nothing_without_targets(&self) -> Outcome {
        let case = model();
        let mut device = self.load(&case, Some(Optimizer::Sgd))?;
        device.accumulate(&case.batch(3), 0.05, None)?;
        device.update(&update(1))?;
        let loss = device.accumulate(&without_targets(&case), 0.05, None)?;
        ensure(loss == 0.0, "a batch with no targets has a loss")?;
        ensure(device.gradient_norm()? == 0.0, "a batch with no targets has a gradient")
    }

    fn refuses_a_stray_backward_pass(&self) -> Outcome {
        let case = model();
        let mut device = self.load(&case, Some(Optimizer::Sgd))?;
        let (batch, weights) = (case.batch(3), vec![0.05; case.rows * case.seq]);
        type Interruption<'a> = &'a dyn Fn(&mut dyn Executable) -> Result<()>;
        let interruptions: [Interruption<'_>; 4] = [
            &|it| it.backward(&weights, None),
            &|it| it.score(&batch).map(drop),
            &|it| it.write(Slot::Weight(ParamId(0)), &case.weights[0]),
            &|it| it.update(&update(1)),
        ];
        for interrupt in interruptions {
            device.forward(&batch)?;
            ensure(is_refusal(device.backward(&weights[1..], None)), "too few weights are taken")?;
            interrupt(&mut *device)?;
            ensure(is_refusal(device.backward(&weights, None)), "a stale forward pass is used")?;
        }
        Ok(())
    }

    fn refuses_missing_slots(&self) -> Outcome {
        let case = adapted();
        let mut device = self.load(&case, Some(Optimizer::Sgd))?;
        let adapter = trained(&case.program).next().ok_or("the case trains nothing")?;
        let length = case.weights[adapter.0].len();
        refuses_slot(&mut *device, Slot::Gradient(ParamId(0)), case.weights[0].len())?;
        refuses_slot(&mut *device, Slot::State(adapter, "first_moment"), length)?;
        refuses_slot(&mut *device, Slot::Gradient(adapter), length + 1)
    }

    /// The second run also evaluates in mid-step, which must change nothing.
    fn repeats_bit_for_bit(&self) -> Outcome {
        let case = model();
        let run = |evaluates: bool| -> Outcome<Vec<Vec<f32>>> {
            let mut device = self.load(&case, Some(ADAMW))?;
            for step in 1..=3 {
                device.accumulate(&case.batch(step), 0.05, None)?;
                if evaluates {
                    device.evaluate(&case.batch(99))?;
                }
                device.update(&update(step))?;
            }
            read_trained(&*device, &case.program, Slot::Weight)
        };
        let first = run(false)?;
        ensure(first == run(false)?, "two equal runs end with different weights")?;
        ensure(first == run(true)?, "evaluating changes what training does")
    }

    fn resumes_bit_for_bit(&self, case: &Case) -> Outcome {
        let train = |device: &mut dyn Executable, steps: [u64; 2]| {
            steps.into_iter().try_for_each(|step| {
                device.accumulate(&case.batch(step), 0.05, None)?;
                device.update(&update(step))
            })
        };
        let mut original = self.load(case, Some(ADAMW))?;
        train(&mut *original, [1, 2])?;
        let mut resumed = self.load(case, Some(ADAMW))?;
        resumed.restore_state(b"the state of some other device")?;
        for id in trained(&case.program) {
            for slot in kept_slots(id) {
                resumed.write(slot, &read_slot(&*original, &case.program, slot)?)?;
            }
        }
        resumed.restore_state(&original.save_state())?;
        train(&mut *original, [3, 4])?;
        train(&mut *resumed, [3, 4])?;
        let weights = |device| read_trained(device, &case.program, Slot::Weight);
        ensure(weights(&*original)? == weights(&*resumed)?, "a resumed run ends with other weights")
    }
}

fn untied() -> Case {
    Case::new("untied", Llama::ODD.program())
}

fn is_refusal<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Input(_)))
}

fn refuses_slot(device: &mut dyn Executable, slot: Slot, length: usize) -> Outcome {
    let mut data = vec![0.0; length];
    let refused = is_refusal(device.read(slot, &mut data)) && is_refusal(device.write(slot, &data));
    ensure(refused, &format!("{slot:?} of {length} elements is not refused"))
}

pub(crate) fn without_targets(case: &Case) -> Batch {
    Batch { targets: vec![Batch::UNTRAINED; case.rows * case.seq], ..case.batch(3) }
}

fn bad_batches(case: &Case) -> Vec<(&'static str, Batch)> {
    let vocabulary = case.program.vocabulary() as u32;
    let spoiled = |spoil: &dyn Fn(&mut Batch)| {
        let mut batch = case.batch(3);
        spoil(&mut batch);
        batch
    };
    vec![
        ("an empty batch", Batch::default()),
        ("a target too many", spoiled(&|batch| batch.targets.push(0))),
        ("a token outside the vocabulary", spoiled(&|batch| batch.tokens[2] = vocabulary)),
        ("a target outside the vocabulary", spoiled(&|batch| batch.targets[2] = vocabulary)),
        ("a position that jumps", spoiled(&|batch| batch.positions[2] = 9)),
        ("a row that starts in mid-example", spoiled(&|batch| batch.positions[case.seq] = 1)),
    ]
}

/// A source of weights, and a sum, that always fails.
struct Broken;

impl Broken {
    const MESSAGE: &str = "broken on purpose";

    fn caused(error: Error) -> bool {
        error.to_string().contains(Self::MESSAGE)
    }
}

impl Weights for Broken {
    fn read(&self, _: ParamId, _: &mut [f32]) -> Result<()> {
        Err(Error::Device(Self::MESSAGE.into()))
    }
}

impl GradientSum for Broken {
    fn during(&mut self, _: &Program, pass: BackwardPass<'_, '_>) -> Result<()> {
        pass(&mut |_, _| ())?;
        Err(Error::Device(Self::MESSAGE.into()))
    }

    fn norm(&self) -> f64 {
        f64::NAN
    }
}
