//! What a bit-exact resume needs beside the weights: each kernel's last amaxes, the shape of
//! the calls, and what runs on the CPU.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::schedule::CallShape;
use crate::kernel::{History, Kernel};

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    ane_state_version: u32,
    pub weight_grads_on_cpu: bool,
    /// By kernel name.
    histories: BTreeMap<String, History>,
    /// The calls of the program whose attention runs on the host.
    #[serde(default)]
    pub host_calls: BTreeSet<usize>,
    /// The kernels that were wrong on real values.
    #[serde(default)]
    rejected: BTreeSet<String>,
    /// What start-up chose, which on real hardware depends on the clock.
    #[serde(default)]
    pub shape: Option<CallShape>,
}

impl State {
    pub fn new(
        shape: &CallShape,
        main: &[Kernel],
        side: &[Kernel],
        host_calls: &BTreeSet<usize>,
    ) -> Self {
        let (kernels, name) = (|| main.iter().chain(side), |it: &Kernel| it.spec.name.clone());
        Self {
            ane_state_version: VERSION,
            weight_grads_on_cpu: side.iter().all(Kernel::is_on_cpu),
            histories: kernels().map(|it| (name(it), it.history.clone())).collect(),
            host_calls: host_calls.clone(),
            rejected: kernels().filter(|it| it.is_rejected).map(name).collect(),
            shape: Some(shape.clone()),
        }
    }

    /// State only saves work, so that of another device or release is passed over.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(bytes).ok().filter(|it| it.ane_state_version == VERSION)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("maps of numbers serialize")
    }

    /// Whether no kernel has run.
    pub fn is_fresh(&self) -> bool {
        self.histories.values().all(History::is_empty)
    }

    pub fn restore(&self, kernel: &mut Kernel) {
        kernel.restore(self.histories.get(&kernel.spec.name).cloned().unwrap_or_default());
        if self.rejected.contains(&kernel.spec.name) {
            kernel.reject();
        }
    }
}
