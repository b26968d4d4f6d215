//! Builds a schedule's kernels, and says where they run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anetrain_ir::{Placement, Result, Weights};

use super::schedule::EngineSchedule;
use crate::constants::constant_params;
use crate::engine::Engine;
use crate::kernel::Kernel;
use crate::kernel_spec::{KernelSpec, Work};
use crate::options::WeightGrads;
use crate::self_check::checked_kernel;
use crate::tables::Tables;

pub fn both_lanes(
    engine: &Arc<Engine>,
    schedule: &EngineSchedule,
    weights: &dyn Weights,
    tables: &mut Tables,
) -> Result<[Vec<Kernel>; 2]> {
    let lanes =
        [main_lane(engine, schedule, weights, tables)?, side_lane(engine, schedule, tables)?];
    engine.free_scratch();
    Ok(lanes)
}

fn main_lane(
    engine: &Arc<Engine>,
    schedule: &EngineSchedule,
    weights: &dyn Weights,
    tables: &mut Tables,
) -> Result<Vec<Kernel>> {
    let (program, mut kernels) = (&schedule.program, Vec::new());
    for (index, mut spec) in schedule.main.iter().cloned().enumerate() {
        if schedule.has_constants
            && let Work::Function(work) = &mut spec.work
        {
            let call =
                schedule.ir.calls_of(index).next().expect("a joined function is called once");
            work.constants = constant_params(program, &call.operands, weights)?;
        }
        let mut kernel = checked_kernel(engine, spec, tables)?;
        // Training keeps the CPU's runner, for the check of the first batch.
        if schedule.workload.optimizer.is_none() {
            kernel.free_unused();
        }
        kernels.push(kernel);
    }
    Ok(kernels)
}

/// These keep their spare runners, so that a resumed run can move them to where they ran before.
fn side_lane(
    engine: &Arc<Engine>,
    schedule: &EngineSchedule,
    tables: &mut Tables,
) -> Result<Vec<Kernel>> {
    let kernel = |spec: &KernelSpec| match engine.options.weight_grads {
        WeightGrads::Cpu => Kernel::on_cpu(engine, spec.clone(), &spec.lower(), tables),
        WeightGrads::Auto | WeightGrads::Ane => checked_kernel(engine, spec.clone(), tables),
    };
    schedule.side.iter().map(kernel).collect()
}

/// By the self-check's times. On the engine, weight gradients add to the main lane's time; on the
/// CPU, they only matter if they take longer than its backward half.
pub fn side_lane_is_faster_on_cpu(main: &[Kernel], side: &[Kernel]) -> bool {
    let total = |kernels: &[Kernel], time: fn(&Kernel) -> Duration| -> Duration {
        kernels.iter().map(|kernel| time(kernel) * kernel.spec.calls as u32).sum()
    };
    let backward = total(main, |kernel| kernel.engine_time) / 2;
    total(side, |kernel| kernel.cpu_time) < backward + total(side, |kernel| kernel.engine_time)
}

/// Where the main lane's work runs, if the layers in `host_calls` are on the host.
pub fn main_placement(
    schedule: &EngineSchedule,
    main: &[Kernel],
    host_calls: &BTreeSet<usize>,
) -> Vec<Placement> {
    let mut moved = vec![0; main.len()];
    let steps = schedule.ir.steps.iter().filter(|step| !step.trains());
    for callee in steps.filter_map(|step| step.callee()).filter(|it| host_calls.contains(&it.call))
    {
        moved[schedule.kernel_of[&callee.function]] += schedule.groups;
    }
    let (mut parts, mut on_host) = (Vec::new(), Placement::new("attention_in_f32", "cpu", 0, 0));
    for (kernel, moved) in main.iter().zip(moved) {
        on_host.calls += moved;
        let calls = kernel.spec.calls.max(1);
        for mut part in kernel.placement() {
            let flops = part.flops / calls as u64 * moved as u64;
            part.calls -= part.calls / calls * moved;
            part.flops -= flops;
            on_host.flops += flops;
            parts.push(part);
        }
    }
    parts.extend((on_host.calls > 0).then_some(on_host));
    parts
}
