//! A kernel's graph cut into subgraphs, and all that is known of them before anything is compiled.

use std::collections::HashMap;

use anetrain_ir::Placement;
use anetrain_mil::Module;

use crate::buffer::bytes_of;
use crate::emit;
use crate::form::{Endpoint, Form, Subgraph};
use crate::graph::Shape;
use crate::kernel_spec::KernelSpec;
use crate::lower::{Feed, Geometry, Lowered, Span};

/// A kernel in one form, or on the CPU.
pub struct Partition {
    /// `None` on the CPU.
    pub form: Option<Form>,
    /// What the subgraphs were cut from. It may be for fewer sequences than the kernel.
    pub lowered: Lowered,
    pub subgraphs: Vec<Subgraph>,
    /// How many times the subgraphs run in one call.
    pub rounds: usize,
}

/// See [`Partition::own_surfaces`].
pub struct OwnSurface {
    /// That of its largest view.
    pub shape: Shape,
    pub views: Vec<(Endpoint, Shape)>,
    /// The last subgraph that reads it.
    busy_until: usize,
}

impl Partition {
    /// `whole` is what [`KernelSpec::lower`] gave.
    pub fn new(spec: &KernelSpec, whole: &Lowered, form: Option<Form>) -> Self {
        let rounds = match form {
            None | Some(Form::Fused) => 1,
            Some(Form::Plain | Form::Packed) => spec.geometry.sequences,
        };
        let lowered = if rounds == 1 {
            whole.clone()
        } else {
            spec.lower_for(Geometry { sequences: 1, ..spec.geometry })
        };
        assert!(lowered.scaling == whole.scaling, "the sequences must not change the scaling");
        let subgraphs = match form {
            Some(form) => form.subgraphs(&lowered.graph),
            None => vec![Subgraph::whole(&lowered.graph, true)],
        };
        Self { form, lowered, subgraphs, rounds }
    }

    /// Each subgraph of a kernel with this name, and its own name.
    fn named(&self, name: &str) -> impl Iterator<Item = (&Subgraph, String)> {
        self.subgraphs.iter().zip((1..).map(move |number| match self.form {
            None => name.to_owned(),
            Some(Form::Fused) if self.subgraphs.len() == 1 => name.to_owned(),
            Some(form) => format!("{name}_{form}_{number}"),
        }))
    }

    /// The name and program of each subgraph that runs on the engine.
    pub fn modules(&self, name: &str) -> Vec<(String, Module)> {
        let on_engine = self.named(name).filter(|(subgraph, _)| !subgraph.on_host);
        on_engine.map(|(it, name)| (name, emit::module(&it.graph))).collect()
    }

    /// The file name and text of what each stage of the lowering gave, before the MIL.
    pub fn lowering_texts(&self, spec: &KernelSpec) -> Vec<(String, String)> {
        let describe = |(subgraph, name): (&Subgraph, String)| {
            let Subgraph { inputs, outputs, graph, .. } = subgraph;
            format!("{name} on {}: {inputs:?} -> {outputs:?}\n{graph}", subgraph.unit())
        };
        let cut: Vec<String> = self.named(&spec.name).map(describe).collect();
        let mut texts = spec.unscaled_stages();
        texts.extend([("3-scaled", self.lowered.to_string()), ("4-cut", cut.join("\n"))]);
        let file = |(suffix, text)| (file_name(&spec.name, &format!("{suffix}.txt")), text);
        texts.into_iter().map(file).collect()
    }

    /// The kernel's useful arithmetic is shared among the subgraphs as their products are.
    pub fn placement(&self, spec: &KernelSpec) -> Vec<Placement> {
        let flops = |subgraph: &Subgraph| u128::from(subgraph.graph.flops());
        let total = self.subgraphs.iter().map(flops).sum::<u128>().max(1);
        let place = |(subgraph, name): (&Subgraph, String)| {
            let share = u128::from(spec.flops) * flops(subgraph) / total;
            Placement::new(name, subgraph.unit(), spec.calls * self.rounds, share as u64)
        };
        self.named(&spec.name).map(place).collect()
    }

