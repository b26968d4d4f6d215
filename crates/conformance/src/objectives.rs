//! What distillation and dropout ask of a device that trains.

use anetrain_ir::{Batch, Dropout, Optimizer, Program, Skip, Slot, TopK, Workload};

use crate::cases::{VOCABULARY, WIDTH, token_rows};
use crate::compare::{
    Outcome, ensure, loss_error, on_both, read_trained, scalars_agree, slots_agree, within,
};
use crate::optimizer::model;
use crate::random::{generator, uniform};
use crate::suite::Check;
use crate::{Case, Layer, Suite, assemble, relative_error};

/// Two calls of a layer with two adapters on one input, each behind a mask.
fn masked() -> Case {
    let layer = Layer::new("adapted", WIDTH, |x, p| {
        let gain = p.vector("gain", WIDTH);
        let factors = ["first", "second"].map(|name| {
            [p.matrix(&format!("{name}_a"), 3, WIDTH), p.matrix(&format!("{name}_b"), WIDTH, 3)]
        });
        let normed = x.rms_norm(gain, 1e-5);
        factors
            .into_iter()
            .fold(x, |sum, [a, b]| sum + (normed * p.skipped(WIDTH)).linear(a).linear(b))
    });
    let calls = ["first", "last"].map(|name| (name.into(), 0));
    let mut program = assemble(VOCABULARY, false, vec![layer], calls);
    program.calls.iter_mut().for_each(|call| call.skips = vec![Skip::Mask { width: WIDTH }; 2]);
    Case::new("masked", program)
}

fn capped() -> Case {
    Case::new("capped", Program { logit_cap: Some(3.0), ..model().program })
}

fn narrowed(scores: &[f64]) -> Vec<f32> {
    scores.iter().map(|&score| score as f32).collect()
}

impl Suite<'_> {
    /// Several choices for each token, each token's likeliest ids, and dropout's masks.
    pub fn objectives(&self) {
        let checks: &[(&str, Check<'_>)] = &[
            ("choices", |suite| suite.weighs_choices(&model())),
            ("choices_with_a_cap", |suite| suite.weighs_choices(&capped())),
            ("choices_with_token_rows", |suite| suite.weighs_choices(&token_rows(false))),
            ("likeliest", |suite| suite.finds_likeliest(&model())),
            ("likeliest_with_a_cap", |suite| suite.finds_likeliest(&capped())),
            ("dropout", |suite| suite.drops_out(false)),
            ("dropout_recomputed", |suite| suite.drops_out(true)),
        ];
        self.each_check("objectives", checks);
    }

    fn weighs_choices(&self, case: &Case) -> Outcome {
        const COUNT: usize = 5;
        let mut both = self.load_both(case, &case.workload(Some(Optimizer::Sgd)))?;
        let (batch, vocabulary) = (case.batch(3), case.program.vocabulary());
        let choice =
            |at: usize| ((at / COUNT * 3 + at % COUNT * (vocabulary / COUNT)) % vocabulary) as u32;
        let choices: Vec<u32> = (0..batch.tokens.len() * COUNT).map(choice).collect();
        let scored = on_both(&mut both, |it| it.score_choices(&batch, &choices).map(narrowed))?;
        let forwarded =
            on_both(&mut both, |it| it.forward_choices(&batch, &choices).map(narrowed))?;
        for [actual, expected] in [scored, forwarded] {
            within("the scores of choices", loss_error(&actual, &expected), self.tolerance)?;
        }
        let weights = uniform(&mut generator(4), choices.len(), 0.003, 0.01);
        on_both(&mut both, |it| it.backward(&weights, None))?;
        slots_agree("gradient", &case.program, &both, Slot::Gradient, self.tolerance)?;
        self.losses_agree(&mut both, &batch)
    }

    /// Ids that are nearly as likely may swap places, so the device's own are scored on the reference.
    fn finds_likeliest(&self, case: &Case) -> Outcome {
        let mut both = self.load_both(case, &case.workload(None))?;
        let (batch, wanted) =
            (case.batch(3), TopK { count: 4, among: case.program.vocabulary() - 7 });
        let [actual, expected] = on_both(&mut both, |it| it.likeliest(&batch, wanted))?;
        ensure(actual.len() == expected.len(), "a token has the wrong number of ids")?;
        ensure(actual.iter().all(|it| (it.0 as usize) < wanted.among), "an id is not allowed")?;
        let mut ids = actual.chunks(wanted.count).map(|own| own.iter().map(|it| it.0).collect());
        let of_token = |&target: &u32| match target {
            Batch::UNTRAINED => vec![0; wanted.count],
            _ => ids.next().unwrap_or_default(),
        };
        let choices: Vec<u32> = batch.targets.iter().flat_map(of_token).collect();
        let scores = both[1].score_choices(&batch, &choices)?.iter().filter(|&&score| score != 0.0);
        let of_own_ids: Vec<f32> = scores.map(|score| score.exp() as f32).collect();
        let [actual, expected] =
            [actual, expected].map(|all| all.iter().map(|it| it.1).collect::<Vec<_>>());
        within("the probabilities", relative_error(&actual, &expected), self.tolerance)?;
        within(
            "the ids' true probabilities",
            relative_error(&of_own_ids, &expected),
            self.tolerance,
        )
    }

    fn drops_out(&self, recompute: bool) -> Outcome {
        let case = masked();
        let workload = Workload { recompute, ..case.workload(Some(Optimizer::Sgd)) };
        let (mut both, batch) = (self.load_both(&case, &workload)?, case.batch(3));
        let whole = both[1].evaluate(&batch)?;
        let mut seen = vec![whole];
        for (key, first_token) in [(1, 0), (2, 0), (2, 77)] {
            both.iter_mut().for_each(|it| it.set_dropout(Dropout { rate: 0.3, key, first_token }));
            let losses = on_both(&mut both, |it| it.accumulate(&batch, 0.05, None))?;
            scalars_agree("the loss with dropout", losses, self.tolerance)?;
            slots_agree("gradient", &case.program, &both, Slot::Gradient, self.tolerance)?;
            ensure(!seen.contains(&losses[1]), "two passes had the same masks")?;
            seen.push(losses[1]);
        }
        let gradients = read_trained(&*both[0], &case.program, Slot::Gradient)?;
        ensure(gradients.concat().iter().any(|&x| x != 0.0), "no gradient passed the masks")?;
        ensure(both[1].evaluate(&batch)? == whole, "a score dropped something")?;
        self.losses_agree(&mut both, &batch)
    }
}
