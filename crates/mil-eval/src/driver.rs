//! Loaded programs and their requests, and the driver that computes exactly.

use std::sync::Arc;

use anetrain_ane_sys::{
    Chip, CompiledProgram, Driver, DriverError, DriverInfo, MemorySurface, Port, Request, Result,
    Surface, Surfaces, failed, refused,
};
use anetrain_mil::graph::Graph;
use anetrain_mil::{Diagnostic, parse, resolve};

use crate::Numerics;
use crate::kernels::Kernels;
use crate::plan::Plan;
use crate::pool::Pool;

/// Loads programs that share one kind of arithmetic and one pool of scratch memory.
/// A request holds no memory of its own, and takes any driver's surfaces.
#[derive(Clone)]
pub struct Evaluator(Kernels);

impl Evaluator {
    /// An evaluator that computes in this way.
    pub fn new(numerics: Numerics) -> Self {
        Self(Kernels { numerics, pool: Pool::default() })
    }

    /// Reads a program's constants and orders its work.
    pub fn load(&self, graph: Graph, blob: Option<&[u8]>) -> Result<Box<dyn CompiledProgram>> {
        Ok(Box::new(Loaded(Arc::new(Plan::new(graph, blob, self.0.clone())?))))
    }
}

/// The error of a compiler that refuses a program for this reason.
pub fn refusal(diagnostic: &Diagnostic) -> DriverError {
    refused(diagnostic.to_string())
}

struct Loaded(Arc<Plan>);

impl CompiledProgram for Loaded {
    fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    fn bind(&self, inputs: &Surfaces, outputs: &Surfaces) -> Result<Box<dyn Request>> {
        let (wanted, given) =
            ([self.inputs().len(), self.outputs().len()], [inputs.len(), outputs.len()]);
        if wanted != given {
            return Err(failed(format!("{given:?} surfaces for {wanted:?} inputs and outputs")));
        }
        for (index, output) in outputs.iter().enumerate() {
            if inputs.iter().chain(&outputs[..index]).any(|other| Arc::ptr_eq(other, output)) {
                let port = &self.outputs()[index].name;
                return Err(failed(format!("the surface of the output `{port}` is bound twice")));
            }
        }
        Ok(Box::new(Bound { plan: self.0.clone(), inputs: inputs.into(), outputs: outputs.into() }))
    }
}

struct Bound {
    plan: Arc<Plan>,
    inputs: Vec<Arc<dyn Surface>>,
    outputs: Vec<Arc<dyn Surface>>,
}

impl Request for Bound {
    fn evaluate(&mut self) -> Result<()> {
        self.plan.run(&self.inputs, &self.outputs, false).map(drop)
    }

    fn evaluate_watching(&mut self) -> Result<Option<String>> {
        self.plan.run(&self.inputs, &self.outputs, true)
    }
}

/// Runs any well-typed program in plain f32, on any driver's surfaces. It is the self-check's
/// reference, and stands in for the engine on a program that fails there.
#[derive(Clone)]
pub struct HostDriver {
    evaluator: Evaluator,
}

impl HostDriver {
    /// A driver with an empty pool of scratch memory.
    pub fn new() -> Self {
        Self { evaluator: Evaluator::new(Numerics::EXACT) }
    }

    /// Frees the scratch memory that is not in use. Loaded programs take more when they next run.
    pub fn free_scratch(&self) {
        self.evaluator.0.pool.clear();
    }
}

impl Default for HostDriver {
    fn default() -> Self {
        Self::new()
    }
}

impl Driver for HostDriver {
    fn info(&self) -> DriverInfo {
        let os = std::env::consts::OS.into();
        DriverInfo { chip: Chip::NEWEST, chip_name: "CPU".into(), os, simulated: true }
    }

    fn load(&self, text: &str, blob: Option<&[u8]>) -> Result<Box<dyn CompiledProgram>> {
        let program = parse(text).map_err(|error| refusal(&error))?;
        let graph = resolve(&program).map_err(|errors| refusal(&errors[0]))?;
        self.evaluator.load(graph, blob)
    }

    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>> {
        Ok(Arc::new(MemorySurface::new(bytes)?))
    }
}
