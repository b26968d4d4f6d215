//! The weights on the GPU, packed as the kernels read them.

use anetrain_ir::{
    Error, Function, ParamId, Program, Result, Schedule, Type, Value, Weights, int8, interpret,
};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use wgpu::Buffer;

use crate::context::Context;

/// A parameter, or what a call computes from its parameters alone, such as a merged adapter.
/// There `call` is an index into the schedule's steps, and `value` belongs to its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Param(ParamId),
    Derived { call: usize, value: Value },
}

impl Source {
    /// What `value` stands for in one call of its function.
    pub fn of(schedule: &Schedule, call: usize, value: Value) -> Self {
        let param = schedule.steps[call].operands.get(value.index());
        param.map_or(Self::Derived { call, value }, |&id| Self::Param(ParamId(id)))
    }

    pub fn ty(self, schedule: &Schedule) -> Type {
        match self {
            Self::Param(id) => schedule.types[id.0],
            Self::Derived { call, value } => function_of(schedule, call).ty(value),
        }
    }

    /// The parameters that it is made from.
    pub fn params(self, schedule: &Schedule) -> Vec<ParamId> {
        match self {
            Self::Param(id) => vec![id],
            Self::Derived { call, value } => {
                let inputs = function_of(schedule, call).inputs_of(value).into_iter();
                inputs.map(|input| ParamId(schedule.steps[call].operands[input.index()])).collect()
            }
        }
    }

    fn values(
        self,
        program: &Program,
        schedule: &Schedule,
        weights: &dyn Weights,
    ) -> Result<Vec<f32>> {
        match self {
            Self::Param(id) => weights.values(id, program.param(id)),
            Self::Derived { call, value } => {
                let function = function_of(schedule, call);
                let read =
                    |input| Self::of(schedule, call, input).values(program, schedule, weights);
                interpret::value_of(function, value, &function.inputs_of(value), read, &[])
            }
        }
    }
}

fn function_of(schedule: &Schedule, call: usize) -> &Function {
    &schedule.functions[schedule.steps[call].callee().expect("the step is a call").function]
}

/// How a tensor's sources are laid out. Rows are padded with zeros to a multiple of four columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Matrices one after another, each padded to a multiple of four rows.
    Stacked,
    /// Two matrices whose rows alternate.
    Interleaved,
    /// A vector or a convolution's taps, in f32.
    Vector,
    /// An int8 scale and its fp16 reciprocal, in f32.
    Scale,
}

/// As many rows of a tensor as one binding can hold.
pub(crate) struct Shard {
    pub first_row: usize,
    pub rows: usize,
    pub buffer: Buffer,
}

/// One or more sources, packed together for one launch to read.
pub(crate) struct PackedWeights {
    pub sources: Vec<Source>,
    pub packing: Packing,
    pub shards: Vec<Shard>,
    /// For each source, the row that its first row becomes.
    starts: Vec<usize>,
    /// Whether the elements are f16.
    half: bool,
    row_bytes: usize,
}

impl PackedWeights {
    /// Allocates the tensor; [`PackedWeights::upload`] fills it.
    pub fn new(
        context: &Context,
        schedule: &Schedule,
        sources: Vec<Source>,
        packing: Packing,
    ) -> Self {
        let heights: Vec<usize> =
            sources.iter().map(|source| source.ty(schedule).dims(0).0).collect();
        let stacked =
            |count: usize| heights[..count].iter().map(|rows| rows.next_multiple_of(4)).sum();
        let (starts, rows) = match packing {
            Packing::Stacked => ((0..sources.len()).map(stacked).collect(), stacked(sources.len())),
            Packing::Interleaved => (vec![0, 1], (2 * heights[0]).next_multiple_of(4)),
            Packing::Vector | Packing::Scale => (vec![0], heights[0]),
        };
        let half =
            context.limits.half && matches!(packing, Packing::Stacked | Packing::Interleaved);
        let row_bytes =
            sources[0].ty(schedule).width().next_multiple_of(4) * if half { 2 } else { 4 };
        let shard_rows = (context.limits.buffer_bytes / row_bytes / 4).max(1) * 4;
        let shard = |first_row: usize| {
            let rows = shard_rows.min(rows - first_row);
            Shard { first_row, rows, buffer: context.storage(rows * row_bytes) }
        };
        let shards = (0..rows).step_by(shard_rows).map(shard).collect();
        Self { sources, packing, shards, starts, half, row_bytes }
    }

    /// For each row of a source that lies in `shard`: its index, and where its bytes start there.
    fn rows_in(
        &self,
        shard: &Shard,
        source: usize,
        height: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let step = if self.packing == Packing::Interleaved { 2 } else { 1 };
        (0..height).filter_map(move |row| {
            let local = (self.starts[source] + row * step).checked_sub(shard.first_row)?;
            (local < shard.rows).then_some((row, local * self.row_bytes))
        })
    }

    pub fn upload(
        &self,
        context: &Context,
        program: &Program,
        schedule: &Schedule,
        weights: &dyn Weights,
    ) -> Result<()> {
        let read = |source: &Source| {
            let mut values = source.values(program, schedule, weights)?;
            if self.packing == Packing::Scale {
                values.push(int8::round_half_away(1.0 / values[0]));
            } else if self.half && values.iter().any(|x| x.abs() > f16::MAX.to_f32()) {
                let name = &program.param(source.params(schedule)[0]).name;
                return Err(Error::Numeric(format!(
                    "{name} has values too large for the GPU's f16 weights; use --device cpu"
                )));
            }
            Ok((values, source.ty(schedule).dims(0).0))
        };
        let sources = self.sources.iter().map(read).collect::<Result<Vec<_>>>()?;
        for shard in &self.shards {
            let mut words = vec![0u32; shard.rows * self.row_bytes / 4];
            for (index, (values, height)) in sources.iter().enumerate() {
                let width = values.len() / height;
                for (row, start) in self.rows_in(shard, index, *height) {
                    self.encode(&values[row * width..][..width], &mut words[start / 4..]);
                }
            }
            context.write(&shard.buffer, &words);
            // wgpu holds a copy of each write until it is done, which would double the model.
            context.wait()?;
        }
        Ok(())
    }

    /// Copies one of the sources back, as the GPU holds it.
    pub fn download(
        &self,
        context: &Context,
        schedule: &Schedule,
        source: usize,
        into: &mut [f32],
    ) -> Result<()> {
        let (height, width) = self.sources[source].ty(schedule).dims(0);
        for shard in &self.shards {
            let mut words = vec![0u32; shard.rows * self.row_bytes / 4];
            let staging = context.staging(4 * words.len());
            context.download(context.encoder(), [&shard.buffer, &staging], &mut words)?;
            for (row, start) in self.rows_in(shard, source, height) {
                self.decode(&words[start / 4..], &mut into[row * width..][..width]);
            }
        }
        Ok(())
    }

    fn encode(&self, row: &[f32], words: &mut [u32]) {
        if self.half {
            let bits: &mut [u16] = bytemuck::cast_slice_mut(words);
            bits[..row.len()].reinterpret_cast_mut::<f16>().convert_from_f32_slice(row);
        } else {
            words[..row.len()].copy_from_slice(bytemuck::cast_slice(row));
        }
    }

    fn decode(&self, words: &[u32], row: &mut [f32]) {
        if self.half {
            let bits: &[u16] = bytemuck::cast_slice(words);
            bits[..row.len()].reinterpret_cast::<f16>().convert_to_f32_slice(row);
        } else {
            row.copy_from_slice(bytemuck::cast_slice(&words[..row.len()]));
        }
    }
}
