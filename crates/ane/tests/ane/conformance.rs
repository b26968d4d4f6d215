//! The suite that every device passes, on each chip and in each form.

use anetrain_ane::Form;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{FP16_TOLERANCE, Suite};

macro_rules! groups {
    ($($name:ident: $chip:ident, $form:ident, $group:ident($($count:literal)?);)*) => {$(
        #[test]
        fn $name() {
            Suite::new(&crate::strict(Chip::$chip, Form::$form), FP16_TOLERANCE).$group($($count)?);
        }
    )*};
}

groups! {
    forward_passes_match_the_interpreter: M4, Fused, forward();
    gradients_match_on_m1: M1, Fused, gradients();
    gradients_match_on_m2: M2, Fused, gradients();
    gradients_match_on_m4: M4, Fused, gradients();
    gradients_match_in_the_plain_form: M3, Plain, gradients();
    gradients_match_in_the_packed_form: M1, Packed, gradients();
    recomputed_gradients_match: M5, Fused, recomputed_gradients();
    choices_and_dropout_match: M4, Fused, objectives();
    choices_and_dropout_match_in_the_packed_form: M1, Packed, objectives();
    updates_match: M4, Fused, optimizer();
    evaluation_keeps_its_contract: M4, Fused, evaluation_contract();
    training_keeps_its_contract: M4, Fused, training_contract();
    a_resumed_run_has_the_same_bits: M1, Fused, resumption();
    decoding_matches_with_weights_compiled_in: M4, Fused, decoding();
    decoding_matches_with_weights_as_inputs: M1, Packed, decoding();
    decoding_keeps_its_contract: M4, Fused, decoding_contract();
    forward_passes_match_on_random_shapes: M1, Fused, forward_on_random_shapes(8);
    gradients_match_on_random_shapes: M1, Fused, gradients_on_random_shapes(12);
    decoding_matches_on_random_shapes: M1, Fused, decoding_on_random_shapes(4);
}
