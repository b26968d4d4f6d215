//! Runs a partition: its compiled programs, and the copies that its form asks of the host.
//!
//! The fused form needs no copies, as each buffer is bound straight to a port.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anetrain_ane_sys::{CompiledProgram, DriverError, Element, ErrorKind, Port, Request, Surface};
use anetrain_ir::Result;
use anetrain_mil::{input_name, output_name};
use half::f16;

use crate::buffer::{Buffer, device_error, rows_of};
use crate::engine::Engine;
use crate::form::{Endpoint, Subgraph};
use crate::graph::Shape;
use crate::lower::Span;
use crate::partition::Partition;

/// Why a runner did not load or run.
pub enum Failure {
    /// The driver would not take or run a program.
    Program(DriverError),
    /// Another form would fare no better.
    Fatal(anetrain_ir::Error),
}

impl From<anetrain_ir::Error> for Failure {
    fn from(error: anetrain_ir::Error) -> Self {
        Failure::Fatal(error)
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        match error.kind {
            // Each further request would restart a stalled engine's recovery (R53).
            ErrorKind::Stalled | ErrorKind::Unavailable => Failure::Fatal(device_error(error)),
            ErrorKind::Refused
            | ErrorKind::CompilerCrashed
            | ErrorKind::OutOfResources
            | ErrorKind::Failed => Failure::Program(error),
        }
    }
}

pub struct Runner {
    pub partition: Partition,
    programs: Vec<Loaded>,
    /// See [`Partition::own_surfaces`].
    own: HashMap<Endpoint, Buffer>,
}

struct Loaded {
    /// By the addresses of the surfaces, which a request keeps alive.
    requests: HashMap<Vec<usize>, Box<dyn Request>>,
    model: Box<dyn CompiledProgram>,
    /// In the driver's order.
    inputs: Vec<Binding>,
    outputs: Vec<Binding>,
    /// The one input and the one output of a program of the packed form.
    packed: Option<Buffer>,
    stacked: Option<Buffer>,
}

/// One port of a compiled program.
struct Binding {
    /// Its place among the graph's inputs or outputs.
    index: usize,
    /// If the compiler chose strides other than ours, the data goes through this surface.
    staging: Option<(Port, Arc<dyn Surface>)>,
}

impl Runner {
    /// A runner that cannot run until it is loaded.
    pub fn new(partition: Partition) -> Self {
        Self { partition, programs: Vec::new(), own: HashMap::new() }
    }

    pub fn load(&mut self, engine: &Engine) -> Result<(), Failure> {
        self.reload(engine)?;
        for surface in self.partition.own_surfaces() {
            let buffer = engine.buffer(surface.shape)?;
            self.own.extend(
                surface.views.iter().map(|&(endpoint, shape)| (endpoint, buffer.viewed(shape))),
            );
        }
        Ok(())
    }

