//! Windows and the delta rule on rows of many tiles and chunks. The conformance cases have shorter ones.

use anetrain_ane::Form;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{ADAMW, Case, delta_rule, windowed};
use anetrain_ir::{DeltaHeads, Device, Plan};
use serde_json::{Value, json};

use crate::{assert_right_gradients, strict};

const HEADS: DeltaHeads = DeltaHeads { key: 1, value: 2, key_size: 8, value_size: 8 };

#[test]
fn a_window_keeps_its_gradients_in_blocks_that_are_shorter_and_longer_than_it() {
    for (window, packed) in [(2, false), (20, true), (33, false), (75, true), (75, false)] {
        let case = Case { packed, ..windowed("window", window).shaped(2, 200) };
        let device = strict(Chip::M1, Form::Fused);
        let mut executable =
            device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights).unwrap();
        let mut state: Value = serde_json::from_slice(&executable.save_state()).unwrap();
        let blocks = json!({"query_block": 32});
        state["shape"] = json!({"sequences": 2, "rewrites": {"window_forward": blocks, "window_backward": blocks}});
        executable.restore_state(state.to_string().as_bytes()).unwrap();
        executable.accumulate(&case.batch(1), 1.0, None).unwrap();
        assert_right_gradients(&*executable, &case);
    }
}

#[test]
fn a_scan_over_many_chunks_runs_as_several_programs() {
    let case = delta_rule("scan", HEADS, -6.0).shaped(1, 4200);
    let device = strict(Chip::M1, Form::Fused);
    let mut executable =
        device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights).unwrap();
    assert!(executable.placement().iter().any(|part| part.name == "scan_backward_fused_3"));
    executable.accumulate(&case.batch(1), 1.0, None).unwrap();
    assert_right_gradients(&*executable, &case);
}

fn plans_of_a_row_and_of_one_twice_as_long(case: &Case) -> [Plan; 2] {
    [8192, 16_384].map(|seq| {
        let workload = case.clone().shaped(1, seq).workload(Some(ADAMW));
        strict(Chip::M1, Form::Fused).plan(&case.program, &workload).unwrap()
    })
}

#[test]
fn a_window_takes_work_that_is_linear_in_the_row() {
    let plans = plans_of_a_row_and_of_one_twice_as_long(&windowed("window", 100));
    let [short, long] = plans.map(|plan| plan.estimate.unwrap().engine_ms);
    assert!(long < 2.2 * short, "{short} to {long}");
}

#[test]
fn a_scan_takes_memory_that_is_linear_in_the_row() {
    let plans = plans_of_a_row_and_of_one_twice_as_long(&delta_rule("scan", HEADS, -3.0));
    let [short, long] =
        plans.map(|plan| plan.memory.iter().map(|(_, bytes)| *bytes as f64).sum::<f64>());
    assert!(long < 2.2 * short, "{short} to {long}");
}
