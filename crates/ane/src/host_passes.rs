//! Times the host's passes over memory, beside a plain copy of as many elements.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anetrain_ir::{
    Affine, Error, Float, Optimizer, Param, ParamId, Result, Slot, Storage, Type, Update,
};
use anetrain_mil_eval::HostDriver;
use rayon::prelude::*;

use crate::AneOptions;
use crate::engine::Engine;
use crate::graph::padded;
use crate::parameters::{Parameter, SharedSurface};
use crate::sharding::Sharding;

/// The shortest of several timings of each pass.
#[derive(Clone, Copy, Debug)]
pub struct HostPasses {
    /// Copying the fp32 weights once, on the same threads.
    pub copy: Duration,
    /// Looking rows up in a table, and storing them as fp16 columns.
    pub lookup: Duration,
    /// Adding such columns to the rows of the table's gradient.
    pub scatter: Duration,
    /// Widening, unscaling and summing fp16 gradients, and taking their norm.
    pub sum: Duration,
    /// AdamW, with the rewrite of the fp16 weights.
    pub update: Duration,
    /// Writing 4-bit weights into fp16 surfaces.
    pub unpack: Duration,
}

/// Times the passes on `count` matrices of this shape. `rows` is a multiple of 32.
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
    let storage = Storage::Affine(Affine { bits: 4, group: 32, float: Float::Bf16 });
    let frozen = Param { trainable: false, storage, ..param.clone() };
    let sharding = Sharding::new(param.ty, usize::MAX);
    let matrices: Vec<Vec<f32>> = source.chunks(rows * columns).map(<[f32]>::to_vec).collect();
    // Each takes the one surface from the one before.
    let surface = SharedSurface::new(engine.buffer(sharding.shape(param.ty))?);
    let load = |index| {
        Parameter::load_rotating(
            ParamId(index),
            &frozen,
            false,
            sharding,
            &matrices,
            vec![surface.clone()],
        )
    };
    let quantized: Vec<Parameter> = (0..count).map(load).collect::<Result<_>>()?;
    // 7,919 is prime, so this visits the rows out of order.
    let tokens: Vec<u32> = (0..rows).map(|row| (row * 7919 % rows) as u32).collect();
    let token_rows: Vec<_> = tokens.iter().map(|&token| Some(token as usize)).collect();
    let hidden = engine.buffer([1, padded(columns), 1, rows])?;
    let mut best = [Duration::MAX; 6];
    for step in 1..=6 {
        let mut time = |pass: usize, work: &mut dyn FnMut(&mut Parameter) -> Result<()>| {
            let start = Instant::now();
            parameters.iter_mut().try_for_each(work)?;
            best[pass] = best[pass].min(start.elapsed());
            Ok::<_, Error>(())
        };
        let mut matrices = copy.chunks_mut(rows * columns).zip(source.chunks(rows * columns));
        time(0, &mut |_| {
            let (to, from) = matrices.next().expect("one for each parameter");
            let blocks = to.par_chunks_mut(1 << 16).zip(from.par_chunks(1 << 16));
            blocks.for_each(|(to, from)| std::hint::black_box(to).copy_from_slice(from));
            Ok(())
        })?;
        time(1, &mut |table| hidden.store_tokens(&table.embed(&tokens)?, columns, 0).map(drop))?;
        // Any fp16 matrix of the right shape does as a gradient.
        time(2, &mut |it| it.accumulate(0, &it.shards()?[0], 1.0))?;
        time(3, &mut |table| table.accumulate_rows(&token_rows, &hidden.unscaled(1.0), 1.0))?;
        let update = Update { step, learning_rate: 1e-5, weight_decay: 0.1, gradient_scale: 1.0 };
        time(4, &mut |it| it.begin_update(update).and_then(|()| it.finish_update()))?;
        let mut in_turn = quantized.iter();
        time(5, &mut |_| in_turn.next().expect("one for each parameter").unpack(0))?;
    }
    let [copy, lookup, sum, scatter, update, unpack] = best;
    Ok(HostPasses { copy, lookup, scatter, sum, update, unpack })
}