    /// Unloads the programs and builds them again.
    pub fn reload(&mut self, engine: &Engine) -> Result<(), Failure> {
        self.programs.clear();
        let programs =
            self.partition.subgraphs.iter().map(|subgraph| Loaded::new(engine, subgraph));
        self.programs = programs.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Removes the programs from the system's cache, which can hold a bad build (R51).
    pub fn purge(&self) {
        self.programs.iter().for_each(|program| program.model.purge());
    }

    /// Lets go of every buffer that a call has been given.
    pub fn forget_requests(&mut self) {
        self.programs.iter_mut().for_each(|program| program.requests.clear());
    }

    /// Runs the whole graph once.
    pub fn run(&mut self, inputs: &[&Buffer], outputs: &[&Buffer]) -> Result<(), Failure> {
        if self.programs.is_empty() {
            let unloaded = DriverError::new(ErrorKind::Failed, "the program is no longer loaded");
            return Err(Failure::Program(unloaded));
        }
        for round in 0..self.partition.rounds {
            self.take_parts(inputs, round)?;
            self.run_subgraphs(inputs, outputs)?;
            self.return_parts(outputs, round)?;
        }
        Ok(())
    }

    /// Copies one sequence of each input into the runner's own buffers.
    fn take_parts(&self, inputs: &[&Buffer], round: usize) -> Result<()> {
        for (endpoint, part) in &self.own {
            if let Endpoint::Input(index) = *endpoint {
                let from = corner(part, self.partition.lowered.inputs[index].span, round);
                let size = [part.rows, part.width];
                part.merge([0, 0], inputs[index], from, size, <[f16]>::copy_from_slice)?;
            }
        }
        Ok(())
    }

    fn run_subgraphs(&mut self, inputs: &[&Buffer], outputs: &[&Buffer]) -> Result<(), Failure> {
        let find = |endpoint: &Endpoint| match (self.own.get(endpoint), *endpoint) {
            (Some(own), _) => own,
            (None, Endpoint::Input(index)) => inputs[index],
            (None, Endpoint::Output(index)) => outputs[index],
            (None, Endpoint::Inner(_)) => unreachable!("a runner owns its inner buffers"),
        };
        for (subgraph, program) in self.partition.subgraphs.iter().zip(&mut self.programs) {
            let inputs = subgraph.inputs.iter().map(find).collect();
            program.run(subgraph, inputs, subgraph.outputs.iter().map(find).collect())?;
        }
        Ok(())
    }

    /// Puts one sequence's results in their places, or adds them to a sum over sequences.
    fn return_parts(&self, outputs: &[&Buffer], round: usize) -> Result<()> {
        for (endpoint, part) in &self.own {
            if let Endpoint::Output(index) = *endpoint {
                let (span, output) = (self.partition.lowered.spans[index], outputs[index]);
                if span == Span::Whole && round > 0 {
                    output.merge([0, 0], part, [0, 0], [part.rows, part.width], add)?;
                } else {
                    output.paste(corner(part, span, round), part)?;
                }
            }
        }
        Ok(())
    }
}

/// Where one sequence's part starts in the buffer for all of them.
fn corner(part: &Buffer, span: Span, round: usize) -> [usize; 2] {
    match span {
        Span::Columns => [0, round * part.width],
        Span::Rows => [round * part.rows, 0],
        Span::Whole => [0, 0],
    }
}

fn add(sums: &mut [f16], terms: &[f16]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

impl Loaded {
    fn new(engine: &Engine, subgraph: &Subgraph) -> Result<Self, Failure> {
        let model = engine.compile(subgraph)?;
        let binding = |ports: &[Port], shapes: Vec<Shape>, name: fn(usize) -> String| {
            bindings(engine, ports, &shapes, name).map_err(Failure::Program)
        };
        let inputs = binding(model.inputs(), subgraph.graph.input_shapes(), input_name)?;
        let outputs = binding(model.outputs(), subgraph.graph.output_shapes(), output_name)?;
        let packed = subgraph.packing.as_ref().map(|packing| engine.buffer(packing.shape));
        let stacked = subgraph.stacked_shape().map(|shape| engine.buffer(shape));
        let (packed, stacked) = (packed.transpose()?, stacked.transpose()?);
        Ok(Self { requests: HashMap::new(), model, inputs, outputs, packed, stacked })
    }

    fn run<'a>(
        &'a mut self,
        subgraph: &Subgraph,
        mut inputs: Vec<&'a Buffer>,
        results: Vec<&Buffer>,
    ) -> Result<(), Failure> {
        if let (Some(packed), Some(packing)) = (&self.packed, &subgraph.packing) {
            for (input, &corner) in inputs.iter().zip(&packing.corners) {
                packed.paste(corner, input)?;
            }
            inputs = vec![packed];
        }
        let outputs =
            self.stacked.as_ref().map_or_else(|| results.clone(), |stacked| vec![stacked]);
        let surfaces = |bindings: &[Binding], buffers: &[&Buffer]| -> Vec<Arc<dyn Surface>> {
            let surface = |binding: &Binding| match &binding.staging {
                Some((_, own)) => own.clone(),
                None => buffers[binding.index].surface.clone(),
            };
            bindings.iter().map(surface).collect()
        };
        let (sources, targets) =
            (surfaces(&self.inputs, &inputs), surfaces(&self.outputs, &outputs));
        let key =
            sources.iter().chain(&targets).map(|surface| Arc::as_ptr(surface).addr()).collect();
        let evaluate = || -> Result<(), DriverError> {
            self.inputs.iter().try_for_each(|binding| binding.copy(inputs[binding.index], true))?;
            let request = match self.requests.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.model.bind(&sources, &targets)?),
            };
            request.evaluate()?;
            self.outputs.iter().try_for_each(|binding| binding.copy(outputs[binding.index], false))
        };
        evaluate()?;
        if let Some(stacked) = &self.stacked {
            let mut row = 0;
            for result in results {
                result.merge(
                    [0, 0],
                    stacked,
                    [row, 0],
                    [result.rows, result.width],
                    <[f16]>::copy_from_slice,
                )?;
                row += result.rows;
            }
        }
        Ok(())
    }
}

/// Matches the driver's ports to the graph's by name, since it indexes them in its own order (R5).
fn bindings(
    engine: &Engine,
    ports: &[Port],
    shapes: &[Shape],
    name: fn(usize) -> String,
) -> Result<Vec<Binding>, DriverError> {
    let surprise = |what: String| {
        DriverError::new(ErrorKind::Refused, format!("the compiled program has {what}"))
    };
    if ports.len() != shapes.len() {
        let (found, declared) = (ports.len(), shapes.len());
        return Err(surprise(format!("{found} ports where the source has {declared}")));
    }
    let binding = |port: &Port| {
        let fits = |shape: Shape| {
            let size = [rows_of(shape), shape[3]];
            port.element == Element::F16 && [port.rows(), port.shape[3]] == size
        };
        let found = (0..shapes.len()).find(|&at| name(at) == port.name && fits(shapes[at]));
        let index =
            found.ok_or_else(|| surprise(format!("a port that the source lacks: {port:?}")))?;
        if port.strides == Port::predicted("", Element::F16, port.shape).strides {
            return Ok(Binding { index, staging: None });
        }
        Ok(Binding { index, staging: Some((port.clone(), engine.driver.surface(port.bytes())?)) })
    };
    ports.iter().map(binding).collect()
}

impl Binding {
    /// Copies between `buffer` and the staging, if there is one.
    fn copy(&self, buffer: &Buffer, inwards: bool) -> Result<(), DriverError> {
        let Some((port, staging)) = &self.staging else { return Ok(()) };
        let (source, target) =
            if inwards { (&buffer.surface, staging) } else { (staging, &buffer.surface) };
        let mut outcome = Ok(());
        source.read(&mut |from| {
            outcome = target.write(&mut |to| {
                for row in 0..buffer.rows {
                    let (ours, theirs) = (2 * row * buffer.stride(), port.row_offset(row));
                    let (read, written) = if inwards { (ours, theirs) } else { (theirs, ours) };
                    to[written..][..2 * buffer.width]
                        .copy_from_slice(&from[read..][..2 * buffer.width]);
                }
            });
        })?;
        outcome
    }
}
