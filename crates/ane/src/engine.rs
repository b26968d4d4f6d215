//! What all kernels of one executable share: the drivers, the options and the notices.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anetrain_ane_sys::{CompiledProgram, Driver, DriverError, DriverInfo, ErrorKind};
use anetrain_ir::Result;
use anetrain_mil::Module;
use anetrain_mil_eval::HostDriver;

use crate::buffer::Buffer;
use crate::form::Subgraph;
use crate::graph::Shape;
use crate::partition::Partition;
use crate::{AneOptions, emit};

/// After this many crashes of the shared compiler service, it is left alone (R46).
const MOST_CRASHES: usize = 2;

pub struct Engine {
    pub driver: Arc<dyn Driver>,
    pub info: DriverInfo,
    pub options: AneOptions,
    host: HostDriver,
    crashes: AtomicUsize,
    notices: Mutex<Vec<String>>,
    topics_told: Mutex<HashSet<&'static str>>,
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
            topics_told: Mutex::default(),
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

    /// Frees the f32 memory that the self-check's reference runs took.
    pub fn free_scratch(&self) {
        self.host.free_scratch();
    }

    pub fn notify(&self, notice: String) {
        self.notices.lock().unwrap_or_else(PoisonError::into_inner).push(notice);
    }

    pub fn notify_once(&self, topic: &'static str, notice: impl FnOnce() -> String) {
        if self.topics_told.lock().unwrap_or_else(PoisonError::into_inner).insert(topic) {
            self.notify(notice());
        }
    }

    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Writes the MIL of a kernel's partitions, and returns the folder.
    pub fn save_sources<'a>(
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
        for (file, module) in partitions.flat_map(|partition| partition.modules(name)) {
            std::fs::write(folder.join(file), module.program.to_string())?;
        }
        Ok(folder.clone())
    }
}
