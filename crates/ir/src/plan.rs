//! What a workload costs on a device, and where its parts run.

/// One compiled or host part of a micro-batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// Such as `attention_backward`.
    pub name: String,
    /// `ane`, `cpu` or `gpu`.
    pub unit: &'static str,
    /// How many times it runs in a micro-batch.
    pub calls: usize,
    /// Multiplies and adds over all of those calls, padding not counted.
    pub flops: u64,
}

impl Placement {
    /// See the fields.
    pub fn new(name: impl Into<String>, unit: &'static str, calls: usize, flops: u64) -> Self {
        Self { name: name.into(), unit, calls, flops }
    }
}

/// The cost of a workload, known before anything is compiled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Each part on the `ane` unit is one compiled program.
    pub placement: Vec<Placement>,
    /// Bytes of memory by purpose, such as `weights`, `optimizer` or `activations`.
    pub memory: Vec<(&'static str, u64)>,
    /// Bytes of activations that the host copies between Neural Engine programs in a micro-batch.
    pub host_activation_bytes: u64,
    /// The file name and text of each program that would be compiled from source.
    pub sources: Vec<(String, String)>,
    /// Likewise for what each stage of the compiler made of them on the way.
    pub stages: Vec<(String, String)>,
    /// The time of a micro-batch, on a device that has a cost model.
    pub estimate: Option<Estimate>,
}

/// What a cost model expects a micro-batch to take on a Neural Engine. None of it is measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Estimate {
    /// The milliseconds of all calls on the engine.
    pub engine_ms: f64,
    /// The same time, by program.
    pub ms_by_program: Vec<(String, f64)>,
    /// The same time, by kind of op, such as `products` or `softmax`.
    pub ms_by_kind: Vec<(&'static str, f64)>,
    /// The host's passes over memory, most of which run beside the engine's work.
    pub host_ms_by_pass: Vec<(&'static str, f64)>,
    /// A step of this one micro-batch: the engine's time, and the host's where it cannot overlap.
    pub step_ms: f64,
}

impl Plan {
    /// All of the memory.
    pub fn memory_bytes(&self) -> u64 {
        self.memory.iter().map(|(_, bytes)| bytes).sum()
    }
}
