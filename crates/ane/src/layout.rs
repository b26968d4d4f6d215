//! A recipe cut into stages, and all that can be said of them before anything is compiled.

use std::collections::HashMap;

use anetrain_ir::Placement;
use anetrain_mil::Module;

use crate::buffer::bytes_of;
use crate::emit;
use crate::form::{Form, Stage, Wire};
use crate::graph::Shape;
use crate::lower::{Feed, Geometry, Lowered, Span};
use crate::recipe::Recipe;

/// A recipe in one form, or on the CPU.
pub struct Layout {
    /// `None` on the CPU.
    pub form: Option<Form>,
    /// What the stages were cut from. It may be for fewer sequences than the recipe.
    pub lowered: Lowered,
    pub stages: Vec<Stage>,
    /// How many times the stages run in one call.
    pub rounds: usize,
}

impl Layout {
    /// `whole` is what [`Recipe::lower`] gave.
    pub fn new(recipe: &Recipe, whole: &Lowered, form: Option<Form>) -> Self {
        let rounds = match form {
            None | Some(Form::Auto) => 1,
            Some(Form::Plain | Form::Packed) => recipe.geometry.sequences,
        };
        let lowered = if rounds == 1 {
            whole.clone()
        } else {
            recipe.lower_for(Geometry { sequences: 1, ..recipe.geometry })
        };
        assert!(
            lowered.scaling == whole.scaling,
            "scaling does not depend on the number of sequences"
        );
        let stages = match form {
            Some(form) => form.stages(&lowered.graph),
            None => vec![Stage::whole(&lowered.graph, true)],
        };
        Self { form, lowered, stages, rounds }
    }

    /// The name of each stage of a recipe with this name.
    fn stage_names(&self, name: &str) -> Vec<String> {
        match self.form {
            None | Some(Form::Auto) => vec![name.to_owned()],
            Some(form) => {
                (1..=self.stages.len()).map(|number| format!("{name}_{form}_{number}")).collect()
            }
        }
    }

    /// The file name and program of each stage that runs on the engine.
    pub fn modules(&self, name: &str) -> Vec<(String, Module)> {
        // A researcher's layer can have any name.
        let file = |name: String| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_") + ".mil";
        let stages =
            self.stages.iter().zip(self.stage_names(name)).filter(|(stage, _)| !stage.on_host);
        stages.map(|(stage, name)| (file(name), emit::module(&stage.graph))).collect()
    }

    pub fn placement(&self, recipe: &Recipe) -> Vec<Placement> {
        let total = self.stages.iter().map(|stage| stage.graph.flops()).sum::<u64>().max(1);
        let share = |stage: &Stage| {
            u128::from(recipe.flops) * u128::from(stage.graph.flops()) / u128::from(total)
        };
        let place = |(stage, name): (&Stage, String)| Placement {
            name,
            unit: if stage.on_host { "cpu" } else { "ane" },
            calls: recipe.calls * self.rounds,
            flops: share(stage) as u64,
        };
        self.stages.iter().zip(self.stage_names(&recipe.name)).map(place).collect()
    }

    fn shape(&self, wire: Wire) -> Shape {
        let Lowered { graph, inputs, .. } = &self.lowered;
        match wire {
            Wire::Input(index) => inputs[index].shape,
            Wire::Output(index) => graph.shape(graph.outputs[index]),
            Wire::Inner(id) => graph.shape(id),
        }
    }

    /// The buffers that a route needs of its own, but for packed inputs: values between stages,
    /// and one sequence's part of each port if there are rounds.
    pub fn own_buffers(&self) -> HashMap<Wire, Shape> {
        let is_own = |wire: &Wire| match *wire {
            Wire::Input(index) => self.rounds > 1 && self.lowered.inputs[index].span != Span::Whole,
            Wire::Output(_) => self.rounds > 1,
            Wire::Inner(_) => true,
        };
        let wires = self.stages.iter().flat_map(|stage| stage.inputs.iter().chain(&stage.outputs));
        wires.copied().filter(is_own).map(|wire| (wire, self.shape(wire))).collect()
    }

    /// The bytes of activations that the host copies in one call.
    pub fn copied_activation_bytes(&self) -> u64 {
        let is_port = |wire: &Wire| !matches!(wire, Wire::Inner(_));
        let mut copied: Vec<Wire> = self.own_buffers().into_keys().filter(is_port).collect();
        for stage in &self.stages {
            if stage.packing.is_some() {
                copied.extend(&stage.inputs);
            } else if stage.on_host && self.form.is_some() {
                copied.extend(stage.inputs.iter().chain(&stage.outputs));
            }
        }
        let activations = copied.into_iter().filter(|&wire| self.is_activation(wire));
        activations.map(|wire| bytes_of(self.shape(wire))).sum::<u64>() * self.rounds as u64
    }

    fn is_activation(&self, wire: Wire) -> bool {
        let lowered = &self.lowered;
        match wire {
            Wire::Input(index) => {
                let input = &lowered.inputs[index];
                matches!(input.feed, Feed::Operand(_)) && input.span != Span::Whole
            }
            Wire::Output(index) => {
                index < lowered.result_count() && lowered.spans[index] != Span::Whole
            }
            Wire::Inner(_) => true,
        }
    }
}
