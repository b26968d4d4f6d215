//! Choosing and opening the hardware that a model runs on.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions, Form};
use anetrain_ane_sys::{Chip, Driver, DriverError, apple};
use anetrain_kernels::Bf16Unit;

use crate::options::from_names;
use crate::{Error, Result};

/// A device by name, as `--device` takes it: `auto`, `ane`, `cpu`, `gpu`, `sim`, or `sim:m1` to
/// `sim:m6`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceKind(pub(crate) Kind);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Auto,
    Ane,
    Cpu,
    Gpu,
    Sim(Chip),
}

impl DeviceKind {
    /// The Neural Engine where it works, and else the CPU. It never picks the simulator.
    pub const AUTO: Self = Self(Kind::Auto);
    /// Apple's Neural Engine.
    pub const ANE: Self = Self(Kind::Ane);
    /// The CPU.
    pub const CPU: Self = Self(Kind::Cpu);
    /// The GPU, through Metal or Vulkan.
    pub const GPU: Self = Self(Kind::Gpu);
    /// The simulator of an M4's Neural Engine. Parse `sim:m1` and so on for other chips.
    pub const SIM: Self = Self(Kind::Sim(Chip::M4));

    /// The chip whose rules apply on the device, such as `m4`. `None` if it is no Neural Engine, or
    /// if this machine has none.
    pub fn chip(self) -> Option<String> {
        driver(self).ok().map(|driver| driver.info().chip.to_string())
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match (name, name.strip_prefix("sim:")) {
            (_, Some(chip)) => Ok(Self(Kind::Sim(chip.parse().map_err(Error::options)?))),
            ("auto", _) => Ok(Self::AUTO),
            ("ane", _) => Ok(Self::ANE),
            ("cpu", _) => Ok(Self::CPU),
            ("gpu", _) => Ok(Self::GPU),
            ("sim", _) => Ok(Self::SIM),
            _ => Err(Error::options(format!(
                "unknown device {name:?}; use auto, ane, cpu, gpu, sim, or sim:m1 to sim:m6"
            ))),
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Auto => f.write_str("auto"),
            Kind::Ane => f.write_str("ane"),
            Kind::Cpu => f.write_str("cpu"),
            Kind::Gpu => f.write_str("gpu"),
            Kind::Sim(chip) => write!(f, "sim:{chip}"),
        }
    }
}

/// The first form of a Neural Engine program that the self-check tries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum AneForm {
    /// Large, fused programs.
    #[default]
    Auto,
    /// Smaller programs of the best-attested ops, one sequence a call.
    Plain,
    /// Activations and weights packed into one input, the form with the longest hardware record.
    Packed,
}

from_names!(AneForm, "form", {
    "auto" => Auto, "plain" => Plain, "packed" => Packed,
}, Error, Error::options);

/// Where weight gradients run when the rest runs on the Neural Engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum WeightGrads {
    /// Whichever is faster on this machine. On the simulator, the Neural Engine.
    #[default]
    Auto,
    /// On the Neural Engine.
    Ane,
    /// On CPU threads, beside the Neural Engine.
    Cpu,
}

from_names!(WeightGrads, "place", {
    "auto" => Auto, "ane" => Ane, "cpu" => Cpu,
}, Error, Error::options);

/// The operands of the CPU's matrix products. Sums, trained weights and the optimizer's state stay in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// As they are.
    #[default]
    F32,
    /// Rounded to bf16, which is faster on a processor with AVX-512 BF16.
    Bf16,
}

from_names!(Precision, "precision", { "f32" => F32, "bf16" => Bf16 }, Error, Error::options);

/// How a device is used. Start from `DeviceOptions::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// The operands of the CPU's products.
    pub precision: Precision,
    /// Where the Neural Engine's self-check starts.
    pub ane_form: AneForm,
    /// Fails rather than move a Neural Engine program to the CPU.
    pub strict: bool,
    /// Where weight gradients run.
    pub weight_grads: WeightGrads,
    /// Where to save the text of programs that the Neural Engine refuses or gets wrong.
    pub report_dir: Option<PathBuf>,
    /// The constants of a plan's estimate, if they have been measured.
    pub(crate) cost_model: Option<anetrain_cost::CostModel>,
}

/// Hardware to train, evaluate and generate on. It uses as many threads as rayon's current pool.
pub struct Device {
    pub(crate) inner: Box<dyn anetrain_ir::Device>,
    kind: DeviceKind,
    notice: Option<String>,
    /// What was asked for, which a resumed run asks for again.
    pub(crate) request: (DeviceKind, DeviceOptions),
}

impl Device {
    /// Opens a device with the default options.
    pub fn new(kind: DeviceKind) -> Result<Self> {
        Self::with_options(kind, &DeviceOptions::default())
    }

    /// Opens a device. Only [`DeviceKind::AUTO`] ever settles for another one.
    pub fn with_options(kind: DeviceKind, options: &DeviceOptions) -> Result<Self> {
        let mut notice = None;
        let inner = match kind.0 {
            Kind::Cpu => cpu(options),
            Kind::Gpu => gpu(&mut notice)?,
            Kind::Ane | Kind::Sim(_) => ane(driver(kind)?, options),
            Kind::Auto => return Ok(automatic(apple::open(), options)),
        };
        Ok(Self { inner, kind, notice, request: (kind, options.clone()) }.noting_precision())
    }

