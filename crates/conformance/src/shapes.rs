//! Property tests on the shape of a model and of its batches. The seed is fixed.

use anetrain_ir::Heads;
use proptest::prelude::{Strategy, any};
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner};

use crate::compare::Outcome;
use crate::{Case, Llama, Suite};

#[derive(Clone, Copy, Debug)]
struct Shape {
    llama: Llama,
    rows: usize,
    seq: usize,
    packed: bool,
    recompute: bool,
}

/// Norms run over at least four channels: over fewer, their gradient is too ill-conditioned to
/// compare between precisions.
fn shapes() -> impl Strategy<Value = Shape> {
    let heads = (1..=3usize, 1..=3usize, 2..=10usize)
        .prop_map(|(key_value, group, pairs)| Heads::new(key_value * group, key_value, 2 * pairs));
    let sizes = (5..150usize, 4..70usize, 1..100usize, 1..=2usize);
    let lora = proptest::option::weighted(0.25, 1..6usize);
    let choices = (sizes, heads, lora, 1..=3usize, 1..40usize, any::<[bool; 5]>());
    choices.prop_map(|((vocabulary, width, hidden, layers), heads, lora, rows, seq, flags)| {
        let [tied, biases, head_norms, packed, recompute] = flags;
        let llama =
            Llama { vocabulary, width, hidden, layers, heads, tied, biases, head_norms, lora };
        Shape { llama, rows, seq, packed, recompute }
    })
}

impl Suite<'_> {
    /// Evaluates `count` models of random shapes.
    pub fn forward_on_random_shapes(&self, count: u32) {
        self.each_shape(count, |case, _| self.check_forward(case));
    }

    /// Compares the gradients of `count` models of random shapes.
    pub fn gradients_on_random_shapes(&self, count: u32) {
        self.each_shape(count, |case, shape| self.check_gradients(case, shape.recompute));
    }

    /// Decodes with `count` models of random shapes.
    pub fn decoding_on_random_shapes(&self, count: u32) {
        self.each_shape(count, |case, _| self.check_decoding(case, &[case.seq, 1, case.rows, 1]));
    }

    fn each_shape(&self, cases: u32, check: impl Fn(&Case, Shape) -> Outcome) {
        let config =
            Config { cases, failure_persistence: None, max_shrink_iters: 40, ..Config::default() };
        let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let result = TestRunner::new_with_rng(config, rng).run(&shapes(), |shape| {
            let Shape { llama, rows, seq, packed, .. } = shape;
            let case = Case { rows, seq, packed, ..Case::new("random", llama.program()) };
            check(&case, shape).map_err(|error| TestCaseError::fail(error.to_string()))
        });
        if let Err(failure) = result {
            panic!("{} fails on a random shape: {failure}", self.device.name());
        }
    }
}
