//! The IR and the MIL of a few small models, so that a change to either is seen and reviewed.
//! `INSTA_UPDATE=always` rewrites the files in `snapshots/`.

use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions, Form, core_ml_module};
use anetrain_conformance::{ADAMW, Case, Llama, cases};
use anetrain_ir::{Device, Workload};
use insta::assert_snapshot;

use crate::recording_driver;

const PLAIN: Llama = Llama { layers: 1, tied: true, ..Llama::ALIGNED };
const ADAPTED: Llama = Llama { lora: Some(3), biases: true, head_norms: true, ..Llama::ODD };

fn models() -> [Case; 3] {
    let int8 = cases().into_iter().find(|case| case.name == "fake_quant_product").unwrap();
    [Case::new("plain", PLAIN.program()), Case::new("adapted", ADAPTED.program()), int8]
}

/// The text of each program that `load` compiles.
fn compiled(form: Form, load: impl FnOnce(&Ane)) -> Vec<String> {
    let (driver, _, texts) = recording_driver();
    load(&Ane::new(Arc::new(driver), AneOptions { form, strict: true, ..AneOptions::default() }));
    texts.lock().unwrap().clone()
}

fn loading(case: &Case, workload: Workload) -> impl FnOnce(&Ane) {
    move |device| drop(device.load(&case.program, &workload, &case.weights).unwrap())
}

#[test]
fn the_ir_of_both_passes_is_as_recorded() {
    for Case { name, program, .. } in models() {
        let mut text = program.to_string();
        for derivative in program.derivatives(anetrain_ir::Repeats::CheapOps) {
            text += &format!("\n{}\n{}", derivative.forward, derivative.backward);
        }
        assert_snapshot!(format!("ir_{name}"), text);
    }
}

#[test]
fn the_mil_of_a_training_step_is_as_recorded() {
    let case = Case::new("plain", PLAIN.program()).shaped(1, 32);
    let texts = compiled(Form::Fused, loading(&case, case.workload(Some(ADAMW))));
    assert_snapshot!("mil_training", texts.join("\n"));
}

/// The texts would run to megabytes. `anetrain plan --emit` shows what a changed checksum means.
#[test]
fn the_checksums_of_all_other_mil_are_as_recorded() {
    let mut table = String::new();
    for case in &models() {
        let Case { name, program, weights, .. } = case;
        let training = case.workload(Some(ADAMW));
        let recomputing = Workload { recompute: true, ..training };
        let decoding = |device: &Ane| drop(device.load_decoder(program, 40, weights).unwrap());
        let core_ml = core_ml_module(program, weights, &[1, 2, 3, 4]).unwrap();
        for (work, texts) in [
            ("training", compiled(Form::Fused, loading(case, training))),
            ("training, plain", compiled(Form::Plain, loading(case, training))),
            ("training, packed", compiled(Form::Packed, loading(case, training))),
            ("recomputing", compiled(Form::Fused, loading(case, recomputing))),
            ("evaluation", compiled(Form::Fused, loading(case, case.workload(None)))),
            ("decoding", compiled(Form::Fused, decoding)),
            ("decoding, plain", compiled(Form::Plain, decoding)),
            ("Core ML", vec![core_ml.program.to_string()]),
        ] {
            let (programs, text) = (texts.len(), texts.concat());
            let (lines, checksum) = (text.lines().count(), crc32c::crc32c(text.as_bytes()));
            table +=
                &format!("{name}, {work}: {programs} programs, {lines} lines, {checksum:08x}\n");
        }
    }
    assert_snapshot!("mil_checksums", table);
}
