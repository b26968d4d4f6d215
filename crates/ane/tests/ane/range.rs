//! Values that plain fp16 cannot hold.

use anetrain_ane::Form;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{Case, Layer, Llama, assemble, read_slot};
use anetrain_ir::{Slot, Update};

use crate::{accumulated, assert_right_gradients, strict};

/// The aligned model, with `change` applied to each parameter whose name contains `part`.
fn altered(part: &str, change: impl Fn(&mut [f32])) -> Case {
    let mut case = Case::new(part, Llama::ALIGNED.program());
    let chosen: Vec<_> =
        case.program.each_param().filter(|(_, param)| param.name.contains(part)).collect();
    assert!(!chosen.is_empty());
    chosen.into_iter().for_each(|(id, _)| change(&mut case.weights[id.0]));
    case
}

#[test]
fn a_residual_channel_far_beyond_fp16_keeps_its_gradients() {
    // The square of the first overflows fp16, and the second does by itself.
    for size in [300.0, 100_000.0] {
        let case = altered("embedding", |table| {
            // Like a pretrained model's, the outlier is in some tokens only.
            table.chunks_mut(Llama::ALIGNED.width).step_by(4).for_each(|row| row[5] = size);
        });
        for chip in [Chip::M1, Chip::M4] {
            assert_right_gradients(
                &*accumulated(&strict(chip, Form::Fused), &case).unwrap(),
                &case,
            );
        }
    }
}

#[test]
fn gradients_far_under_fp16_survive_flushed_subnormals() {
    let case = altered("classifier", |table| table.iter_mut().for_each(|x| *x *= 1e-4));
    assert_right_gradients(&*accumulated(&strict(Chip::M1, Form::Fused), &case).unwrap(), &case);
}

#[test]
fn a_batch_with_nothing_to_train_leaves_a_deep_models_gradients_as_they_were() {
    let mut case = Case::new("deep", Llama { layers: 30, ..Llama::ALIGNED }.program()).shaped(1, 4);
    // Large weights have low exponents, which zeros would add up from layer to layer.
    for (id, _) in case.program.each_param().filter(|(_, param)| param.name.contains("gain")) {
        case.weights[id.0][0] = 8.0;
    }
    let mut executable = accumulated(&strict(Chip::M4, Form::Fused), &case).unwrap();
    let (before, mut empty) = (executable.gradient_norm().unwrap(), case.batch(2));
    empty.targets.fill(anetrain_ir::Batch::UNTRAINED);
    assert_eq!(executable.accumulate(&empty, 1.0, None).unwrap(), 0.0);
    assert_eq!(executable.gradient_norm().unwrap(), before);
}

#[test]
fn gates_far_below_zero_shut_their_channels_in_every_form() {
    let mut case = altered("mlp.gate", |matrix| {
        matrix[..8 * Llama::ALIGNED.width].iter_mut().for_each(|x| *x = -20.0)
    });
    // A hidden state of one sign makes those gates about -1,000, beside a large `up`.
    for (id, param) in case.program.each_param() {
        match param.name.as_str() {
            "embedding" => case.weights[id.0].iter_mut().for_each(|x| *x += 4.0),
            name if name.contains("mlp.gain") => case.weights[id.0].fill(1.0),
            name if name.contains("mlp.up") => {
                case.weights[id.0][..8 * Llama::ALIGNED.width].fill(20.0)
            }
            _ => {}
        }
    }
    for form in [Form::Fused, Form::Plain] {
        assert_right_gradients(&*accumulated(&strict(Chip::M1, form), &case).unwrap(), &case);
    }
}

#[test]
fn small_additions_to_a_huge_channel_survive_until_a_later_layer_takes_it_away() {
    // Each addition is under half a step of fp16 at 20,000, and together they decide the logits.
    const WIDTH: usize = 32;
    let shift = Layer::new("shift", WIDTH, |x, params| {
        x + x.scale(0.0).add_bias(params.vector("bias", WIDTH))
    });
    let calls = (0..12).map(|index| (format!("shift{index}"), 0));
    let mut case = Case::new("outlier", assemble(64, false, vec![shift], calls));
    let biases = case.program.each_param().filter(|(_, param)| param.name.contains("bias"));
    for (index, (id, _)) in biases.enumerate() {
        case.weights[id.0].fill(0.0);
        case.weights[id.0][3] = match index {
            0 => 20_000.0,
            11 => -20_000.0,
            1..=8 => 4.0,
            _ => 0.0,
        };
    }
    case.weights[case.program.embedding.0].chunks_mut(WIDTH).for_each(|row| row[3] = 0.0);
    assert_right_gradients(&*accumulated(&strict(Chip::M4, Form::Fused), &case).unwrap(), &case);
}

#[test]
fn an_adapter_on_a_matrix_of_zeros_keeps_its_gradients() {
    let llama = Llama { lora: Some(3), width: 128, hidden: 160, ..Llama::ALIGNED };
    for name in ["layers.0.mlp.down", "layers.1.attention.v"] {
        let mut case = Case::new(name, llama.program());
        let (id, _) = case.program.each_param().find(|(_, param)| param.name == name).unwrap();
        case.weights[id.0].fill(0.0);
        assert_right_gradients(
            &*accumulated(&strict(Chip::M1, Form::Fused), &case).unwrap(),
            &case,
        );
    }
}

#[test]
fn weights_that_an_update_has_spoilt_are_never_handed_out() {
    let case = Case::new("diverging", Llama::ODD.program());
    let mut executable = accumulated(&strict(Chip::M4, Form::Fused), &case).unwrap();
    let update =
        Update { step: 1, learning_rate: f32::INFINITY, weight_decay: 0.0, gradient_scale: 1.0 };
    // The update itself runs beside the next forward pass.
    let stepped = executable.update(&update).and_then(|()| executable.evaluate(&case.batch(1)));
    assert!(stepped.unwrap_err().to_string().contains("no longer finite"));
    for (id, _) in case.program.each_param() {
        assert!(read_slot(&*executable, &case.program, Slot::Weight(id)).is_err());
    }
}
