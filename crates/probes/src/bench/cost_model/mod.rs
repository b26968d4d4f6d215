//! Measures the constants of the cost model, by timing five programs and a copy on the host.

mod fit;

use std::hint::black_box;
use std::time::Duration;

use anetrain_ane_sys::Driver;
use anetrain_cost::CostModel;
use anetrain_mil::graph::Graph;
use rayon::prelude::*;

use self::fit::{Measurements, Timed, fit};
use super::chain::{Chain, Layer};
use super::passes::Passes;
use super::{Failure, checked_error, checked_request, expect_accepted, repeat};
use crate::buffers;
use crate::trial::Trial;

/// How much to measure.
struct Sizes {
    /// The side of the square matrices in the product.
    product_side: usize,
    /// The channels and tokens of a tensor that is far too large for the chip.
    large: [usize; 2],
    /// Those of a tensor that fits.
    small: [usize; 2],
    /// Where between those two the chip's memory is taken to end. It is not measured.
    on_chip_bytes: u64,
    /// The size of the host's copy.
    copy_bytes: usize,
    /// For how long each thing is repeated.
    duration: Duration,
}

/// Tensors of 16 MiB and 1 MiB: reports put the largest operand on a chip between 2 and 5 MB.
const FOR_HARDWARE: Sizes = Sizes {
    product_side: 2048,
    large: [2048, 4096],
    small: [512, 1024],
    on_chip_bytes: CostModel::CENTRAL.on_chip_bytes,
    copy_bytes: 128 << 20,
    duration: Duration::from_millis(250),
};

const FOR_SIMULATOR: Sizes = Sizes {
    product_side: 256,
    large: [256, 256],
    small: [64, 128],
    on_chip_bytes: 32 << 10,
    copy_bytes: 8 << 20,
    duration: Duration::from_millis(25),
};

/// The cost model of the engine behind a driver. It compiles five programs, checks the output of
/// each, and should take about three seconds on a real engine. A simulator's constants describe
/// the host that runs it, and say nothing about Apple's hardware.
pub fn measure_cost_model(driver: &dyn Driver) -> Result<CostModel, Failure> {
    let sizes = if driver.info().simulated { FOR_SIMULATOR } else { FOR_HARDWARE };
    let copy_time = time_copy(&sizes)?;
    let measurements = sizes.measure(copy_time, |trial, _| time_call(driver, trial, &sizes))?;
    Ok(fit(&measurements))
}

impl Sizes {
    /// Builds the programs one by one, as they are large, and asks `time` for each one's time.
    fn measure(
        &self,
        copy_time: Duration,
        time: impl Fn(&Trial, &Graph) -> Result<Duration, Failure>,
    ) -> Result<Measurements, Failure> {
        let timed = |trial: Trial| -> Result<Timed, Failure> {
            let graph = anetrain_mil::resolve(&trial.module.program)
                .expect("the builder has checked the types");
            Ok(Timed { time: time(&trial, &graph)?, graph })
        };
        let product = |side| {
            let layer = Layer::Matmul { constant: false };
            Chain { layer, channels: side, area: [1, side], depth: 1 }.trial()
        };
        let passes = |[channels, tokens]: [usize; 2], sums, with_abs| {
            Passes { channels, tokens, sums, with_abs }.trial()
        };
        Ok(Measurements {
            call: timed(product(32))?,
            product: timed(product(self.product_side))?,
            large_passes: timed(passes(self.large, 6, false))?,
            fusable_passes: timed(passes(self.large, 6, true))?,
            // It takes many small passes to outweigh the call and the ports.
            small_passes: timed(passes(self.small, 48, false))?,
            on_chip_bytes: self.on_chip_bytes,
            copy_bytes: self.copy_bytes,
            copy_time,
        })
    }
}

