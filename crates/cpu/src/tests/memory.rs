//! The memory that a plan asks for. Matrices are padded to whole panels, so it depends on the
//! width of a vector, and each test plans for every layout whatever this processor has.

use anetrain_conformance::{ADAMW, Llama, with_token_rows};
use anetrain_ir::{Affine, Float, Optimizer, Param, Program, Storage, Type, Workload};

use crate::device::plan;
use anetrain_kernels::Layout;
use anetrain_kernels::optimizer::OptimizerState;
use anetrain_kernels::simd::Isa;

/// Those of plain Rust, of AVX2 and NEON, of AVX-512, and of a Mac.
const LAYOUTS: [Layout; 4] = [
    Layout { lanes: 4, is_column_major: false },
    Layout { lanes: 8, is_column_major: false },
    Layout { lanes: 16, is_column_major: false },
    Layout { lanes: 8, is_column_major: true },
];

const DEEP: Llama = Llama { layers: 24, ..Llama::ALIGNED };

fn training(batch: usize, seq: usize) -> Workload {
    Workload { batch, seq, optimizer: Some(ADAMW), recompute: false }
}

fn bytes(layout: Layout, program: &Program, workload: &Workload, purpose: &str) -> u64 {
    let plan = plan(2, layout, program, workload).unwrap();
    plan.memory.iter().find(|(name, _)| *name == purpose).map_or(0, |&(_, bytes)| bytes)
}

#[test]
fn the_layouts_include_those_of_this_processor() {
    assert!(Isa::available().all(|isa| LAYOUTS.contains(&isa.layout())));
}

#[test]
fn activations_grow_linearly_with_the_sequence_and_never_hold_all_logits() {
    let program = Llama { vocabulary: 30_000, ..Llama::ALIGNED }.program();
    for layout in LAYOUTS {
        let [short, long] =
            [4096, 16_384].map(|seq| bytes(layout, &program, &training(1, seq), "activations"));
        assert!(long <= 4 * short, "{short} bytes became {long} in {layout:?}");
        assert!(short < 4096 * 30_000 * 4 / 8, "{short} bytes in {layout:?}");
    }
}

#[test]
fn recomputing_and_evaluating_each_save_their_memory() {
    let (program, workload) = (DEEP.program(), training(8, 128));
    let recomputing = Workload { recompute: true, ..workload };
    let evaluating = Workload { optimizer: None, ..workload };
    for layout in LAYOUTS {
        let bytes = |workload, purpose| bytes(layout, &program, workload, purpose);
        let activations = bytes(&workload, "activations");
        assert!(2 * bytes(&recomputing, "activations") < activations, "in {layout:?}");
        assert!(10 * bytes(&evaluating, "activations") < activations, "in {layout:?}");
        assert_eq!(bytes(&evaluating, "gradients") + bytes(&evaluating, "optimizer"), 0);
    }
}

/// An A of rank 1 still takes a whole panel: at 16 lanes, a quarter of a 64-row weight. So the
/// state is held to the size of the padded adapter, and not to a share of the model.
#[test]
fn a_frozen_parameter_has_no_gradient_and_no_moments() {
    let (program, workload) = (Llama { lora: Some(1), ..DEEP }.program(), training(8, 128));
    for layout in LAYOUTS {
        let padded_bytes = |param: &Param| match param.ty {
            Type::Matrix(rows, columns) => {
                4 * (rows.next_multiple_of(layout.lanes) * columns) as u64
            }
            Type::Vector(_) | Type::Activation(_) => panic!("an adapter has only matrices"),
        };
        let trained = program.params.iter().filter(|param| param.trainable);
        let adapter: u64 = trained.map(padded_bytes).sum();
        // A panel of 64 columns or more is spaced from the next by at most an eighth of its size.
        let allowed = adapter..adapter + adapter / 8;
        let gradients = bytes(layout, &program, &workload, "gradients");
        assert!(allowed.contains(&gradients), "{gradients} for {adapter} in {layout:?}");
        assert_eq!(bytes(layout, &program, &workload, "optimizer"), 2 * gradients);
    }
}

#[test]
fn an_adapter_needs_a_tenth_of_the_optimizer_at_the_width_of_a_real_model() {
    let whole = Llama { width: 576, hidden: 1536, ..DEEP };
    let programs = [whole, Llama { lora: Some(1), ..whole }].map(|llama| llama.program());
    for layout in LAYOUTS {
        let [whole, adapted] =
            programs.each_ref().map(|it| bytes(layout, it, &training(8, 128), "optimizer"));
        assert!(10 * adapted < whole, "{adapted} of {whole} bytes in {layout:?}");
    }
}

#[test]
fn token_rows_add_only_their_own_panel_to_the_gradients() {
    let adapted = Llama { lora: Some(1), vocabulary: 30_000, tied: true, ..DEEP }.program();
    let programs = [adapted.clone(), with_token_rows(adapted, vec![1, 2])];
    for layout in LAYOUTS {
        let [without, with] =
            programs.each_ref().map(|it| bytes(layout, it, &training(8, 128), "gradients"));
        let panel = 4 * (layout.lanes * DEEP.width) as u64;
        // They have a buffer of their own, which is spaced from the others.
        let spacing = 4 * OptimizerState::floats(Optimizer::Sgd, 0)[0] as u64;
        assert!((panel..2 * panel).contains(&(with - without - spacing)), "in {layout:?}");
    }
}

#[test]
fn frozen_matrices_take_the_bits_of_their_storage_type() {
    let adapted = Llama { width: 576, hidden: 1536, lora: Some(1), ..DEEP }.program();
    let int4 = Storage::Affine(Affine { bits: 4, group: 32, float: Float::Bf16 });
    for (storage, bits) in [(Storage::Float(Float::Bf16), 16), (int4, 5)] {
        let mut program = adapted.clone();
        let frozen =
            program.params.iter_mut().filter(|param| !param.trainable && param.fits(storage));
        let mut elements = 0;
        for param in frozen {
            param.storage = storage;
            elements += param.elements() as u64;
        }
        for layout in LAYOUTS {
            let bytes = |purpose| bytes(layout, &program, &training(1, 16), purpose);
            // The adapter's weights take as much as their gradients.
            let (packed, least) = (bytes("weights") - bytes("gradients"), elements * bits / 8);
            assert!(
                (least..least + least / 20).contains(&packed),
                "{packed} for {least} in {layout:?}"
            );
        }
    }
}
