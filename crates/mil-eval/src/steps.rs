//! The order of a program's work. Each input is read just before its first use, and each value is
//! dropped after its last, so that few buffers are live and they stay in the cache. A large input, such
//! as a weight, is read again for each use.

use anetrain_mil::graph::{Graph, Op, Value};

use crate::pool::LARGE;

#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// From the input with this index.
    Read(usize, Value),
    Compute(Value),
    /// To the output with this index.
    Write(usize, Value),
    Drop(Value),
}

impl Step {
    /// The values that must be at hand.
    pub fn uses(self, graph: &Graph) -> Vec<Value> {
        match self {
            Self::Compute(value) => {
                graph.node(value).map_or(Vec::new(), |node| node.operands.clone())
            }
            Self::Write(_, value) => vec![value],
            Self::Read(..) | Self::Drop(_) => Vec::new(),
        }
    }
}

/// All that a call does. Constants are not among it, and nor is what no output needs.
pub(crate) fn steps(graph: &Graph) -> Vec<Step> {
    with_drops(graph, &work(graph))
}

/// The reads, computations and writes.
fn work(graph: &Graph) -> Vec<Step> {
    let indices = |ports: &[Value]| {
        let mut indices = vec![None; graph.values.len()];
        ports.iter().enumerate().for_each(|(index, port)| indices[port.index()] = Some(index));
        indices
    };
    let (mut unread, outputs) = (indices(&graph.inputs), indices(&graph.outputs));
    let live = graph.live();
    let mut steps = Vec::new();
    for (value, definition) in graph.definitions().filter(|(value, _)| live[value.index()]) {
        let computed = graph.node(value).is_some() && !definition.constant;
        let write = outputs[value.index()].map(|index| Step::Write(index, value));
        for step in computed.then_some(Step::Compute(value)).into_iter().chain(write) {
            for used in step.uses(graph) {
                let port = &mut unread[used.index()];
                let port = if graph[used].ty.elements() >= LARGE { *port } else { port.take() };
                steps.extend(port.map(|index| Step::Read(index, used)));
            }
            steps.push(step);
        }
    }
    steps
}

fn with_drops(graph: &Graph, work: &[Step]) -> Vec<Step> {
    let mut used_later = vec![false; graph.values.len()];
    let mut steps = Vec::new();
    for &step in work.iter().rev() {
        for used in step.uses(graph) {
            if !std::mem::replace(&mut used_later[used.index()], true) {
                steps.push(Step::Drop(used));
            }
        }
        if let Step::Read(_, value) = step {
            used_later[value.index()] = false;
        }
        steps.push(step);
    }
    steps.reverse();
    steps
}

/// The most bytes that one call of a program holds on the CPU, constants aside.
pub fn scratch_bytes(graph: &Graph) -> u64 {
    let size = |value: Value| 4 * graph[value].ty.elements() as u64;
    let (mut is_live, mut live, mut most) = (vec![false; graph.values.len()], 0, 0);
    for step in steps(graph) {
        match step {
            Step::Read(_, value) | Step::Compute(value) if !is_live[value.index()] => {
                is_live[value.index()] = true;
                live += size(value);
            }
            Step::Drop(value) if std::mem::take(&mut is_live[value.index()]) => live -= size(value),
            _ => {}
        }
        // A product makes a copy of its right operand.
        let packed = match step {
            Step::Compute(value) => {
                graph.node(value).filter(|node| matches!(node.op, Op::Matmul { .. }))
            }
            _ => None,
        };
        most = most.max(live + packed.map_or(0, |node| size(node.operands[1])));
    }
    most
}
