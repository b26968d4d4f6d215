//! A program together with its inputs and the outputs that arithmetic says it has.

use anetrain_ane_sys::{Chip, Driver, Result};
use anetrain_mil::{Builder, Diagnostic, Module, Value, input_name, output_name};

use crate::buffers::{self, PortBuffers};
use crate::tensor::{Index, ProbeValues, relative_error, round};

/// The elements of each output port.
pub type Outputs = Vec<Vec<f32>>;

/// A way to get a trial's outputs from a driver.
pub type Procedure = fn(&dyn Driver, &Trial) -> Result<Outputs>;

/// A [`Trial`] as it is written.
pub struct Draft {
    pub mil: Builder,
    pub inputs: Vec<ProbeValues>,
    expected: Vec<ProbeValues>,
    /// The largest relative error that is right. The default allows four fp16 roundings.
    pub tolerance: f64,
    pub procedure: Procedure,
}

impl Draft {
    pub fn new() -> Self {
        let (inputs, expected) = (Vec::new(), Vec::new());
        Self { mil: Builder::new(), inputs, expected, tolerance: 4.0 / 2048.0, procedure: once }
    }

    /// The next input port, and its numbers.
    pub fn given(&mut self, tensor: ProbeValues) -> (Value, ProbeValues) {
        let value = self.mil.input(&input_name(self.inputs.len()), &tensor.shape);
        self.inputs.push(tensor.clone());
        (value, tensor)
    }

    pub fn input(&mut self, shape: Index, element: impl Fn(Index) -> f32) -> (Value, ProbeValues) {
        self.given(ProbeValues::from_fn(shape, |at| round(element(at))))
    }

    /// An input of numbers between -1 and 1.
    pub fn noise(&mut self, shape: Index) -> (Value, ProbeValues) {
        self.given(ProbeValues::noise(shape, self.inputs.len()))
    }

    /// An input of numbers between `low` and `high`.
    pub fn between(&mut self, shape: Index, low: f32, high: f32) -> (Value, ProbeValues) {
        let noise = ProbeValues::noise(shape, self.inputs.len());
        self.input(shape, |at| low + (high - low) * (noise.at(at) + 1.0) / 2.0)
    }

    /// The next output port, and what it should hold.
    pub fn expect(&mut self, value: Value, element: impl FnMut(Index) -> f32) {
        let shape = self.mil.shape(value).try_into().expect("ports have rank 4");
        self.mil.output(&output_name(self.expected.len()), value);
        self.expected.push(ProbeValues::from_fn(shape, element));
    }

    pub fn finish(self) -> Trial {
        let Self { mil, inputs, expected, tolerance, procedure } = self;
        Trial { module: mil.finish(), inputs, expected, tolerance, procedure }
    }
}

pub struct Trial {
    pub module: Module,
    pub inputs: Vec<ProbeValues>,
    pub expected: Vec<ProbeValues>,
    pub tolerance: f64,
    pub procedure: Procedure,
}

impl Trial {
    /// Why a chip is known to refuse the program, so that its compiler can be spared it (R46).
    pub fn refusal(&self, chip: Chip) -> Option<Diagnostic> {
        anetrain_mil::check(&self.module.program, chip).into_iter().find(Diagnostic::is_refusal)
    }

    /// The relative error of the worst output.
    pub fn error(&self, outputs: &Outputs) -> f64 {
        worst_error(outputs, self.expected.iter().map(|tensor| &tensor.data))
    }
}

pub fn worst_error<'a>(actual: &Outputs, expected: impl IntoIterator<Item = &'a Vec<f32>>) -> f64 {
    actual.iter().zip(expected).map(|(a, e)| relative_error(a, e)).fold(0.0, f64::max)
}

/// Loads the program and runs it once.
pub fn once(driver: &dyn Driver, trial: &Trial) -> Result<Outputs> {
    let model = buffers::load(driver, &trial.module)?;
    let buffers = PortBuffers::new(driver, &*model, &trial.inputs)?;
    buffers.bind(&*model)?.evaluate()?;
    buffers.read(&trial.expected)
}