    /// Adds to the notice if bf16 was asked for, and gains nothing here.
    fn noting_precision(mut self) -> Self {
        let notice = match (self.request.1.precision, self.kind) {
            (Precision::F32, _) => return self,
            (Precision::Bf16, DeviceKind::CPU) if Bf16Unit::best() != Bf16Unit::None => return self,
            (Precision::Bf16, DeviceKind::CPU) => {
                "This processor has no AVX-512 BF16, so --precision bf16 rounds as it would there, and is no faster.".into()
            }
            (Precision::Bf16, kind) => format!("--precision is for the CPU, and has no effect on {kind}."),
        };
        self.notice = Some(self.notice.into_iter().chain([notice]).collect::<Vec<_>>().join(" "));
        self
    }

    /// The device that was opened, which is never [`DeviceKind::AUTO`].
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// Whether this is the simulator, whose times say nothing about Apple's hardware.
    pub fn is_simulated(&self) -> bool {
        matches!(self.kind.0, Kind::Sim(_))
    }

    /// One line for the user, if [`DeviceKind::AUTO`] had to settle for the CPU, if the GPU is a
    /// software one, or if [`Precision::Bf16`] gains nothing.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.kind)
    }
}

/// The Neural Engine if it opened and no other process has it, and else the CPU.
pub fn automatic(engine: Result<Arc<dyn Driver>, DriverError>, options: &DeviceOptions) -> Device {
    let on_cpu = |notice| (cpu(options), DeviceKind::CPU, Some(notice));
    let (inner, kind, notice) = match engine.map(|driver| driver.claim().map(|()| driver)) {
        Ok(Ok(driver)) => (ane(driver, options), DeviceKind::ANE, None),
        Ok(Err(holder)) => on_cpu(format!("Using the CPU, as {holder}.")),
        Err(reason) => on_cpu(format!("Using the CPU, with no Neural Engine: {reason}.")),
    };
    Device { inner, kind, notice, request: (DeviceKind::AUTO, options.clone()) }.noting_precision()
}

/// The simulator for `sim`, and Apple's driver for `auto` and `ane`.
pub fn driver(kind: DeviceKind) -> Result<Arc<dyn Driver>> {
    match kind.0 {
        Kind::Sim(chip) => Ok(Arc::new(anetrain_ane_sim::Simulator::new(chip))),
        Kind::Auto | Kind::Ane => apple::open().map_err(|reason| {
            Error::device(format!(
                "there is no Neural Engine ({reason}); use --device cpu, or --device sim to run \
                 the same programs on the simulator"
            ))
        }),
        Kind::Cpu | Kind::Gpu => Err(Error::device(format!(
            "this needs a Neural Engine, and {kind} is not one; use --device ane or --device sim"
        ))),
    }
}

/// The device `kind`, over a driver of the caller's such as one with a planted fault.
pub fn over_driver(driver: Arc<dyn Driver>, kind: DeviceKind, options: &DeviceOptions) -> Device {
    Device { inner: ane(driver, options), kind, notice: None, request: (kind, options.clone()) }
}

fn ane(driver: Arc<dyn Driver>, options: &DeviceOptions) -> Box<dyn anetrain_ir::Device> {
    let form = match options.ane_form {
        AneForm::Auto => Form::Fused,
        AneForm::Plain => Form::Plain,
        AneForm::Packed => Form::Packed,
    };
    let weight_grads = match options.weight_grads {
        WeightGrads::Auto => anetrain_ane::WeightGrads::Auto,
        WeightGrads::Ane => anetrain_ane::WeightGrads::Ane,
        WeightGrads::Cpu => anetrain_ane::WeightGrads::Cpu,
    };
    let (strict, report_dir) = (options.strict, options.report_dir.clone());
    Box::new(Ane::new(
        driver,
        AneOptions { form, strict, weight_grads, report_dir, cost_model: options.cost_model },
    ))
}

fn cpu(options: &DeviceOptions) -> Box<dyn anetrain_ir::Device> {
    let cpu = anetrain_cpu::Cpu::new(rayon::current_num_threads());
    Box::new(if options.precision == Precision::Bf16 { cpu.in_bf16() } else { cpu })
}

#[cfg(feature = "gpu")]
fn gpu(notice: &mut Option<String>) -> Result<Box<dyn anetrain_ir::Device>> {
    let gpu = anetrain_gpu::Gpu::new()?;
    *notice = gpu.is_software().then(|| {
        format!("The only GPU is {}, which is software; --device cpu is faster.", gpu.adapter())
    });
    Ok(Box::new(gpu))
}

#[cfg(not(feature = "gpu"))]
fn gpu(_: &mut Option<String>) -> Result<Box<dyn anetrain_ir::Device>> {
    Err(Error::device("this build lacks the `gpu` feature; use --device cpu"))
}
