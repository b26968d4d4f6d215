//! The constants of an engine, and the time that follows from them.

use anetrain_mil::Value;
use anetrain_mil::graph::Graph;
use serde::Serialize;

use crate::dataflow::Dataflow;
use crate::kind::classify;
use crate::traffic::Placement;
use crate::{Cost, OpKind};

/// A product that sums more terms than this into each element slows in proportion.
const LONGEST_FAST_CONTRACTION: f64 = 4096.0;

/// The speeds of one engine, and what its compiler is taken to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CostModel {
    /// The rate of a large product, counting a multiply and an add as two.
    pub flops_per_second: f64,
    /// The engine's reads plus writes of main memory.
    pub memory_bytes_per_second: f64,
    /// Its reads plus writes of tensors that stay on the chip.
    pub on_chip_bytes_per_second: f64,
    /// The time of a call that does nothing.
    pub call_seconds: f64,
    /// The largest intermediate tensor that stays on the chip.
    pub on_chip_bytes: u64,
    /// Whether slices, concats, one-input ops and a transpose beside a product merge with their
    /// neighbours, so that the tensor between them is never stored.
    pub fuses: bool,
    /// The bytes read plus the bytes written each second in a plain copy on the host.
    pub host_bytes_per_second: f64,
}

impl CostModel {
    /// An M4, fitted to published timings, whose compiler fuses ops and keeps tensors on the chip.
    pub const CENTRAL: Self = Self {
        flops_per_second: 8e12,
        memory_bytes_per_second: 65e9,
        on_chip_bytes_per_second: 200e9,
        call_seconds: 1e-4,
        on_chip_bytes: 2_000_000,
        fuses: true,
        // An assumption, with no timing behind it: the host is as fast as the engine's memory.
        host_bytes_per_second: 65e9,
    };

    /// The same M4, if its compiler does neither. Reports disagree on both points.
    pub const HARSH: Self = Self { on_chip_bytes: 0, fuses: false, ..Self::CENTRAL };

    /// The estimated time of one call of a program. Work on the host is not part of it.
    pub fn price(&self, graph: &Graph) -> Cost {
        let flow = Dataflow::new(graph);
        let placement = Placement { flow: &flow, model: self };
        let ops = classify(&flow).map(|(result, kind)| {
            let traffic = placement.traffic(result);
            let moving = traffic.memory_bytes as f64 / self.memory_bytes_per_second
                + traffic.on_chip_bytes as f64 / self.on_chip_bytes_per_second;
            Cost::of(kind, moving.max(self.arithmetic_seconds(&flow, result)))
        });
        ops.sum::<Cost>() + Cost::of(OpKind::Calls, self.call_seconds)
    }

    /// Only products count: any other op is taken to wait for memory.
    fn arithmetic_seconds(&self, flow: &Dataflow, result: Value) -> f64 {
        let terms = flow.contraction(result).unwrap_or(0) as f64;
        let slowdown = (terms / LONGEST_FAST_CONTRACTION).max(1.0);
        2.0 * flow.elements(result) as f64 * terms * slowdown / self.flops_per_second
    }
}
