//! The conformance suite on every instruction set. It is here so that it also runs under emulation.

use anetrain_conformance::{F32_TOLERANCE, Suite};

use crate::Cpu;

macro_rules! groups {
    ($($test:ident: $group:ident($($argument:expr)?);)+) => {$(
        #[test]
        fn $test() {
            for cpu in Cpu::with_each_instruction_set(3) {
                println!("{}", cpu.instruction_set());
                Suite::new(&cpu, F32_TOLERANCE).$group($($argument)?);
            }
        }
    )+};
}

groups! {
    losses_match_the_interpreter: forward();
    gradients_match_the_interpreter: gradients();
    recomputed_gradients_match_the_interpreter: recomputed_gradients();
    updates_match_the_interpreter: optimizer();
    evaluation_keeps_its_contract: evaluation_contract();
    training_keeps_its_contract: training_contract();
    a_resumed_run_has_the_same_bits: resumption();
    cached_decoding_matches_the_interpreter: decoding();
    decoding_keeps_its_contract: decoding_contract();
    gradients_match_on_random_shapes: gradients_on_random_shapes(12);
    decoding_matches_on_random_shapes: decoding_on_random_shapes(12);
}
