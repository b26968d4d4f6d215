//! Token rows in a table of several shards, and rows that outgrow their table's scale.

use anetrain_ane::Form;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{ADAMW, Case, Llama, read_slot, with_token_rows};
use anetrain_ir::{Affine, Batch, Device, Executable, Float, Reference, Slot, Storage};

use crate::{accumulated, assert_right_gradients, strict};

const ADAPTED: Llama = Llama { lora: Some(2), layers: 1, tied: true, ..Llama::ODD };

#[test]
fn rows_in_every_shard_of_a_large_vocabulary_get_their_gradients() {
    let program = Llama { vocabulary: 40_000, ..ADAPTED }.program();
    let Batch { tokens, targets, .. } = Case::new("", program.clone()).batch(1);
    let mut ids: Vec<u32> = [tokens, targets].concat().into_iter().step_by(2).collect();
    ids.extend([0, 39_999]);
    ids.retain(|&id| id != Batch::UNTRAINED);
    ids.sort_unstable();
    ids.dedup();
    let case = Case::new("sharded", with_token_rows(program, ids));
    assert_right_gradients(&*accumulated(&strict(Chip::M1, Form::Fused), &case).unwrap(), &case);
}

#[test]
fn the_shards_of_a_quantised_table_take_turns_in_two_surfaces() {
    let program = Llama { vocabulary: 40_001, width: 32, ..ADAPTED }.program();
    let mut case = Case::new("rotating", with_token_rows(program, vec![0, 20_000, 40_000]));
    let workload = case.workload(Some(ADAMW));
    let device = strict(Chip::M1, Form::Fused);
    let halves = |case: &Case| {
        let memory = device.plan(&case.program, &workload).unwrap().memory;
        memory.into_iter().find(|(purpose, _)| *purpose == "fp16 weights").unwrap().1
    };
    let (resident, table) = (halves(&case), case.program.embedding.0);
    case.program.params[table].storage =
        Storage::Affine(Affine { bits: 4, group: 32, float: Float::F16 });
    assert!(2 * halves(&case) < resident);
    assert_right_gradients(&*accumulated(&device, &case).unwrap(), &case);
}

#[test]
fn rows_that_outgrow_their_table_and_come_back_leave_it_as_it_was() {
    let mut case = Case::new("growing", with_token_rows(ADAPTED.program(), vec![4, 9]));
    let (table, rows) = case.program.tables_with_rows().next().unwrap();
    // So small a table puts the rows far beyond fp16 at its own scale.
    case.weights[table.0].iter_mut().for_each(|value| *value *= 1e-6);
    let large = case.weights[rows.0].clone();
    case.weights[rows.0].iter_mut().for_each(|value| *value *= 1e-6);

    let load = |device: &dyn Device| {
        device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights).unwrap()
    };
    let (mut engine, mut reference) = (load(&strict(Chip::M4, Form::Fused)), load(&Reference));
    let read = |from: &dyn Executable| read_slot(from, &case.program, Slot::Weight(table)).unwrap();
    let first = read(&*engine);
    let [actual, expected] = [&mut engine, &mut reference].map(|executable| {
        executable.write(Slot::Weight(rows), &large).unwrap();
        executable.evaluate(&case.batch(1)).unwrap()
    });
    assert!((actual / expected - 1.0).abs() < 1e-3, "{actual} for {expected}");
    engine.write(Slot::Weight(rows), &case.weights[rows.0]).unwrap();
    assert_eq!(read(&*engine), first);
}
