//! The few fp16 surfaces that quantised weights take turns in.
//!
//! The engine reads only fp16 at run time, and a whole model in that type may not fit in memory. So
//! each kind of layer has one set of surfaces, or two if it follows itself, as the classifier's shards
//! do. While the engine works on one layer, the host unpacks the next into another set. A weight always
//! goes to the same surface, so layers share programs, and each call finds its request already bound.

use std::collections::{BTreeMap, HashMap};

use anetrain_ir::{Callee, ParamId, Program, Result, Weights};

use super::forward::{MainLane, Pass, beside};
use super::schedule::EngineSchedule;
use crate::engine::Engine;
use crate::graph::Shape;
use crate::parameters::{Parameter, Parameters, SharedSurface};
use crate::sharding::is_table;

/// Which surface each shard of a quantised weight goes to.
pub struct Rotation {
    pub shapes: Vec<Shape>,
    /// By shard, an index into `shapes`. A table that is only looked up has none. A weight that is
    /// not listed has surfaces of its own.
    pub surfaces_of: BTreeMap<ParamId, Vec<usize>>,
}

/// The weights of one call on the engine: parameters, each with a shard.
pub type Shards = Vec<(ParamId, usize)>;

impl Rotation {
    pub fn of(schedule: &EngineSchedule) -> Self {
        let program = &schedule.program;
        let is_quantized = |id: ParamId| {
            program.param(id).storage.affine().is_some() && !schedule.is_compiled_in(id)
        };
        let mut uses: HashMap<ParamId, usize> = HashMap::new();
        program
            .calls
            .iter()
            .flat_map(|call| &call.params)
            .for_each(|&id| *uses.entry(id).or_default() += 1);

        let (mut shapes, mut surfaces_of, mut known) =
            (Vec::new(), BTreeMap::new(), HashMap::new());
        // A surface is known by its function, if any, its place among the operands, and its set.
        let mut surface = |id: ParamId, key: (Option<usize>, usize, usize)| {
            *known.entry(key).or_insert_with(|| {
                shapes.push(schedule.sharding(id).shape(program.param(id).ty));
                shapes.len() - 1
            })
        };
        // The function and the set of the last call that had such weights.
        let mut before = None;
        for call in &program.calls {
            // One that two layers read could not be in the right set for both.
            let rotates =
                |id: ParamId| is_quantized(id) && uses[&id] == 1 && !is_table(program, id);
            let set = usize::from(before == Some((call.function, 0)));
            for (place, &id) in call.params.iter().enumerate().filter(|(_, id)| rotates(**id)) {
                surfaces_of.insert(id, vec![surface(id, (Some(call.function), place, set))]);
                before = Some((call.function, set));
            }
        }
        for (id, _) in
            program.each_param().filter(|&(id, _)| is_quantized(id) && !uses.contains_key(&id))
        {
            let shards = if id == program.classifier { schedule.vocabulary.count() } else { 0 };
            surfaces_of
                .insert(id, (0..shards).map(|shard| surface(id, (None, 0, shard % 2))).collect());
        }
        Self { shapes, surfaces_of }
    }

    /// The elements that the host unpacks in one pass through the model, at most.
    pub fn elements(&self, program: &Program) -> usize {
        let unpacked = self.surfaces_of.iter().filter(|(_, surfaces)| !surfaces.is_empty());
        unpacked.map(|(&id, _)| program.param(id).elements()).sum()
    }
}

/// Every parameter that is not compiled in.
pub fn load_parameters(
    engine: &Engine,
    schedule: &EngineSchedule,
    weights: &dyn Weights,
) -> Result<Parameters> {
    let (program, Rotation { shapes, surfaces_of }) = (&schedule.program, Rotation::of(schedule));
    let shared: Vec<SharedSurface> =
        engine.buffers(&shapes)?.into_iter().map(SharedSurface::new).collect();
    let load = |id: ParamId| match surfaces_of.get(&id) {
        Some(indices) => {
            let surfaces = indices.iter().map(|&index| shared[index].clone()).collect();
            Parameter::load_rotating(
                id,
                program.param(id),
                is_table(program, id),
                schedule.sharding(id),
                weights,
                surfaces,
            )
        }
        None => Parameter::load(
            engine,
            program,
            id,
            schedule.sharding(id),
            weights,
            schedule.workload.optimizer,
        ),
    };
    let ids = program.each_param().map(|(id, _)| id).filter(|&id| !schedule.is_compiled_in(id));
    ids.map(|id| Ok((id, load(id)?))).collect()
}

impl MainLane<'_, '_> {
    pub fn shards_of_call(&self, call: usize) -> Shards {
        let params = self.schedule.program.calls[call].params.iter();
        params
            .filter(|id| self.parameters.get(id).is_some_and(|it| it.rotates()))
            .map(|&id| (id, 0))
            .collect()
    }

    /// Empty past the last shard.
    pub fn shards_of_classifier(&self, shard: usize) -> Shards {
        let id = self.schedule.program.classifier;
        let exists = shard < self.schedule.vocabulary.count() && self.parameters[&id].rotates();
        exists.then_some((id, shard)).into_iter().collect()
    }

    /// What a pass needs next after this call.
    pub fn shards_after(&self, callee: &Callee, pass: Pass) -> Shards {
        let first_of = |calls: &mut dyn Iterator<Item = usize>| {
            calls.map(|call| self.shards_of_call(call)).find(|it| !it.is_empty())
        };
        match pass {
            Pass::Forward => first_of(&mut (callee.call + 1..self.schedule.program.calls.len()))
                .unwrap_or_else(|| self.shards_of_classifier(0)),
            Pass::Backward => first_of(&mut (0..callee.call).rev()).unwrap_or_default(),
        }
    }

    /// Does `work` with the shards of `now` in their surfaces, and unpacks the `next` beside it.
    pub fn with_weights<R>(
        &mut self,
        now: &Shards,
        next: &Shards,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let (parameters, pool) = (self.parameters, self.side_pool);
        let unpack = |shards: &Shards| {
            shards.iter().try_for_each(|(id, shard)| parameters[id].unpack(*shard))
        };
        unpack(now)?;
        if next.is_empty() {
            return work(self);
        }
        Ok(beside(pool, || unpack(next), || work(self))?.0)
    }
}