/// The median time of a call, with the output checked before and after.
fn time_call(driver: &dyn Driver, trial: &Trial, sizes: &Sizes) -> Result<Duration, Failure> {
    expect_accepted(driver, trial)?;
    let model = buffers::load(driver, &trial.module)?;
    let (buffers, mut request) = checked_request(driver, &*model, trial)?;
    let times = repeat(sizes.duration, || request.evaluate())?;
    checked_error(trial, &buffers)?;
    Ok(median(times))
}

/// The median time of a copy on all threads, as the host's passes run. The first copy also maps the pages, and is the slowest.
fn time_copy(sizes: &Sizes) -> Result<Duration, Failure> {
    let (source, mut target) = (vec![1u8; sizes.copy_bytes], vec![0u8; sizes.copy_bytes]);
    let times = repeat(sizes.duration, || {
        let blocks = target.par_chunks_mut(1 << 18).zip(source.par_chunks(1 << 18));
        blocks.for_each(|(to, from)| black_box(to).copy_from_slice(black_box(from)));
        Ok(())
    })?;
    Ok(median(times))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn constants(model: &CostModel) -> [f64; 5] {
        [
            model.flops_per_second,
            model.memory_bytes_per_second,
            model.on_chip_bytes_per_second,
            model.call_seconds,
            model.host_bytes_per_second,
        ]
    }

    /// What is measured on an engine that takes exactly as long as `engine` says.
    fn measured_on(engine: CostModel) -> CostModel {
        let copy_seconds = 2.0 * FOR_HARDWARE.copy_bytes as f64 / engine.host_bytes_per_second;
        let price =
            |_: &Trial, graph: &Graph| Ok(Duration::from_secs_f64(engine.price(graph).total()));
        fit(&FOR_HARDWARE.measure(Duration::from_secs_f64(copy_seconds), price).unwrap())
    }

    fn assert_close(found: CostModel, expected: CostModel) {
        let mut pairs = constants(&found).into_iter().zip(constants(&expected));
        // The work in the smallest program counts as part of the call, so the fit is not exact.
        assert!(pairs.all(|(a, b)| (a / b - 1.0).abs() < 0.005), "{found:?} for {expected:?}");
        assert_eq!((found.fuses, found.on_chip_bytes), (expected.fuses, expected.on_chip_bytes));
    }

    #[test]
    fn a_known_model_is_recovered_from_its_own_prices() {
        let slow = CostModel {
            flops_per_second: 3e12,
            memory_bytes_per_second: 16e9,
            on_chip_bytes_per_second: 90e9,
            call_seconds: 2.3e-4,
            fuses: false,
            host_bytes_per_second: 40e9,
            ..CostModel::CENTRAL
        };
        for engine in [CostModel::CENTRAL, slow] {
            assert_close(measured_on(engine), engine);
        }
    }

    #[test]
    fn an_engine_that_keeps_nothing_on_the_chip_gets_its_memory_speed_there() {
        let equivalent = CostModel {
            on_chip_bytes: FOR_HARDWARE.on_chip_bytes,
            on_chip_bytes_per_second: CostModel::HARSH.memory_bytes_per_second,
            ..CostModel::HARSH
        };
        assert_close(measured_on(CostModel::HARSH), equivalent);
    }

    #[test]
    fn any_times_give_finite_positive_constants() {
        let extremes = [Duration::ZERO, Duration::from_millis(1), Duration::MAX];
        let mut it = FOR_SIMULATOR.measure(Duration::ZERO, |_, _| Ok(Duration::ZERO)).unwrap();
        for combination in 0..extremes.len().pow(6) {
            let times = [
                &mut it.call.time,
                &mut it.product.time,
                &mut it.large_passes.time,
                &mut it.fusable_passes.time,
                &mut it.small_passes.time,
                &mut it.copy_time,
            ];
            for (digit, time) in (0..).zip(times) {
                *time = extremes[combination / extremes.len().pow(digit) % extremes.len()];
            }
            let model = fit(&it);
            assert!(constants(&model).iter().all(|it| it.is_finite() && *it > 0.0), "{model:?}");
        }
    }
}
