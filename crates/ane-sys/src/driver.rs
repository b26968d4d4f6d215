//! What the runtime needs from a Neural Engine, real or simulated.

use std::any::Any;
use std::sync::Arc;

use crate::Chip;

/// The result of a driver's call.
pub type Result<T, E = DriverError> = std::result::Result<T, E>;

/// A surface for each input port, or for each output port, in index order.
pub type Surfaces = [Arc<dyn Surface>];

/// Compiles programs and makes the surfaces that they run on.
pub trait Driver: Send + Sync {
    /// What this driver runs on.
    fn info(&self) -> DriverInfo;

    /// Compiles and loads MIL text. `blob` is the whole of `@model_path/weights/weight.bin`.
    /// The program is unloaded once the model and all of its requests are dropped.
    fn load(&self, text: &str, blob: Option<&[u8]>) -> Result<Box<dyn CompiledProgram>>;

    /// A zeroed surface of at least `bytes`.
    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>>;

    /// Takes the engine for the rest of this process's life, or names the process that has it (R48).
    /// The first `load` does the same.
    fn claim(&self) -> Result<()> {
        Ok(())
    }
}

/// The chip and system behind a driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverInfo {
    /// Whose rules apply.
    pub chip: Chip,
    /// Such as `Apple M2 Max`, or `simulated M2`.
    pub chip_name: String,
    /// Such as `macOS 15.6 (24G84)`.
    pub os: String,
    /// If so, its times say nothing about the hardware.
    pub simulated: bool,
}

/// A loaded program.
pub trait CompiledProgram: Send + Sync {
    /// The input ports in index order, which is by sorted name and not by declaration.
    fn inputs(&self) -> &[Port];

    /// The output ports, likewise.
    fn outputs(&self) -> &[Port];

    /// Fixes a surface of this driver to each port, in index order. One surface may serve several
    /// inputs, but an output's surface must appear only once in the request.
    fn bind(&self, inputs: &Surfaces, outputs: &Surfaces) -> Result<Box<dyn Request>>;

    /// Removes the program from the system's cache, so that the next load compiles it afresh (R51).
    fn purge(&self) {}
}

/// A model with its surfaces, which it keeps alive. It can run any number of times.
pub trait Request: Send {
    /// Runs the program and waits for it. Different requests may run on different threads at once.
    fn evaluate(&mut self) -> Result<()>;

    /// Like `evaluate`, and gives the first variable that became infinite or NaN from finite
    /// operands. The hardware does not tell, so only a driver that computes on the host finds one.
    fn evaluate_watching(&mut self) -> Result<Option<String>> {
        self.evaluate().map(|()| None)
    }
}

/// Memory that the host and the engine share. Its start is aligned to at least 64 bytes.
pub trait Surface: Any + Send + Sync {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// Locks the surface for reading and shows `view` all of it.
    fn read(&self, view: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// Locks the surface for writing and gives `fill` all of it, with its contents as they were.
    fn write(&self, fill: &mut dyn FnMut(&mut [u8])) -> Result<()>;
}

/// The type of a port's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// A signed 32-bit integer. Only programs for Core ML have such ports.
    I32,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Element::F16 => 2,
            Element::F32 | Element::I32 => 4,
        }
    }
}

/// How a compiled program lays one tensor out in a surface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The MIL variable.
    pub name: String,
    /// The type of its elements.
    pub element: Element,
    /// Batches, channels, height and width. A lower rank is padded with leading ones.
    pub shape: [usize; 4],
    /// Bytes from one batch, channel and row to the next.
    pub strides: [usize; 3],
}

impl Port {
    /// The layout on record for every chip: each row padded to 64 bytes, and no other gap.
    pub fn predicted(name: impl Into<String>, element: Element, shape: [usize; 4]) -> Self {
        let row = (shape[3] * element.bytes()).next_multiple_of(64);
        let strides = [shape[1] * shape[2] * row, shape[2] * row, row];
        Self { name: name.into(), element, shape, strides }
    }

    /// The size of the smallest surface that fits.
    pub fn bytes(&self) -> usize {
        self.shape[0] * self.strides[0]
    }

    /// The byte offset of a row, counting rows across batches, channels and height.
    pub fn row_offset(&self, row: usize) -> usize {
        let [_, channels, height, _] = self.shape;
        let [batch, channel, line] = self.strides;
        row / (channels * height) * batch + row / height % channels * channel + row % height * line
    }

    /// The number of rows across batches, channels and height.
    pub fn rows(&self) -> usize {
        self.shape[..3].iter().product()
    }
}

/// A driver's failure, with all the text that the system gave.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct DriverError {
    /// What the caller can do about it.
    pub kind: ErrorKind,
    /// What happened.
    pub message: String,
}

impl DriverError {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// An error of the kind [`ErrorKind::Failed`].
pub fn failed(message: impl Into<String>) -> DriverError {
    DriverError::new(ErrorKind::Failed, message)
}

/// An error of the kind [`ErrorKind::Refused`].
pub fn refused(message: impl Into<String>) -> DriverError {
    DriverError::new(ErrorKind::Refused, message)
}

/// An error of the kind [`ErrorKind::Stalled`], with what the user can do about this `symptom`.
pub fn stalled(symptom: &str) -> DriverError {
    let message = format!(
        "the Neural Engine has stalled ({symptom}). Leave it alone for 35 minutes or restart the \
         Mac, as each request can restart its recovery; --device cpu works meanwhile"
    );
    DriverError::new(ErrorKind::Stalled, message)
}

/// The failures that call for different remedies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// There is no engine, another process has it, or a framework, class or selector is missing.
    Unavailable,
    /// The compiler refused this program. Another form of it may pass.
    Refused,
    /// The shared compiler service is down. Compiling again at once makes that worse.
    CompilerCrashed,
    /// Too many programs are loaded, or a surface could not be made.
    OutOfResources,
    /// The engine has stopped answering, and any request would restart its recovery (R53).
    Stalled,
    /// Binding, locking or evaluating failed.
    Failed,
}
