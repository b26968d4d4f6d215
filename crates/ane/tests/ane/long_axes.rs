//! Sizes beyond what one op takes on an M1.

use anetrain_ane::Form;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{ADAMW, Case, FP16_TOLERANCE, Llama, random_tokens, relative_error};
use anetrain_ir::{Device, Heads, Workload};

use crate::deployment::{expected_logits, logits};
use crate::{accumulated, assert_right_gradients, strict};

#[test]
fn a_hidden_size_beyond_the_longest_axis_trains_and_generates_on_the_engine() {
    let wide = Llama { hidden: 16_500, layers: 1, ..Llama::ODD };
    for llama in [wide, Llama { lora: Some(2), ..wide }] {
        let case = Case::new("wide", llama.program()).shaped(1, 5);
        let device = strict(Chip::M1, Form::Fused);
        assert_right_gradients(&*accumulated(&device, &case).unwrap(), &case);

        let tokens = random_tokens(5, case.program.vocabulary(), 2);
        let mut decoder = device.load_decoder(&case.program, 8, &case.weights).unwrap();
        let error = relative_error(
            &logits(&mut *decoder, &case, &tokens),
            &expected_logits(&case, &tokens),
        );
        assert!(error < FP16_TOLERANCE, "{error}");
    }
}

#[test]
fn long_rows_stay_on_an_m1_in_memory_that_is_linear_in_their_length() {
    let qwen3 = Llama {
        vocabulary: 151_936,
        width: 1024,
        hidden: 3072,
        layers: 28,
        heads: Heads::new(16, 8, 128),
        tied: true,
        biases: false,
        head_norms: true,
        lora: Some(8),
    };
    let memory = |seq, recompute| {
        let workload = Workload { batch: 1, seq, optimizer: Some(ADAMW), recompute };
        // The device is strict, so a program on the CPU would be an error.
        let plan = strict(Chip::M1, Form::Fused).plan(&qwen3.program(), &workload).unwrap();
        assert_eq!(plan.host_activation_bytes, 0);
        ["activations", "scratch"]
            .map(|purpose| plan.memory.iter().find(|(name, _)| *name == purpose).unwrap().1 as f64)
    };
    for recompute in [false, true] {
        let (short, long) = (memory(8192, recompute), memory(16_384, recompute));
        assert!(long[0] < 2.2 * short[0] && long[1] < 2.2 * short[1], "{short:?} to {long:?}");
    }
}
