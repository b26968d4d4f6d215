//! Each pricing rule, on an engine whose times are round numbers.

use anetrain_cost::OpKind::{
    Calls, Layout, MagnitudeReports, OtherPasses, Products, ScaleMultiplies, Softmax,
};
use anetrain_cost::{Cost, CostModel, OpKind};
use anetrain_mil::graph::Graph;
use anetrain_mil::{Builder, Value};

use crate::layers::{split, swap_last_axes, times};
use crate::{constant, program};

/// A tensor of 2,048 bytes.
const SQUARE: [usize; 4] = [1, 1, 32, 32];
/// The time to read or write a [`SQUARE`] in memory.
const PASS: f64 = 2048.0;

/// A second for each byte of memory traffic. Calls and arithmetic are free.
const PLAIN: CostModel = CostModel {
    flops_per_second: f64::INFINITY,
    memory_bytes_per_second: 1.0,
    on_chip_bytes_per_second: 8.0,
    call_seconds: 0.0,
    ..CostModel::HARSH
};
const FUSING: CostModel = CostModel { fuses: true, ..PLAIN };

/// The kinds that take any time.
fn profile(cost: Cost) -> Vec<(OpKind, f64)> {
    cost.by_kind().filter(|&(_, seconds)| seconds > 0.0).collect()
}

/// A program of one [`SQUARE`] input.
fn of_square<const N: usize>(write: impl FnOnce(&mut Builder, Value) -> [Value; N]) -> Graph {
    program(|mil| {
        let x = mil.input("x", &SQUARE);
        write(mil, x)
    })
}

/// The passes over memory without fusion, and with it.
fn passes(graph: &Graph) -> [f64; 2] {
    [PLAIN, FUSING].map(|model| model.price(graph).total() / PASS)
}

fn product(terms: usize, transposed: bool) -> Graph {
    program(|mil| {
        let x = mil.input("x", &if transposed { [1, 1, terms, 2] } else { [1, 1, 2, terms] });
        let y = mil.input("y", &[1, 1, terms, 3]);
        [mil.matmul(x, y, transposed, false)]
    })
}

#[test]
fn a_product_costs_the_longer_of_its_arithmetic_and_its_traffic() {
    // 2 · 6 · 100 operations, and 400 + 600 + 12 bytes.
    for graph in [product(100, false), product(100, true)] {
        let at = |flops_per_second| profile(CostModel { flops_per_second, ..PLAIN }.price(&graph));
        assert_eq!(at(1.0), [(Products, 1200.0)]);
        assert_eq!(at(2.0), [(Products, 1012.0)]);
    }
}

#[test]
fn a_contraction_twice_as_long_as_4096_takes_four_times_as_long() {
    let model = CostModel { flops_per_second: 1.0, ..PLAIN };
    let seconds = [4096, 8192].map(|terms| model.price(&product(terms, false)).total());
    assert_eq!(seconds, [12.0 * 4096.0, 48.0 * 4096.0]);
}

#[test]
fn reshapes_scalars_and_a_repeated_operand_are_free_but_a_constant_tensor_is_read() {
    let graph = of_square(|mil, x| {
        let flat = mil.reshape(x, &[1, 1, 1, 1024]);
        let halved = times(mil, flat, 0.5);
        let table = constant(mil, SQUARE);
        [mil.reshape(halved, &SQUARE), mil.mul(x, x), mil.add(x, table)]
    });
    assert_eq!(passes(&graph), [2.0 + 2.0 + 3.0; 2]);
}

#[test]
fn an_intermediate_stays_on_the_chip_if_it_fits_and_a_port_never_does() {
    let graph = of_square(|mil, x| {
        let power = mil.exp(x);
        [mil.add(x, power)]
    });
    let with = |on_chip_bytes| CostModel { on_chip_bytes, ..PLAIN }.price(&graph).total() / PASS;
    assert_eq!([with(2047), with(2048)], [5.0, 3.0 + 2.0 / 8.0]);
}

#[test]
fn one_input_ops_fuse_unless_something_else_needs_the_tensor_between() {
    let chain = of_square(|mil, x| {
        let negated = times(mil, x, -1.0);
        let power = mil.exp(negated);
        [mil.sqrt(power)]
    });
    assert_eq!(passes(&chain), [6.0, 2.0]);
    let returned = of_square(|mil, x| {
        let power = mil.exp(x);
        [power, mil.sqrt(power)]
    });
    assert_eq!(passes(&returned), [4.0, 4.0]);
    let shared = of_square(|mil, x| {
        let power = mil.exp(x);
        [mil.abs(power), mil.sqrt(power)]
    });
    assert_eq!(passes(&shared), [6.0, 6.0]);
}

