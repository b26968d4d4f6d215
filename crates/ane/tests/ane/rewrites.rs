//! Each rewrite keeps the gradients, and the shape of the calls is chosen once for a run.

use std::sync::Arc;
use std::time::Duration;

use anetrain_ane::{Ane, AneOptions, Form};
use anetrain_ane_sim::{Fault, Faulty, Simulator};
use anetrain_ane_sys::{Chip, CompiledProgram, Driver, DriverInfo, Surface};
use anetrain_conformance::{ADAMW, Case, Llama};
use anetrain_ir::{Batch, Device, Executable, Heads, Reference};
use serde_json::{Value, json};

use crate::{assert_right_gradients, assert_same_gradients, recording_driver, strict};

const LAYER_KERNELS: [&str; 4] =
    ["attention_forward", "attention_backward", "mlp_forward", "mlp_backward"];

const GROUPED: Llama = Llama { layers: 1, heads: Heads::new(4, 2, 32), ..Llama::ALIGNED };

fn load(device: &dyn Device, case: &Case) -> Box<dyn Executable> {
    device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights).unwrap()
}

fn state_of(executable: &dyn Executable) -> Value {
    serde_json::from_slice(&executable.save_state()).unwrap()
}

/// Resumes a run that had chosen these rewrites for every layer, and this many rows a call.
fn resume_with(executable: &mut dyn Executable, sequences: usize, rewrites: &Value) {
    let by_kernel: Value = LAYER_KERNELS.map(|name| (name, rewrites.clone())).into_iter().collect();
    let mut state = state_of(executable);
    // For a short row, start-up has found the function that can be given attention's weights.
    let mut saved = state["shape"]["saved_weights"].as_object().unwrap().clone();
    saved.retain(|_, _| rewrites["saved_weights"] == true);
    saved.values_mut().for_each(|tiling| *tiling = rewrites.clone());
    state["shape"] = json!({"sequences": sequences, "rewrites": by_kernel, "saved_weights": saved});
    executable.restore_state(state.to_string().as_bytes()).unwrap();
}

#[test]
fn each_rewrite_changes_the_programs_and_keeps_the_gradients_of_packed_rows() {
    let adapted = Llama { lora: Some(3), width: 256, ..GROUPED };
    let cases = [
        (GROUPED, 2, json!({"query_block": 32})),
        (Llama::ODD, 2, json!({"query_block": 64, "head_block": 1})),
        (GROUPED, 1, json!({"query_block": 64, "shared_mask": true})),
        (GROUPED, 1, json!({"shared_mask": true})),
        (GROUPED, 2, json!({"head_block": 1})),
        (Llama::ODD, 2, json!({"saved_weights": true})),
        (GROUPED, 2, json!({"saved_weights": true, "query_block": 64, "head_block": 1})),
        (GROUPED, 2, json!({"rope_as_sum": true})),
        (Llama { head_norms: true, biases: true, ..GROUPED }, 1, json!({"rope_as_sum": true})),
        (GROUPED, 3, json!({"joined_products": true})),
        (adapted, 2, json!({"joined_products": true})),
        (adapted, 1, json!({"stacked_weights": 32})),
        (Llama::ODD, 2, json!({"stacked_weights": 1000})),
    ];
    for (llama, rows, rewrites) in cases {
        let case = Case::new("rewritten", llama.program()).shaped(rows, 90);
        let (driver, _, texts) = recording_driver();
        let options = AneOptions { strict: true, ..AneOptions::default() };
        let on_m4 = load(&Ane::new(Arc::new(driver.clone()), options.clone()), &case);
        let mut bare = load(&Ane::new(Arc::new(driver), options), &case);
        resume_with(&mut *bare, rows, &json!({"query_block": 1024}));
        let without = std::mem::take(&mut *texts.lock().unwrap());
        for mut executable in [on_m4, load(&strict(Chip::M1, Form::Fused), &case)] {
            resume_with(&mut *executable, rows, &rewrites);
            executable.accumulate(&case.batch(1), 1.0, None).unwrap();
            assert_right_gradients(&*executable, &case);
        }
        let with = texts.lock().unwrap();
        assert!(!without.ends_with(&with), "{rewrites} changed nothing");
    }
}

#[test]
fn a_row_of_many_tiles_runs_as_several_programs() {
    let case = Case::new("long", GROUPED.program()).shaped(1, 1280);
    let mut executable = load(&strict(Chip::M1, Form::Fused), &case);
    resume_with(&mut *executable, 1, &json!({"query_block": 32}));
    assert!(executable.placement().iter().any(|part| part.name == "attention_backward_fused_2"));
    executable.accumulate(&case.batch(1), 1.0, None).unwrap();
    assert_right_gradients(&*executable, &case);
}

