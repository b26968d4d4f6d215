//! What all kernels of one executable share: the drivers, the options and the notices.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anetrain_ane_sys::{Chip, CompiledProgram, Driver, DriverError, DriverInfo, ErrorKind};
use anetrain_ir::{Error, Result};
use anetrain_mil::Module;
use anetrain_mil_eval::HostDriver;

use crate::buffer::Buffer;
use crate::emit;
use crate::form::{Form, Subgraph};
use crate::graph::Shape;
use crate::options::AneOptions;
use crate::partition::{Partition, file_name};
use crate::scaling::Range;

/// After this many crashes of the shared compiler service, it is left alone (R46).
const MOST_CRASHES: usize = 2;

pub struct Engine {
    pub driver: Arc<dyn Driver>,
    pub info: DriverInfo,
    pub options: AneOptions,
    host: HostDriver,
    crashes: AtomicUsize,
    /// Whether some program slices its inputs on a chip where that overflows (R37).
    has_lossy_slices: AtomicBool,
    notices: Mutex<Vec<String>>,
    /// The layers of which the user has heard that they run on the host.
    told_on_host: Mutex<HashSet<String>>,
    report_dir: Mutex<Option<PathBuf>>,
}

impl Engine {
    pub fn new(driver: Arc<dyn Driver>, options: AneOptions) -> Arc<Self> {
        Arc::new(Self {
            info: driver.info(),
            driver,
            report_dir: Mutex::new(options.report_dir.clone()),
            options,
            host: HostDriver::new(),
            crashes: AtomicUsize::new(0),
            notices: Mutex::default(),
            told_on_host: Mutex::default(),
            has_lossy_slices: AtomicBool::new(false),
        })
    }

    pub fn buffer(&self, shape: Shape) -> Result<Buffer> {
        Buffer::new(&*self.driver, shape)
    }

    pub fn buffers(&self, shapes: &[Shape]) -> Result<Vec<Buffer>> {
        shapes.iter().map(|&shape| self.buffer(shape)).collect()
    }

    /// The chip and the system, for messages.
    pub fn machine(&self) -> String {
        format!("{}, {}", self.info.chip_name, self.info.os)
    }

    /// Refuses a program that breaks a rule of the chip, which Apple's compiler would do without
    /// saying why.
    pub fn check_rules(&self, module: &Module) -> Result<(), DriverError> {
        let findings = anetrain_mil::check(&module.program, self.info.chip);
        match findings.iter().find(|found| found.is_error()) {
            Some(broken) => Err(DriverError::new(ErrorKind::Refused, broken.to_string())),
            None => Ok(()),
        }
    }

    pub fn compile(&self, subgraph: &Subgraph) -> Result<Box<dyn CompiledProgram>, DriverError> {
        let module = emit::module(&subgraph.graph);
        if subgraph.on_host {
            return self.host.load(&module.program.to_string(), module.blob.as_deref());
        }
        self.check_rules(&module)?;
        if self.crashes.load(Ordering::Relaxed) >= MOST_CRASHES {
            let reason = "not compiled, as the compiler service keeps crashing";
            return Err(DriverError::new(ErrorKind::CompilerCrashed, reason));
        }
        self.driver.load(&module.program.to_string(), module.blob.as_deref()).inspect_err(|error| {
            if error.kind == ErrorKind::CompilerCrashed {
                self.crashes.fetch_add(1, Ordering::Relaxed);
            }
        })
    }

    /// Records that a kernel runs in this form.
    pub fn note_form(&self, form: Form) {
        let is_lossy = form == Form::Packed && self.info.chip <= Chip::M3;
        self.has_lossy_slices.fetch_or(is_lossy, Ordering::Relaxed);
    }

    /// One kernel's results are another's inputs, so all have the same range.
    pub fn range(&self) -> Range {
        if self.has_lossy_slices.load(Ordering::Relaxed) { Range::Narrow } else { Range::Wide }
    }

    /// Frees the f32 memory that the self-check's reference runs took.
    pub fn free_scratch(&self) {
        self.host.free_scratch();
    }

    pub fn notify(&self, notice: String) {
        self.notices.lock().unwrap_or_else(PoisonError::into_inner).push(notice);
    }

    /// Tells the user, once, that a layer's attention moves to the host. `--strict` forbids it.
    pub fn allow_attention_on_host(&self, layer: &str) -> Result<()> {
        let cause =
            format!("the attention scores of {layer}, or their operands, are too large for fp16");
        if self.options.strict {
            return Err(Error::Numeric(format!(
                "{cause}. Without --strict that layer would run on the CPU; lower --lr if the run is diverging"
            )));
        }
        if self.told_on_host.lock().unwrap_or_else(PoisonError::into_inner).insert(layer.into()) {
            self.notify(format!("{cause}, so that layer's attention runs in f32 on the CPU"));
        }
        Ok(())
    }

    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Writes the MIL of a kernel's partitions, and returns a sentence that says where.
    pub fn save_sources<'a>(
        &self,
        name: &str,
        partitions: impl Iterator<Item = &'a Partition>,
    ) -> String {
        match self.write_sources(name, partitions) {
            Ok(folder) => format!("Its MIL is saved in {}", folder.display()),
            Err(error) => format!("Its MIL could not be saved ({error})"),
        }
    }

    fn write_sources<'a>(
        &self,
        name: &str,
        partitions: impl Iterator<Item = &'a Partition>,
    ) -> std::io::Result<PathBuf> {
        let mut folder = self.report_dir.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = match &mut *folder {
            Some(folder) => folder,
            unset => unset.insert(tempfile::TempDir::with_prefix("anetrain-mil-")?.keep()),
        };
        std::fs::create_dir_all(&folder)?;
        for (name, module) in partitions.flat_map(|partition| partition.modules(name)) {
            std::fs::write(folder.join(file_name(&name, "mil")), module.program.to_string())?;
        }
        Ok(folder.clone())
    }
}
