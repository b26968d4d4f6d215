//! What a bit-exact resume needs beside the weights: the gauges' last readings, and where weight
//! gradients run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Trainer;
use crate::kernel::{History, Kernel};

#[derive(Serialize, Deserialize)]
struct State {
    ane_state_version: u32,
    weight_grads_on_cpu: bool,
    /// By kernel name.
    histories: BTreeMap<String, History>,
}

const VERSION: u32 = 1;

impl Trainer {
    pub(super) fn state(&self) -> Vec<u8> {
        let kernels = self.chain.iter().chain(&self.side);
        let state = State {
            ane_state_version: VERSION,
            weight_grads_on_cpu: self.side.iter().all(Kernel::is_on_cpu),
            histories: kernels
                .map(|kernel| (kernel.recipe.name.clone(), kernel.history.clone()))
                .collect(),
        };
        serde_json::to_vec(&state).expect("maps of numbers serialize")
    }

    /// Readings only save work, so state from another device or release is passed over.
    pub(super) fn restore(&mut self, bytes: &[u8]) {
        let Ok(mut state @ State { ane_state_version: VERSION, .. }) =
            serde_json::from_slice(bytes)
        else {
            return;
        };
        self.place_weight_grads(state.weight_grads_on_cpu);
        for kernel in self.chain.iter_mut().chain(&mut self.side) {
            kernel.restore(state.histories.remove(&kernel.recipe.name).unwrap_or_default());
        }
    }
}