#[test]
fn the_classifier_takes_only_as_many_columns_as_there_are_targets() {
    // The last shard has padding, which a call of another width must not see as numbers.
    let llama = Llama { vocabulary: 4200, layers: 1, tied: true, ..Llama::ODD };
    let case = Case { packed: false, ..Case::new("masked", llama.program()).shaped(2, 256) };
    let [mut actual, mut expected] =
        [&strict(Chip::M1, Form::Fused) as &dyn Device, &Reference].map(|it| load(it, &case));
    for one_in in [5, 1, 3, 2, 64] {
        let mut batch = case.batch(one_in as u64);
        let masked = batch.targets.iter_mut().enumerate().filter(|(at, _)| at % one_in != 0);
        masked.for_each(|(_, target)| *target = Batch::UNTRAINED);
        let [loss, right] =
            [&mut actual, &mut expected].map(|it| it.accumulate(&batch, 1.0, None).unwrap());
        assert!((loss / right - 1.0).abs() < 1e-3, "{loss} for {right}");
        assert_same_gradients(&*actual, &*expected, &case);
    }

    // A fault in the programs of full width no longer matters.
    let is_wide = |text: &str| text.contains("[1, 2112, 1, 512]");
    let driver = Faulty::new(Arc::new(Simulator::new(Chip::M4)), Fault::FailFrom(4)).only(is_wide);
    let mut executable = load(&Ane::new(Arc::new(driver), AneOptions::default()), &case);
    let mut batch = case.batch(1);
    batch.targets[100..].fill(Batch::UNTRAINED);
    executable.accumulate(&batch, 1.0, None).unwrap();
    assert!(executable.accumulate(&case.batch(1), 1.0, None).is_err());
}

/// A simulator that passes for hardware, so that start-up goes by the clock.
struct Hardware(Faulty);

impl Driver for Hardware {
    fn info(&self) -> DriverInfo {
        DriverInfo { simulated: false, ..self.0.info() }
    }

    fn load(
        &self,
        text: &str,
        blob: Option<&[u8]>,
    ) -> anetrain_ane_sys::Result<Box<dyn CompiledProgram>> {
        self.0.load(text, blob)
    }

    fn surface(&self, bytes: usize) -> anetrain_ane_sys::Result<Arc<dyn Surface>> {
        self.0.surface(bytes)
    }
}

#[test]
fn hardware_that_is_slow_on_the_estimated_shape_gets_another_and_a_resume_keeps_it() {
    // Scores of this size stay on the chip only in smaller tiles, so the candidates' attention differs.
    let llama = Llama { heads: Heads::new(12, 12, 64), ..Llama::ALIGNED };
    let case = Case::new("timed", llama.program()).shaped(4, 256);
    let simulated = strict(Chip::M4, Form::Fused);
    let plan = simulated.plan(&case.program, &case.workload(Some(ADAMW))).unwrap();
    let estimated: Vec<String> = plan.sources.into_iter().map(|(_, text)| text).collect();
    let driver =
        Faulty::new(Arc::new(Simulator::new(Chip::M4)), Fault::Slow(Duration::from_secs(1)))
            .only(move |text| text.contains("softmax(") && estimated.iter().any(|it| it == text));
    let options = AneOptions { strict: true, ..AneOptions::default() };
    let timed = load(&Ane::new(Arc::new(Hardware(driver)), options), &case);

    let mut resumed = load(&simulated, &case);
    assert_ne!(state_of(&*resumed)["shape"], state_of(&*timed)["shape"]);
    let attention = |executable: &dyn Executable| {
        let shape = &state_of(executable)["shape"];
        [&shape["sequences"], &shape["rewrites"]["attention_forward"]].map(Value::clone)
    };
    assert_ne!(attention(&*resumed), attention(&*timed));
    resumed.restore_state(&timed.save_state()).unwrap();
    assert_eq!(state_of(&*resumed)["shape"], state_of(&*timed)["shape"]);
    resumed.accumulate(&case.batch(1), 1.0, None).unwrap();
    assert_right_gradients(&*resumed, &case);
}

#[test]
fn a_state_that_has_no_shape_and_other_amaxes_still_resumes() {
    let case = Case::new("odd", Llama::ODD.program());
    let mut executable = load(&strict(Chip::M4, Form::Fused), &case);
    let state = json!({
        "ane_state_version": 1,
        "weight_grads_on_cpu": false,
        "histories": {"attention_forward": {"0": [1.0, 2.0]}, "mlp_forward": {"1": [1e9, 1e-9, 0.0, 5.0]}},
    });
    executable.restore_state(state.to_string().as_bytes()).unwrap();
    executable.accumulate(&case.batch(1), 1.0, None).unwrap();
    assert_right_gradients(&*executable, &case);
}
