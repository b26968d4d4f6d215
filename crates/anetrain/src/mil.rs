//! Check, compile and run your own MIL, the language of Apple's Neural Engine compiler.
//!
//! `examples/own_mil.rs` shows all of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anetrain_ane_sys::{Chip, CompiledProgram, Driver, Request, Surface};
use anetrain_mil::graph::{Graph, Value};
use anetrain_mil_eval::{HostDriver, read_port, write_port};

use crate::device::driver;
use crate::{DeviceKind, Error, Result};

/// The longest text that is taken as a program.
pub const MAX_TEXT_BYTES: usize = anetrain_mil::MAX_TEXT_BYTES;

/// One place where a program is malformed or breaks a rule of the hardware.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// If not, it is a warning: reports conflict, or it depends on the macOS version or the data.
    pub is_error: bool,
    /// The rule's id, such as `R11` or `syntax`.
    pub rule: &'static str,
    /// What is wrong here.
    pub message: String,
    /// When the rule applies, and what then happens.
    pub condition: &'static str,
    /// Whose report the rule rests on.
    pub source: &'static str,
    /// What to do instead.
    pub remedy: &'static str,
    /// The line, from 1.
    pub line: usize,
    /// The character in that line, from 1.
    pub column: usize,
    /// The bytes of the text that are at fault.
    pub span: Range<usize>,
}

/// Parses and type-checks `text`, and applies the rules of `chip`, which is `m1` to `m6`.
/// It needs no weight file. The findings are in order of the text; only an unknown chip fails.
pub fn check(text: &str, chip: &str) -> Result<Vec<Diagnostic>> {
    Ok(located(text, findings(text, Some(chip.parse().map_err(Error::options)?))))
}

/// Like [`check`] under no chip's rules, so that only syntax and types count.
pub fn check_types(text: &str) -> Vec<Diagnostic> {
    located(text, findings(text, None))
}

/// The weight files that a well-typed program reads, if `model_path` is what `@model_path` stands for.
pub fn weight_files(text: &str, model_path: impl AsRef<Path>) -> Vec<PathBuf> {
    let graph = anetrain_mil::parse(text).ok().and_then(|tree| anetrain_mil::resolve(&tree).ok());
    let files = graph.map(|graph| anetrain_mil::weight_files(&graph, model_path.as_ref()));
    files.into_iter().flatten().collect()
}

/// With no chip, only syntax and types count.
fn findings(text: &str, chip: Option<Chip>) -> Vec<anetrain_mil::Diagnostic> {
    match (anetrain_mil::parse(text), chip) {
        (Err(error), _) => vec![error],
        (Ok(tree), Some(chip)) => anetrain_mil::check(&tree, chip),
        (Ok(tree), None) => anetrain_mil::resolve(&tree).err().unwrap_or_default(),
    }
}

fn located(text: &str, mut found: Vec<anetrain_mil::Diagnostic>) -> Vec<Diagnostic> {
    found.sort_by_key(|one| one.span.start);
    let (mut at, mut line, mut column) = (0, 1, 1);
    let locate = |one: anetrain_mil::Diagnostic| {
        for character in text[at..one.span.start].chars().filter(|&any| any != '\u{feff}') {
            (line, column) = if character == '\n' { (line + 1, 1) } else { (line, column + 1) };
        }
        at = one.span.start;
        let &anetrain_mil::Rule { id: rule, condition, source, remedy, .. } = one.rule;
        let (is_error, span, message) = (one.is_error(), one.span.range(), one.message);
        Diagnostic { is_error, rule, message, condition, source, remedy, line, column, span }
    };
    found.into_iter().map(locate).collect()
}

/// An input or an output of a program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The MIL variable.
    pub name: String,
    /// The type of its elements, as MIL spells it, such as `fp16`.
    pub dtype: String,
    /// The size of each axis, as declared.
    pub shape: Vec<usize>,
}

/// A program that is compiled and loaded, until it is dropped.
pub struct Program {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    device: DeviceKind,
    model: Box<dyn CompiledProgram>,
    request: Box<dyn Request>,
    /// Of the inputs and of the outputs, in the driver's order.
    surfaces: [Vec<Arc<dyn Surface>>; 2],
    overflow: Option<String>,
}

