//! Two simulated Neural Engines as ranks, with channels in place of MPI.

use std::sync::{Arc, mpsc};
use std::thread;

use anetrain_ane::{Ane, AneOptions};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{ADAMW, Case, FP16_TOLERANCE, Llama, read_slot, relative_error};
use anetrain_ir::{Batch, Device, Reference, Slot};
use anetrain_mpi::Buckets;

/// The embedding of this token is zero, so the norm multiplies its gradient by `1 / √ε`, over 300.
/// Scales that suit the other tokens then put that gradient beyond fp16.
const RARE: u32 = 0;

fn two_ranks() -> [Buckets; 2] {
    let [(to_first, first), (to_second, second)] = [(); 2].map(|()| mpsc::channel::<Vec<f32>>());
    [(to_second, first), (to_first, second)].map(|(other, inbox)| {
        Buckets::new(move |values| {
            other.send(values.to_vec()).unwrap();
            values.iter_mut().zip(inbox.recv().unwrap()).for_each(|(sum, theirs)| *sum += theirs);
            Ok(())
        })
    })
}

/// Two micro-batches, of which only the last is summed. Returns the summed gradients, and how
/// many of its calls the engine repeated in the last.
fn rank(chip: Chip, case: &Case, batches: &[Batch; 2], mut sum: Buckets) -> (Vec<Vec<f32>>, usize) {
    let engine = Simulator::new(chip);
    let device =
        Ane::new(Arc::new(engine.clone()), AneOptions { strict: true, ..Default::default() });
    let mut model = device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights).unwrap();
    model.accumulate(&batches[0], 1.0, None).unwrap();

    let before = engine.counters().evaluations;
    model.accumulate(&batches[1], 1.0, Some(&mut sum)).unwrap();
    let planned = model.placement().into_iter().filter(|part| part.unit == "ane");
    let needed: usize = planned.map(|part| part.calls).sum();
    let repeated = engine.counters().evaluations - before - needed;

    let gradient = |(id, _)| read_slot(&*model, &case.program, Slot::Gradient(id)).unwrap();
    (case.program.each_param().map(gradient).collect(), repeated)
}

#[test]
fn an_overflow_on_one_rank_is_redone_there_and_never_reaches_the_sum() {
    let mut case = Case::new("overflow", Llama::ALIGNED.program());
    case.weights[case.program.embedding.0][..Llama::ALIGNED.width].fill(0.0);
    let mut batches = [[1, 2], [3, 4]].map(|seeds| seeds.map(|seed| case.batch(seed)));
    let tokens = batches.as_flattened_mut().iter_mut().flat_map(|batch| &mut batch.tokens);
    tokens.for_each(|token| *token = (*token).max(RARE + 1));
    batches[1][1].tokens[0] = RARE;

    let workload = case.workload(Some(ADAMW));
    let mut expected = Reference.load(&case.program, &workload, &case.weights).unwrap();
    for batch in batches.as_flattened() {
        expected.accumulate(batch, 1.0, None).unwrap();
    }

    for chip in [Chip::M1, Chip::M4] {
        let [first, second] = two_ranks();
        let (calm, overflowing) = thread::scope(|scope| {
            let overflowing = scope.spawn(|| rank(chip, &case, &batches[1], second));
            (rank(chip, &case, &batches[0], first), overflowing.join().unwrap())
        });
        assert!(calm.1 == 0 && overflowing.1 > 0, "repeats: {} and {}", calm.1, overflowing.1);
        assert!(calm.0 == overflowing.0, "the ranks hold different sums");
        for (id, param) in case.program.each_param() {
            let expected = read_slot(&*expected, &case.program, Slot::Gradient(id)).unwrap();
            let error = relative_error(&calm.0[id.0], &expected);
            assert!(error < FP16_TOLERANCE, "{} is off by {error} on {chip:?}", param.name);
        }
    }
}
