//! A loaded program: its ports, its constants and its steps, and the loop that runs them.

use anetrain_ane_sys::{Element, Port, Result, Surfaces, refused};
use anetrain_mil::blob::{PATH, read_numbers};
use anetrain_mil::graph::{Graph, Op, Origin, Value};
use anetrain_mil::{DType, Data, Literal};

use crate::kernels::Kernels;
use crate::pool::{Array, Buffer};
use crate::ports::{fits, read_port, write_port};
use crate::steps::{Step, steps};

/// The most elements in a tensor that we evaluate: 2 GiB of fp16, the most that is safe on the
/// hardware (R16).
const MAX_TENSOR_ELEMENTS: usize = 1 << 30;

pub(crate) struct Plan {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    graph: Graph,
    kernels: Kernels,
    /// For each value, its elements if it is a constant that the steps use.
    constants: Vec<Option<Array>>,
    steps: Vec<Step>,
}

impl Plan {
    pub fn new(mut graph: Graph, file: Option<&[u8]>, kernels: Kernels) -> Result<Self> {
        for ports in [&mut graph.inputs, &mut graph.outputs] {
            ports.sort_by_key(|port| &graph.values[port.index()].name.text);
        }
        for (value, definition) in graph.definitions() {
            if definition.ty.elements().max(scratch(&graph, value)) > MAX_TENSOR_ELEMENTS {
                let name = &definition.name.text;
                return Err(refused(format!(
                    "`{name}` takes over {MAX_TENSOR_ELEMENTS} elements; split it (R16)"
                )));
            }
        }
        let ports =
            |all: &[Value]| all.iter().map(|&one| port(&graph, one)).collect::<Result<_, _>>();
        let (inputs, outputs) = (ports(&graph.inputs)?, ports(&graph.outputs)?);

        let constants = vec![None; graph.values.len()];
        let mut plan = Self { inputs, outputs, steps: steps(&graph), graph, kernels, constants };
        let used = plan.steps.iter().flat_map(|step| step.uses(&plan.graph));
        let used: Vec<_> = used.filter(|&value| plan.graph[value].constant).collect();
        plan.load_constants(&used, file)?;
        Ok(plan)
    }

    /// Reads or computes the constants in `used`, and keeps no others.
    fn load_constants(&mut self, used: &[Value], file: Option<&[u8]>) -> Result<()> {
        let (graph, values) = (&self.graph, &mut self.constants);
        // For each value, the last constant that is made from it: 0 if none, and the maximum if it
        // must stay. So the codes of compressed weights go as soon as they are expanded.
        let mut last_use = vec![0; values.len()];
        for (value, node) in graph.nodes().filter(|(value, _)| graph[*value].constant) {
            node.operands.iter().for_each(|operand| last_use[operand.index()] = value.index());
        }
        used.iter().for_each(|value| last_use[value.index()] = usize::MAX);
        let needed = graph.definitions().filter(|(value, _)| last_use[value.index()] > 0);
        for (value, definition) in needed {
            let floats = match &definition.origin {
                Origin::Literal(literal) => numbers(literal, file)?,
                Origin::Node(node) => {
                    let result = self.kernels.compute(graph, value, values)?.to_vec();
                    let done =
                        node.operands.iter().filter(|one| last_use[one.index()] == value.index());
                    done.for_each(|operand| values[operand.index()] = None);
                    result
                }
                Origin::Input => unreachable!("a constant depends on no input"),
            };
            values[value.index()] = Some(Buffer::from(floats).into());
        }
        Ok(())
    }

    /// If it is to `watch`, returns the first variable that is not finite though its operands are.
    pub fn run(
        &self,
        inputs: &Surfaces,
        outputs: &Surfaces,
        watch: bool,
    ) -> Result<Option<String>> {
        let mut ports = self.inputs.iter().zip(inputs).chain(self.outputs.iter().zip(outputs));
        ports.try_for_each(|(port, surface)| fits(port, &**surface))?;
        let (mut values, mut overflow) = (self.constants.clone(), None);
        for &step in &self.steps {
            match step {
                Step::Read(index, value) => {
                    let mut floats = self.kernels.pool.take(self.graph[value].ty.elements());
                    read_port(&self.inputs[index], &*inputs[index], &mut floats)?;
                    self.kernels.admit(&mut floats);
                    values[value.index()] = Some(floats.into());
                }
                Step::Compute(value) => {
                    values[value.index()] =
                        Some(self.kernels.compute(&self.graph, value, &values)?);
                    let is_finite = |value: Value| {
                        values[value.index()]
                            .as_ref()
                            .is_some_and(|all| all.iter().all(|x| x.is_finite()))
                    };
                    if watch
                        && overflow.is_none()
                        && !is_finite(value)
                        && step.uses(&self.graph).into_iter().all(is_finite)
                    {
                        overflow = Some(self.graph[value].name.text.clone());
                    }
                }
                Step::Write(index, value) => {
                    let floats = values[value.index()].as_ref().expect("a value before its use");
                    write_port(&self.outputs[index], &*outputs[index], floats)?;
                }
                Step::Drop(value) => values[value.index()] = None,
            }
        }
        Ok(overflow)
    }
}

/// The elements of the largest temporary that computing a value takes.
fn scratch(graph: &Graph, value: Value) -> usize {
    let result = &graph[value].ty;
    match graph.node(value).map(|node| &node.op) {
        Some(&Op::Conv { weight, .. }) => {
            let taps = graph[weight].ty.elements() / result.shape[1];
            taps.saturating_mul(result.shape[2] * result.shape[3])
        }
        // It has no temporary, but this bounds its work in the same way.
        Some(&Op::MaxPool { x, kernel, .. }) => {
            let taps = kernel[0].min(graph.shape(x)[2]) * kernel[1].min(graph.shape(x)[3]);
            taps.saturating_mul(result.shape[2] * result.shape[3])
        }
        Some(&Op::Attention { key, .. }) => {
            let (last, keys) = (result.rank() - 1, graph.shape(key));
            (result.elements() / result.shape[last]).saturating_mul(keys[last - 1])
        }
        _ => 0,
    }
}

fn port(graph: &Graph, value: Value) -> Result<Port> {
    let (name, ty) = (&graph[value].name.text, &graph[value].ty);
    let element = match ty.dtype {
        DType::Fp16 if ty.elements() > 0 => Element::F16,
        DType::Fp32 if ty.elements() > 0 => Element::F32,
        DType::Int32 if ty.elements() > 0 => Element::I32,
        _ => return Err(refused(format!("no surface can hold the port `{name}` of {ty} (R23)"))),
    };
    // Axes before the last four join the batch.
    let mut shape = [1; 4];
    for (back, size) in ty.shape.iter().rev().enumerate() {
        shape[3 - back.min(3)] *= size;
    }
    Ok(Port::predicted(name, element, shape))
}

fn numbers(literal: &Literal, file: Option<&[u8]>) -> Result<Vec<f32>> {
    Ok(match &literal.data {
        Data::Bools(all) => all.iter().map(|&one| f32::from(one)).collect(),
        Data::Ints(all) => all.iter().map(|&one| one as f32).collect(),
        Data::Floats(all) => all.clone(),
        Data::Strings(_) => unreachable!("the type check keeps strings from being operands"),
        Data::Blob { path, offset } => {
            let missing = || format!("the weight file {path:?} was not given; use {PATH:?} (R1)");
            let file = file.filter(|_| path == PATH).ok_or_else(|| refused(missing()))?;
            read_numbers(file, *offset, &literal.ty).map_err(|fault| refused(fault.to_string()))?
        }
    })
}