#[test]
fn only_a_swap_of_the_last_axes_fuses_with_a_product() {
    let between = |transpose: fn(&mut Builder, Value) -> Value| {
        of_square(|mil, x| {
            let turned = transpose(mil, x);
            let product = mil.matmul(turned, x, false, false);
            [transpose(mil, product)]
        })
    };
    assert_eq!(passes(&between(swap_last_axes)), [7.0, 3.0]);
    assert_eq!(passes(&between(|mil, x| mil.transpose(x, &[1, 0, 2, 3]))), [7.0, 7.0]);
}

#[test]
fn a_fused_slice_is_read_from_where_its_whole_lies() {
    let graph = of_square(|mil, x| {
        let [top, bottom] = split(mil, x, 2, [16, 16]);
        [mil.add(top, bottom)]
    });
    assert_eq!(profile(PLAIN.price(&graph)), [(Layout, 2.0 * PASS), (OtherPasses, 1.5 * PASS)]);
    let roomy = CostModel { on_chip_bytes: 1 << 20, ..FUSING };
    assert_eq!(profile(roomy.price(&graph)), [(OtherPasses, 1.5 * PASS)]);
}

#[test]
fn ops_write_straight_into_a_concat() {
    let graph = of_square(|mil, x| {
        let parts = [mil.exp(x), mil.sqrt(x)];
        [mil.concat(&parts, 2)]
    });
    assert_eq!(passes(&graph), [8.0, 4.0]);
}

#[test]
fn a_softmax_makes_six_passes_of_which_four_may_be_on_the_chip() {
    let graph = of_square(|mil, x| [mil.softmax(x, 3)]);
    assert_eq!(profile(PLAIN.price(&graph)), [(Softmax, 6.0 * PASS)]);
    let roomy = CostModel { on_chip_bytes: 2048, ..PLAIN };
    assert_eq!(profile(roomy.price(&graph)), [(Softmax, 2.5 * PASS)]);
}

#[test]
fn a_multiply_by_a_slice_of_the_factors_is_a_scale_multiply() {
    let graph = of_square(|mil, x| {
        let factors = mil.input("factors", &[1, 4, 1, 32]);
        let [factor] = split(mil, factors, 1, [1]);
        [mil.mul(x, factor), times(mil, x, 2.0)]
    });
    let expected = [(ScaleMultiplies, 2.0 * PASS + 64.0), (OtherPasses, 2.0 * PASS)];
    assert_eq!(profile(FUSING.price(&graph)), expected);
}

#[test]
fn a_largest_magnitude_is_a_report_only_if_it_gets_to_an_output_unchanged() {
    let report_seconds = |finish: fn(&mut Builder, Value) -> Value| {
        let graph = of_square(|mil, x| {
            let magnitudes = mil.abs(x);
            let peaks = mil.reduce_max(magnitudes, &[2]);
            [finish(mil, peaks)]
        });
        FUSING.price(&graph).by_kind().find(|&(kind, _)| kind == MagnitudeReports).unwrap().1
    };
    let gathered = |mil: &mut Builder, peaks| {
        let others = mil.input("others", &[1, 1, 1, 32]);
        let larger = mil.maximum(peaks, others);
        let joined = mil.concat(&[larger, others], 2);
        let row = mil.reshape(joined, &[1, 1, 1, 64]);
        mil.reduce_max(row, &[3])
    };
    assert_eq!(report_seconds(|_, peaks| peaks), PASS + 64.0);
    assert_eq!(report_seconds(gathered), PASS + 64.0);
    assert_eq!(report_seconds(Builder::sqrt), 0.0);
}

#[test]
fn each_call_has_a_fixed_cost_and_costs_add_up_by_kind() {
    let model = CostModel { call_seconds: 5.0, ..PLAIN };
    let pass = model.price(&of_square(|mil, x| [mil.exp(x)]));
    let step: Cost = [pass.times(3.0), model.price(&product(100, false))].into_iter().sum();
    assert_eq!(profile(step), [(Products, 1012.0), (OtherPasses, 6.0 * PASS), (Calls, 20.0)]);
    assert_eq!(OtherPasses.name(), "other_passes");
}
