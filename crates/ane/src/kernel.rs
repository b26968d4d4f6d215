//! A recipe that is ready to call: its route, its factors and gauges, and what they last read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anetrain_ir::{Error, Placement, Result};
use half::f16;

use crate::buffer::{Buffer, Stored};
use crate::engine::Engine;
use crate::layout::Layout;
use crate::lower::{Feed, Lowered};
use crate::recipe::{Recipe, Work};
use crate::route::{Failure, Route};
use crate::scaling::{OutOfRange, Readings, Scale, Scaling};
use crate::tables::Tables;

/// From here on, fp16 rounds in steps of 0.25 or more.
const LARGEST_PRECISE_SCORE: f32 = 256.0;

/// One of the places that call a kernel, such as a layer. Each has scales of its own.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    /// Neighbours in this order have similar magnitudes.
    pub index: usize,
    pub name: &'a str,
}

/// A kernel's readings, by site.
pub type History = BTreeMap<usize, Readings>;

pub struct Kernel {
    pub recipe: Recipe,
    pub history: History,
    pub route: Route,
    /// The CPU's route while the engine's is in use, or the reverse.
    pub spare: Option<Route>,
    /// What one call took on the engine, in the self-check.
    pub engine_time: Duration,
    /// What it took on the CPU.
    pub cpu_time: Duration,
    pub ports: Ports,
    scaling: Scaling,
    engine: Arc<Engine>,
}

/// The buffers that a kernel adds to its caller's.
pub struct Ports {
    /// The inputs after the operands.
    extras: Vec<Buffer>,
    pub factors: Option<Buffer>,
    pub gauges: Vec<Buffer>,
}

impl Ports {
    pub fn call(
        &self,
        route: &mut Route,
        operands: &[Stored],
        results: &[Buffer],
    ) -> Result<(), Failure> {
        let inputs: Vec<&Buffer> =
            operands.iter().map(|operand| &operand.buffer).chain(&self.extras).collect();
        route.run(&inputs, &results.iter().chain(&self.gauges).collect::<Vec<_>>())
    }

    fn set_factors(&self, factors: &[f32]) -> Result<()> {
        let Some(buffer) = &self.factors else { return Ok(()) };
        buffer.write(|data| {
            data.chunks_mut(buffer.stride())
                .zip(factors)
                .for_each(|(row, &x)| row.fill(f16::from_f32(x)))
        })
    }
}

impl Kernel {
    /// A kernel that runs on the CPU. The self-check moves it to the engine.
    pub fn on_cpu(
        engine: &Arc<Engine>,
        recipe: Recipe,
        lowered: &Lowered,
        tables: &mut Tables,
    ) -> Result<Self> {
        let (mut extras, mut factors) = (Vec::new(), None);
        for input in &lowered.inputs {
            match &input.feed {
                Feed::Operand(_) => {}
                Feed::Factors => extras.push(factors.insert(engine.buffer(input.shape)?).clone()),
                Feed::Table(table) => extras.push(tables.get(&*engine.driver, table)?),
            }
        }
        let gauges = engine.buffers(&lowered.gauge_shapes())?;
        let mut route = Route::new(Layout::new(&recipe, lowered, None));
        route.load(engine).map_err(|failure| match failure {
            Failure::Program(error) => {
                Error::Device(format!("the CPU cannot run {}: {error}", recipe.name))
            }
            Failure::Fatal(error) => error,
        })?;
        Ok(Self {
            recipe,
            history: History::new(),
            route,
            spare: None,
            engine_time: Duration::ZERO,
            cpu_time: Duration::ZERO,
            ports: Ports { extras, factors, gauges },
            scaling: lowered.scaling.clone(),
            engine: engine.clone(),
        })
    }

