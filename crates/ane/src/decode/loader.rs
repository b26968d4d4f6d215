//! Builds the kernels of a model that is cut into pieces.

use std::sync::Arc;

use anetrain_ir::{Function, Heads, ParamId, Program, Result, Type, Weights};
use anetrain_kernels::recurrent::ConvState;

use super::pieces::{CutModel, Piece};
use super::recurrence::Recurrence;
use crate::buffer::{Buffer, ScaledBuffer};
use crate::constants::{ConstantWeight, constant_classifier, logits_function};
use crate::engine::Engine;
use crate::form::Form;
use crate::graph::{ALIGN, MOST_ROWS};
use crate::host;
use crate::kernel::Kernel;
use crate::kernel_spec::{KernelSpec, Work};
use crate::lower::{Geometry, port_shape};
use crate::parameters::Parameter;
use crate::self_check::checked_kernel;
use crate::sharding::Sharding;
use crate::tables::Tables;

/// The narrowest port that needs no padding. A single token is repeated to fill it.
pub const CHUNK: Geometry = Geometry { sequences: 1, seq: ALIGN };
pub const SHORTEST_CACHE: usize = 128;
/// Reports of the limit range from 112 to 128, and other processes count too (R10).
const MOST_PROGRAMS: usize = 50;

/// How one piece runs.
pub enum Step {
    OnEngine(Call),
    /// With the state that a sequence starts from, and the buffer for the result.
    OnHost(Recurrence, Buffer),
}

pub struct Call {
    /// An index into the loader's kernels or, for attention, into a bucket's.
    pub kernel: usize,
    /// The operands after the activations. There are none if weights are compiled in.
    pub weights: Vec<ScaledBuffer>,
    pub results: Vec<Buffer>,
}

/// Attention over caches of one length.
pub struct Bucket {
    pub length: usize,
    pub tables: Tables,
    /// One for each shape of heads in the model.
    pub kernels: Vec<Kernel>,
}

/// A bucket for each power of two, up to the first that holds `capacity` tokens.
pub fn buckets(engine: &Arc<Engine>, shapes: &[Heads], capacity: usize) -> Result<Vec<Bucket>> {
    let bucket = |length| {
        let (mut tables, mut kernels) = (Tables::new(CHUNK), Vec::new());
        for (index, &heads) in shapes.iter().enumerate() {
            let name = format!("attend_{index}_over_{length}");
            let work = Work::CachedAttention { heads, length };
            kernels.push(build(engine, name, work, &mut tables)?);
        }
        Ok(Bucket { length, tables, kernels })
    };
    let double = |&length: &usize| (length < capacity).then_some(2 * length);
    std::iter::successors(Some(SHORTEST_CACHE), double).map(bucket).collect()
}

fn build(engine: &Arc<Engine>, name: String, work: Work, tables: &mut Tables) -> Result<Kernel> {
    let spec = KernelSpec::alone(name, work, CHUNK);
    let mut kernel = checked_kernel(engine, spec, tables)?;
    kernel.free_unused();
    Ok(kernel)
}

/// Builds the kernels that have weights.
pub struct Loader<'a> {
    engine: &'a Arc<Engine>,
    program: &'a Program,
    weights: &'a dyn Weights,
    compiles_in: bool,
    pub tables: Tables,
    pub kernels: Vec<Kernel>,
}

impl<'a> Loader<'a> {
    /// `programs` is how many there would be in all, if no two parts shared one.
    pub fn new(
        engine: &'a Arc<Engine>,
        program: &'a Program,
        weights: &'a dyn Weights,
        programs: usize,
    ) -> Self {
        // The later forms take several programs for each part.
        let compiles_in = programs <= MOST_PROGRAMS && engine.options.form == Form::Fused;
        let tables = Tables::new(CHUNK);
        Self { engine, program, weights, compiles_in, tables, kernels: Vec::new() }
    }

    pub fn parameter(&self, id: ParamId) -> Result<Parameter> {
        let sharding = Sharding::of(self.program, id, MOST_ROWS);
        Parameter::load(self.engine, self.program, id, sharding, self.weights, None)
    }

    fn surfaces(&self, id: ParamId) -> Result<Vec<ScaledBuffer>> {
        self.parameter(id)?.shards()
    }

    pub fn step(&mut self, piece: &Piece, cut: &CutModel) -> Result<Step> {
        let result = |width| self.engine.buffer(port_shape(Type::Activation(width), CHUNK));
        let (function, inputs, params) = match piece {
            Piece::Weighted { function, inputs, params, .. } => (function, inputs, params),
            Piece::Attention { shape, .. } => {
                let heads = cut.head_shapes[*shape];
                let results = vec![result(heads.query * heads.size)?];
                return Ok(Step::OnEngine(Call { kernel: *shape, weights: Vec::new(), results }));
            }
            Piece::Conv { weight, params, .. } => {
                let inputs =
                    params.iter().map(|&id| self.weights.values(id, self.program.param(id)));
                let values = host::run(weight, inputs.collect::<Result<_>>()?, &[]).remove(0);
                let (width, taps) = weight.ty(weight.outputs()[0]).dims(0);
                return Ok(Step::OnHost(
                    Recurrence::Conv { state: ConvState::new(values, taps), width },
                    result(width)?,
                ));
            }
            &Piece::DeltaRule { heads, .. } => {
                let state = vec![0.0; heads.state_elements()];
                return Ok(Step::OnHost(
                    Recurrence::DeltaRule { state, heads },
                    result(heads.widths()[2])?,
                ));
            }
        };
        let (mut constants, mut weights) = (vec![None; inputs.len()], Vec::new());
        for &id in params {
            if self.compiles_in {
                let values = self.weights.values(id, self.program.param(id))?;
                constants.push(Some(ConstantWeight::new(values)));
            } else {
                weights.extend(self.surfaces(id)?);
            }
        }
        let name = format!("decode_part_{}", self.kernels.len());
        self.share_or_build(name, function, constants, weights).map(Step::OnEngine)
    }

    pub fn logits(&mut self, embedding: &Parameter) -> Result<Call> {
        let id = self.program.classifier;
        let sharding = Sharding::of(self.program, id, MOST_ROWS);
        let (constants, weights) = if self.compiles_in {
            (constant_classifier(self.program, self.weights)?, Vec::new())
        } else if id == self.program.embedding {
            (Vec::new(), embedding.shards()?)
        } else {
            (Vec::new(), self.surfaces(id)?)
        };
        self.share_or_build("decode_logits".into(), &logits_function(sharding), constants, weights)
    }

    fn share_or_build(
        &mut self,
        name: String,
        function: &Function,
        constants: Vec<Option<ConstantWeight>>,
        weights: Vec<ScaledBuffer>,
    ) -> Result<Call> {
        let is_equal = |kernel: &Kernel| {
            kernel.spec.function_work().is_some_and(|it| it.function == *function)
        };
        let kernel = match self.kernels.iter().position(is_equal).filter(|_| !self.compiles_in) {
            Some(equal) => equal,
            None => {
                let work = Work::function(function.clone(), constants);
                self.kernels.push(build(self.engine, name, work, &mut self.tables)?);
                self.kernels.len() - 1
            }
        };
        let results = self.engine.buffers(&self.kernels[kernel].spec.result_shapes())?;
        Ok(Call { kernel, weights, results })
    }
}
