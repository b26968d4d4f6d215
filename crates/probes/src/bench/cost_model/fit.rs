//! Turns the times of a few programs into the constants of the cost model.

use std::time::Duration;

use anetrain_cost::CostModel;
use anetrain_mil::graph::Graph;

/// No clock is finer, and a time of zero would give an infinite rate.
const SHORTEST_TIME: Duration = Duration::from_nanos(1);
/// Noise can make a program's other costs seem to exceed its whole time. The work that it is
/// meant to measure is then given this share.
const SMALLEST_SHARE: f64 = 0.05;

/// A program with the time of one call.
pub struct Timed {
    pub graph: Graph,
    pub time: Duration,
}

pub struct Measurements {
    /// Next to no work.
    pub call: Timed,
    /// One large product.
    pub product: Timed,
    /// Ops of two inputs, on tensors above `on_chip_bytes`.
    pub large_passes: Timed,
    /// The same, with one-input ops between them.
    pub fusable_passes: Timed,
    /// Ops of two inputs, on tensors within `on_chip_bytes`.
    pub small_passes: Timed,
    pub on_chip_bytes: u64,
    pub copy_bytes: usize,
    pub copy_time: Duration,
}

/// The model that gives these times. Its constants are finite and positive, whatever the times.
pub fn fit(measured: &Measurements) -> CostModel {
    // Work is free until its rate is known. Each program then adds one unknown to those before it.
    let mut model = CostModel {
        flops_per_second: f64::INFINITY,
        memory_bytes_per_second: f64::INFINITY,
        on_chip_bytes_per_second: f64::INFINITY,
        call_seconds: seconds(measured.call.time),
        on_chip_bytes: measured.on_chip_bytes,
        fuses: false,
        host_bytes_per_second: 2.0 * measured.copy_bytes as f64 / seconds(measured.copy_time),
    };
    // A product's traffic overlaps its arithmetic, so it goes first, while traffic is still free.
    model.flops_per_second = solve(model, &measured.product, |it| &mut it.flops_per_second);
    model.memory_bytes_per_second =
        solve(model, &measured.large_passes, |it| &mut it.memory_bytes_per_second);
    model.on_chip_bytes_per_second =
        solve(model, &measured.small_passes, |it| &mut it.on_chip_bytes_per_second);
    let Timed { graph, time } = &measured.fusable_passes;
    let miss = |fuses| (CostModel { fuses, ..model }.price(graph).total() - seconds(*time)).abs();
    CostModel { fuses: miss(true) < miss(false), ..model }
}

/// The value of one `rate`, infinite in `model`, at which the program takes its measured time.
fn solve(model: CostModel, program: &Timed, rate: fn(&mut CostModel) -> &mut f64) -> f64 {
    // At a rate of one, with all else free, the seconds count the operations or the bytes.
    let mut counter = CostModel {
        flops_per_second: f64::INFINITY,
        memory_bytes_per_second: f64::INFINITY,
        on_chip_bytes_per_second: f64::INFINITY,
        call_seconds: 0.0,
        ..model
    };
    *rate(&mut counter) = 1.0;
    let work = counter.price(&program.graph).total();
    let (whole, explained) = (seconds(program.time), model.price(&program.graph).total());
    work / (whole - explained).max(SMALLEST_SHARE * whole)
}

fn seconds(time: Duration) -> f64 {
    time.max(SHORTEST_TIME).as_secs_f64()
}