    /// Like [`Kernel::settle`], and tells the user if attention has lost its precision.
    pub fn run(
        &mut self,
        site: Site<'_>,
        operands: &[Stored],
        results: &[Buffer],
    ) -> Result<Vec<Stored>> {
        let results = self.settle(site, operands, results)?;
        let score = self.scaling.largest_score(&self.history[&site.index]);
        if score > LARGEST_PRECISE_SCORE && !self.is_on_cpu() {
            self.engine.notify_once("scores", || {
                format!(
                    "attention scores in {} reach {score:.0}, where fp16 rounds in steps of 0.25 \
                     or more. Results and gradients can be off by 10% or more; --device cpu has \
                     no such error",
                    site.name
                )
            });
        }
        Ok(results)
    }

    /// Fills `results`, as often as it takes to find scales at which every value is sound.
    pub fn settle(
        &mut self,
        site: Site<'_>,
        operands: &[Stored],
        results: &[Buffer],
    ) -> Result<Vec<Stored>> {
        let Self { recipe, history, route, ports, scaling, engine, .. } = self;
        let nearest = history.iter().min_by_key(|(index, _)| index.abs_diff(site.index));
        let mut readings = nearest.map(|(_, readings)| readings.clone()).unwrap_or_default();
        let scales: Vec<Scale> = operands.iter().map(|operand| operand.scale).collect();
        let settled = scaling.settle(&scales, &mut readings, |factors| {
            ports.set_factors(factors)?;
            call_or_rebuild(engine, &recipe.name, route, |route| {
                ports.call(route, operands, results)
            })?;
            ports.gauges.iter().map(Buffer::peak).collect()
        })?;
        let settled = settled.map_err(|OutOfRange| {
            Error::Numeric(format!(
                "no scale brings the values of {} into the Neural Engine's fp16 range \
                 (program {}); lower --lr if the run is diverging, or use --device cpu",
                site.name, recipe.name
            ))
        })?;
        history.insert(site.index, readings);
        Ok(results
            .iter()
            .zip(settled)
            .map(|(buffer, scale)| Stored { buffer: buffer.clone(), scale })
            .collect())
    }

    /// Frees the spare route, and the f32 values of weights that are now compiled in.
    pub fn shed(&mut self) {
        self.spare = None;
        if let Work::Function(_, known) = &mut self.recipe.work {
            known.clear();
        }
    }

    pub fn is_on_cpu(&self) -> bool {
        self.route.layout.form.is_none()
    }

    /// Changes to the spare route, if there is one and it runs where asked.
    pub fn move_to(&mut self, cpu: bool) {
        if self.is_on_cpu() != cpu
            && let Some(spare) = &mut self.spare
        {
            std::mem::swap(&mut self.route, spare);
        }
    }

    /// Takes the readings of an earlier process, unless they are for another program.
    pub fn restore(&mut self, history: History) {
        let is_sound = |readings: &Readings| {
            readings.len() == self.scaling.gauge_count()
                && readings.iter().flatten().all(|peak| (0.0..=f32::MAX).contains(peak))
        };
        if history.values().all(is_sound) {
            self.history = history;
        }
    }

    pub fn placement(&self) -> Vec<Placement> {
        self.route.layout.placement(&self.recipe)
    }
}

/// A call only writes its outputs, so after a failure it can simply be made again (R47).
fn call_or_rebuild(
    engine: &Engine,
    name: &str,
    route: &mut Route,
    call: impl Fn(&mut Route) -> Result<(), Failure>,
) -> Result<()> {
    let first = match call(route) {
        Ok(()) => return Ok(()),
        Err(Failure::Fatal(error)) => return Err(error),
        Err(Failure::Program(error)) => error,
    };
    match route.reload(engine).and_then(|()| call(route)) {
        Ok(()) => {
            engine.notify(format!(
                "program {name} failed ({first}), so it was rebuilt and its work redone"
            ));
            Ok(())
        }
        Err(Failure::Fatal(error)) => Err(error),
        Err(Failure::Program(second)) => Err(Error::Device(format!(
            "program {name} failed on {} ({first}), and again when rebuilt ({second}); \
             close other programs that use the Neural Engine, set ANETRAIN_RECOMPILE=1 to pass \
             over the system's cache, or use --device cpu",
            engine.machine()
        ))),
    }
}
