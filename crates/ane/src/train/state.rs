//! What a bit-exact resume needs beside the weights: each kernel's last amaxes, and where weight
//! gradients run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::kernel::{History, Kernel};

#[derive(Serialize, Deserialize)]
struct State {
    ane_state_version: u32,
    weight_grads_on_cpu: bool,
    /// By kernel name.
    histories: BTreeMap<String, History>,
}

const VERSION: u32 = 1;

pub fn save(main: &[Kernel], side: &[Kernel]) -> Vec<u8> {
    let history = |kernel: &Kernel| (kernel.spec.name.clone(), kernel.history.clone());
    let weight_grads_on_cpu = side.iter().all(Kernel::is_on_cpu);
    let histories = main.iter().chain(side).map(history).collect();
    let state = State { ane_state_version: VERSION, weight_grads_on_cpu, histories };
    serde_json::to_vec(&state).expect("maps of numbers serialize")
}

/// Returns whether weight gradients ran on the CPU. A history only saves work, so state from another
/// device or release is passed over.
pub fn restore<'a>(bytes: &[u8], kernels: impl Iterator<Item = &'a mut Kernel>) -> Option<bool> {
    let state = serde_json::from_slice::<State>(bytes).ok();
    let mut state = state.filter(|state| state.ane_state_version == VERSION)?;
    for kernel in kernels {
        kernel.restore(state.histories.remove(&kernel.spec.name).unwrap_or_default());
    }
    Some(state.weight_grads_on_cpu)
}
