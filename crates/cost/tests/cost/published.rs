//! The model's errors against other projects' timings, which `docs/cost-model.md` lists.
//!
//! The errors are large. Each test holds them to the nearest percent, so that a change to a rule or
//! a constant shows what it does to every one of them.

use anetrain_cost::CostModel;
use anetrain_mil::graph::Graph;

use crate::layers::constant_linear;
use crate::trainers::{QWEN3_600M, STORIES_110M, packed_product};
use crate::{constant, program};

/// By how many percent the central and the harsh estimates exceed a published time, in which each
/// of `programs` was called `calls` times.
fn errors(programs: &[Graph], calls: usize, published_ms: f64) -> [i32; 2] {
    [CostModel::CENTRAL, CostModel::HARSH].map(|model| {
        let seconds: f64 = programs.iter().map(|graph| model.price(graph).total()).sum();
        (100.0 * (1e3 * seconds * calls as f64 / published_ms - 1.0)).round() as i32
    })
}

/// The lowest and the highest error, of the central and of the harsh estimates.
fn ranges(errors: &[[i32; 2]]) -> [(i32, i32); 2] {
    [0, 1].map(|model| {
        let errors = errors.iter().map(|both| both[model]);
        (errors.clone().min().unwrap(), errors.max().unwrap())
    })
}

fn convolution_errors((inputs, outputs, tokens, ms): (usize, usize, usize, f64)) -> [i32; 2] {
    let graph = program(|mil| {
        let x = mil.input("x", &[1, inputs, 1, tokens]);
        [constant_linear(mil, x, outputs)]
    });
    errors(&[graph], 1, ms)
}

/// Fitted. From slavko-at-klincov-it/ANE-Training, `docs/ANE_M4_BENCHMARK.md`.
#[test]
fn nine_convolutions_on_an_m4() {
    let inputs_outputs_tokens_ms = [
        (256, 256, 64, 0.076),
        (512, 512, 64, 0.071),
        (1024, 1024, 64, 0.098),
        (2048, 2048, 64, 0.235),
        (768, 768, 256, 0.093),
        (2048, 768, 256, 0.242),
        (768, 2048, 256, 0.137),
        (1024, 1024, 256, 0.110),
        (2048, 2048, 128, 0.250),
    ];
    assert_eq!(ranges(&inputs_outputs_tokens_ms.map(convolution_errors)), [(-17, 55); 2]);
}

/// Fitted. From ncdrone/rustane, `results/forward_utilization/kernel_hw_vs_wall.json`, which does
/// not name its chip.
#[test]
fn eight_large_products_with_run_time_weights() {
    let inputs_outputs_ms = [
        (2048, 2048, 0.877),
        (3072, 3072, 2.028),
        (5120, 5120, 8.388),
        (3072, 8192, 4.868),
        (8192, 3072, 8.024),
        (5632, 2048, 3.851),
        (5120, 13824, 24.77),
        (13824, 5120, 42.213),
    ];
    let all = inputs_outputs_ms
        .map(|(inputs, outputs, ms)| errors(&[packed_product(inputs, outputs, 512)], 1, ms));
    assert_eq!(ranges(&all), [(-53, -16), (-33, 24)]);
}

/// Not fitted. From maderix/ANE, `benchmarks/ANE_BENCHMARK_REPORT.md`.
#[test]
fn the_static_forward_pass_of_stories110m() {
    let (m4_pro_ms, m4_max_ms) = (8.9, 10.2);
    let programs = STORIES_110M.static_forward();
    assert_eq!(errors(&programs, STORIES_110M.layers, m4_pro_ms), [30, 92]);
    assert_eq!(errors(&programs, STORIES_110M.layers, m4_max_ms), [13, 68]);
}

/// Not fitted. From slavko-at-klincov-it/ANE-Training, `docs/ANE_M4_BENCHMARK.md`.
#[test]
fn the_dynamic_trainer_on_stories110m_on_an_m4() {
    assert_eq!(errors(&STORIES_110M.dynamic_step(), STORIES_110M.layers, 37.3), [-9, 75]);
}

/// Not fitted, and on a newer chip. From 0xCopy/ANE, `benchmarks/m5max_result.md`.
#[test]
fn the_dynamic_trainer_at_the_sizes_of_qwen3_on_an_m5_max() {
    let (forward_ms, backward_ms) = (54.6, 70.5);
    let programs = QWEN3_600M.dynamic_step();
    assert_eq!(errors(&programs, QWEN3_600M.layers, forward_ms + backward_ms), [14, 110]);
}

/// Not fitted: the engine's best case, far above the model's rate. From maderix/ANE, `README.md`.
#[test]
fn a_chain_of_128_convolutions_on_an_m4() {
    let graph = program(|mil| {
        let x = mil.input("x", &[1, 512, 64, 64]);
        // Each op pays for its own read, so one weight is priced as 128 would be.
        let weight = constant(mil, [512, 512, 1, 1]);
        [(0..128).fold(x, |x, _| mil.conv(x, weight))]
    });
    assert_eq!(errors(&[graph], 1, 14.8), [133, 133]);
}
