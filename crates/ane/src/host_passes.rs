//! Times the host's two passes over a model's weights, beside a plain copy of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anetrain_ir::{Optimizer, Param, ParamId, Result, Slot, Type, Update};
use anetrain_mil_eval::HostDriver;
use rayon::prelude::*;

use crate::AneOptions;
use crate::engine::Engine;
use crate::parameters::Parameter;
use crate::sharding::Sharding;

/// The shortest of several timings of each pass.
#[derive(Clone, Copy, Debug)]
pub struct HostPasses {
    /// Copying the fp32 weights once, on the same threads.
    pub copy: Duration,
    /// Widening, unscaling and summing fp16 gradients, and taking their norm.
    pub sum: Duration,
    /// AdamW, with the rewrite of the fp16 weights.
    pub update: Duration,
}

/// Times the passes on `count` matrices of this shape.
pub fn time_host_passes(rows: usize, columns: usize, count: usize) -> Result<HostPasses> {
    let engine = Engine::new(Arc::new(HostDriver::new()), AneOptions::default());
    let param = Param::new("matrix", Type::Matrix(rows, columns), true);
    let optimizer = Optimizer::AdamW { betas: [0.9, 0.95], epsilon: 1e-8 };
    let source: Vec<f32> =
        (0..count * rows * columns).map(|index| (index % 97) as f32 * 1e-3).collect();
    let (mut copy, mut parameters) = (source.clone(), Vec::new());
    for weights in source.chunks(rows * columns) {
        let mut parameter =
            Parameter::new(&engine, &param, Sharding::new(param.ty, usize::MAX), Some(optimizer))?;
        parameter.write(Slot::Weight(ParamId(0)), weights)?;
        parameters.push(parameter);
    }
    let mut best = HostPasses { copy: Duration::MAX, sum: Duration::MAX, update: Duration::MAX };
    for step in 1..=6 {
        let start = Instant::now();
        copy.par_chunks_mut(rows * columns)
            .zip(source.par_chunks(rows * columns))
            .for_each(|(to, from)| to.copy_from_slice(from));
        std::hint::black_box(&copy);
        let copied = Instant::now();
        // Any fp16 matrix of the right shape does as a gradient.
        parameters
            .iter()
            .try_for_each(|parameter| parameter.accumulate(0, &parameter.shards[0], 1.0))?;
        let summed = Instant::now();
        let update = Update { step, learning_rate: 1e-5, weight_decay: 0.1, gradient_scale: 1.0 };
        parameters.iter_mut().try_for_each(|parameter| parameter.update(&update))?;
        best = HostPasses {
            copy: best.copy.min(copied - start),
            sum: best.sum.min(summed - copied),
            update: best.update.min(summed.elapsed()),
        };
    }
    Ok(best)
}
