//! A unit of work that becomes one kernel, and the forms that it can take.

use anetrain_ir::{Function, Heads};

use crate::form::{Form, Stage};
use crate::graph::Shape;
use crate::lower::{self, Geometry, Known, Lowered};

#[derive(Clone)]
pub struct Recipe {
    /// Unique among the recipes of a program.
    pub name: String,
    pub work: Work,
    pub geometry: Geometry,
    /// How often it runs in a micro-batch.
    pub calls: usize,
    /// Useful multiplies and adds over all of those calls.
    pub flops: u64,
}

#[derive(Clone)]
pub enum Work {
    /// A function, and the values of those of its inputs that are compiled in.
    Function(Function, Vec<Option<Known>>),
    ClassifierForward {
        rows: usize,
        width: usize,
        training: bool,
    },
    ClassifierBackward {
        rows: usize,
        width: usize,
        trained: bool,
    },
    CachedAttention {
        heads: Heads,
        length: usize,
    },
}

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

impl Recipe {
    pub fn lower(&self) -> Lowered {
        self.lower_for(self.geometry)
    }

    fn lower_for(&self, geometry: Geometry) -> Lowered {
        match self.work {
            Work::Function(ref function, ref known) => lower::lower(function, geometry, known),
            Work::ClassifierForward { rows, width, training } => {
                lower::classifier_forward(rows, width, training, geometry)
            }
            Work::ClassifierBackward { rows, width, trained } => {
                lower::classifier_backward(rows, width, trained, geometry)
            }
            Work::CachedAttention { heads, length } => {
                lower::cached_attention(heads, length, geometry)
            }
        }
    }

    pub fn result_shapes(&self) -> Vec<Shape> {
        if let Work::Function(function, _) = &self.work {
            return function
                .outputs()
                .iter()
                .map(|&output| lower::port_shape(function.ty(output), self.geometry))
                .collect();
        }
        let lowered = self.lower();
        lowered.output_shapes()[..lowered.result_count()].to_vec()
    }

    /// `whole` is what [`Recipe::lower`] gave.
    pub fn layout(&self, whole: &Lowered, form: Option<Form>) -> Layout {
        let rounds = if form > Some(Form::Auto) { self.geometry.sequences } else { 1 };
        let lowered = if rounds == 1 {
            whole.clone()
        } else {
            self.lower_for(Geometry { sequences: 1, ..self.geometry })
        };
        assert!(
            lowered.scaling == whole.scaling,
            "scaling does not depend on the number of sequences"
        );
        let stages = match form {
            Some(form) => form.stages(&lowered.graph),
            None => vec![Stage::whole(&lowered.graph, true)],
        };
        Layout { form, lowered, stages, rounds }
    }
}

impl Layout {
    /// The name of each stage of a recipe with this name.
    fn stage_names(&self, name: &str) -> Vec<String> {
        match (self.form, self.stages.len()) {
            (None | Some(Form::Auto), _) => vec![name.to_owned()],
            (Some(form), count) => {
                (1..=count).map(|number| format!("{name}_{form}_{number}")).collect()
            }
        }
    }

    /// The file name and program of each stage that runs on the engine.
    pub fn modules(&self, name: &str) -> Vec<(String, anetrain_mil::Module)> {
        // A researcher's layer can have any name.
        let file = |name: String| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_") + ".mil";
        let stages =
            self.stages.iter().zip(self.stage_names(name)).filter(|(stage, _)| !stage.on_host);
        stages.map(|(stage, name)| (file(name), crate::emit::module(&stage.graph))).collect()
    }

    pub fn placement(&self, recipe: &Recipe) -> Vec<anetrain_ir::Placement> {
        let total = self.stages.iter().map(|stage| stage.graph.flops()).sum::<u64>().max(1);
        let place = |(stage, name): (&Stage, String)| anetrain_ir::Placement {
            name,
            unit: if stage.on_host { "cpu" } else { "ane" },
            calls: recipe.calls * self.rounds,
            flops: (u128::from(recipe.flops) * u128::from(stage.graph.flops()) / u128::from(total))
                as u64,
        };
        self.stages.iter().zip(self.stage_names(&recipe.name)).map(place).collect()
    }
}