impl Program {
    /// Compiles `text` for the Neural Engine, the simulator or the CPU. The CPU computes in f32
    /// and applies no chip's rules. `model_path` is the folder that `@model_path` stands for;
    /// several weight files are joined into one.
    pub fn compile(text: &str, model_path: impl AsRef<Path>, device: DeviceKind) -> Result<Self> {
        let (driver, device) = open(device)?;
        let chip = (device != DeviceKind::CPU).then(|| driver.info().chip);
        let refusals = findings(text, chip).into_iter().filter(|one| one.is_refusal()).collect();
        let refusals = located(text, refusals);
        if let Some(Diagnostic { line, message, rule, remedy, .. }) = refusals.first() {
            return Err(Error::model(format!("line {line}: {message} ({rule}); {remedy}")));
        }
        let mut tree = anetrain_mil::parse(text).map_err(Error::model)?;
        let graph = anetrain_mil::resolve(&tree).map_err(|errors| Error::model(&errors[0]))?;
        let written = tree.clone();
        let blob = anetrain_mil::join_weight_files(&mut tree, model_path.as_ref())
            .map_err(Error::model)?;
        // Whoever studies the compiler wants it to see their own text, wherever that can be.
        let text =
            if tree == written { text.trim_start_matches('\u{feff}') } else { &tree.to_string() };

        let model = driver.load(text, blob.as_deref()).map_err(Error::device)?;
        let allocate = |ports: &[anetrain_ane_sys::Port]| -> Result<Vec<_>> {
            ports.iter().map(|port| driver.surface(port.bytes()).map_err(Error::device)).collect()
        };
        let surfaces = [allocate(model.inputs())?, allocate(model.outputs())?];
        let request = model.bind(&surfaces[0], &surfaces[1]).map_err(Error::device)?;
        let (inputs, outputs) = (ports(&graph, &graph.inputs), ports(&graph, &graph.outputs));
        Ok(Self { inputs, outputs, device, model, request, surfaces, overflow: None })
    }

    /// The inputs, as declared.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, as returned.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Where it runs, which is never [`DeviceKind::AUTO`].
    pub fn device(&self) -> DeviceKind {
        self.device
    }

    /// Runs the program. Inputs and outputs go by name, and are row-major with no padding.
    pub fn run(&mut self, inputs: &[(&str, &[f32])]) -> Result<BTreeMap<String, Vec<f32>>> {
        let is_port = |name: &str| self.inputs.iter().any(|port| port.name == name);
        if let Some((name, _)) = inputs.iter().find(|(name, _)| !is_port(name)) {
            return Err(Error::data(format!("the program has no input {name:?}; leave it out")));
        }
        for (port, surface) in self.model.inputs().iter().zip(&self.surfaces[0]) {
            let (name, count) = (&port.name, port.shape.iter().product::<usize>());
            let given = inputs.iter().find(|(key, _)| key == name).map_or(&[][..], |input| input.1);
            if given.len() != count {
                let found = given.len();
                return Err(Error::data(format!("give `{name}` {count} numbers, not {found}")));
            }
            write_port(port, &**surface, given).map_err(Error::device)?;
        }
        self.overflow = self.request.evaluate_watching().map_err(Error::device)?;
        let mut outputs = BTreeMap::new();
        for (port, surface) in self.model.outputs().iter().zip(&self.surfaces[1]) {
            let mut values = vec![0.0; port.shape.iter().product()];
            read_port(port, &**surface, &mut values).map_err(Error::device)?;
            outputs.insert(port.name.clone(), values);
        }
        let is_finite = |values: &[f32]| values.iter().all(|x| x.is_finite());
        let spoilt = outputs.iter().find(|(_, values)| !is_finite(values));
        self.overflow = self.overflow.take().or_else(|| spoilt.map(|(name, _)| name.clone()));
        Ok(outputs)
    }

    /// The first variable that became infinite or NaN in the last run. The simulator sees one that
    /// vanishes before it reaches an output, and the Neural Engine does not.
    pub fn overflow(&self) -> Option<&str> {
        self.overflow.as_deref()
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Program({:?} -> {:?} on {})", self.inputs, self.outputs, self.device)
    }
}

fn open(device: DeviceKind) -> Result<(Arc<dyn Driver>, DeviceKind)> {
    match device {
        DeviceKind::AUTO => match open(DeviceKind::ANE) {
            Ok(engine) if engine.0.claim().is_ok() => Ok(engine),
            _ => open(DeviceKind::CPU),
        },
        DeviceKind::CPU => Ok((Arc::new(HostDriver::new()), device)),
        DeviceKind::GPU => Err(Error::device("MIL does not run on the GPU; use ane, sim or cpu")),
        _ => Ok((driver(device)?, device)),
    }
}

fn ports(graph: &Graph, values: &[Value]) -> Vec<Port> {
    let port = |&value: &Value| {
        let (name, ty) = (graph[value].name.text.clone(), &graph[value].ty);
        Port { name, dtype: ty.dtype.to_string(), shape: ty.shape.clone() }
    };
    values.iter().map(port).collect()
}