    fn shape(&self, endpoint: Endpoint) -> Shape {
        let Lowered { graph, inputs, .. } = &self.lowered;
        match endpoint {
            Endpoint::Input(index) => inputs[index].shape,
            Endpoint::Output(index) => graph.shape(graph.outputs[index]),
            Endpoint::Inner(id) => graph.shape(id),
        }
    }

    /// The buffers that a runner needs of its own, but for packed inputs: values between subgraphs,
    /// and one sequence's part of each port if there are rounds.
    fn own_buffers(&self) -> HashMap<Endpoint, Shape> {
        let is_own = |endpoint: &Endpoint| match *endpoint {
            Endpoint::Input(index) => {
                self.rounds > 1 && self.lowered.inputs[index].span != Span::Whole
            }
            Endpoint::Output(_) => self.rounds > 1,
            Endpoint::Inner(_) => true,
        };
        let endpoints = self.subgraphs.iter().flat_map(|it| it.inputs.iter().chain(&it.outputs));
        endpoints.copied().filter(is_own).map(|endpoint| (endpoint, self.shape(endpoint))).collect()
    }

    /// The surfaces for those, each with the endpoints that view it. Values between subgraphs share one
    /// if they never live at once, or else the many programs of a long row would take quadratic memory.
    pub fn own_surfaces(&self) -> Vec<OwnSurface> {
        let (mut own, mut surfaces) = (self.own_buffers(), Vec::<OwnSurface>::new());
        for (index, subgraph) in self.subgraphs.iter().enumerate() {
            for &endpoint in subgraph.inputs.iter().chain(&subgraph.outputs) {
                let Some(shape) = own.remove(&endpoint) else { continue };
                let is_inner = matches!(endpoint, Endpoint::Inner(_));
                let last_reader =
                    self.subgraphs.iter().rposition(|it| it.inputs.contains(&endpoint));
                let busy_until = last_reader.filter(|_| is_inner).unwrap_or(usize::MAX);
                let free = surfaces.iter_mut().filter(|it| is_inner && it.busy_until < index);
                match free.min_by_key(|it| bytes_of(it.shape).abs_diff(bytes_of(shape))) {
                    Some(surface) => {
                        surface.shape =
                            std::cmp::max_by_key(surface.shape, shape, |&it| bytes_of(it));
                        surface.views.push((endpoint, shape));
                        surface.busy_until = busy_until;
                    }
                    None => surfaces.push(OwnSurface {
                        shape,
                        views: vec![(endpoint, shape)],
                        busy_until,
                    }),
                }
            }
        }
        surfaces
    }

    /// The bytes of activations that the host copies in one call.
    pub fn copied_activation_bytes(&self) -> u64 {
        let is_port = |endpoint: &Endpoint| !matches!(endpoint, Endpoint::Inner(_));
        let mut copied: Vec<Endpoint> = self.own_buffers().into_keys().filter(is_port).collect();
        for subgraph in &self.subgraphs {
            if subgraph.packing.is_some() {
                copied.extend(&subgraph.inputs);
                copied.extend(subgraph.outputs.iter().filter(|_| subgraph.outputs.len() > 1));
            } else if subgraph.on_host && self.form.is_some() {
                copied.extend(subgraph.inputs.iter().chain(&subgraph.outputs));
            }
        }
        let activations = copied.into_iter().filter(|&endpoint| self.is_activation(endpoint));
        activations.map(|endpoint| bytes_of(self.shape(endpoint))).sum::<u64>() * self.rounds as u64
    }

    fn is_activation(&self, endpoint: Endpoint) -> bool {
        let lowered = &self.lowered;
        match endpoint {
            Endpoint::Input(index) => {
                let input = &lowered.inputs[index];
                matches!(input.feed, Feed::Operand(_)) && input.span != Span::Whole
            }
            Endpoint::Output(index) => {
                index < lowered.result_count() && lowered.spans[index] != Span::Whole
            }
            Endpoint::Inner(_) => true,
        }
    }
}

/// A researcher's layer can have any name, and a file cannot.
pub fn file_name(name: &str, ending: &str) -> String {
    format!("{}.{ending}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}
