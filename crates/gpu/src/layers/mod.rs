//! Allocates a program's buffers, and binds each step of each call to them.

mod recurrent;

use std::sync::Arc;

use anetrain_ir::{Action, Heads, ParamId, Program, Rotation, Value};
use wgpu::Buffer;

use crate::context::Context;
use crate::kernels::{Grid, Kernel, attention_grids, product_grids};
use crate::launch::{Sequence, View, shape};
use crate::sizes::{Sizes, cache_row_bytes, row_bytes};
use crate::steps::{Attention, Elementwise, Place, Product, Step, Steps};
use crate::weights::{PackedWeights, Packing, Source};

/// The keys and values of one attention op.
pub(crate) struct Cache {
    pub heads: Heads,
    pub keys: Buffer,
    pub values: Buffer,
}

/// Columns of a buffer.
pub(crate) type Operand<'a> = (&'a Buffer, View);

/// A product whose operands are found. See [`Product`].
pub(crate) struct BoundProduct<'a> {
    pub x: Operand<'a>,
    pub norm: Option<(Buffer, f32)>,
    pub weights: Vec<Source>,
    pub gated: bool,
    pub residual: Option<Operand<'a>>,
    pub y: Operand<'a>,
}

/// One call of a function, with a buffer for each of its inputs and steps.
struct Frame {
    /// An index into the schedule's steps.
    call: usize,
    buffers: Vec<Buffer>,
}

impl Frame {
    fn operand(&self, place: Place) -> Operand<'_> {
        (&self.buffers[place.buffer], place.view)
    }
}

/// Collects the weights and caches that a program's launches need, as it makes those launches.
pub(crate) struct Binder<'a> {
    context: &'a Arc<Context>,
    program: &'a Program,
    sizes: &'a Sizes,
    /// The id and position of each token of a pass.
    pub tokens: Buffer,
    pub tensors: Vec<PackedWeights>,
    pub caches: Vec<Cache>,
    angles: Vec<(Rotation, bool, Buffer)>,
    /// Bound where a kernel has an input that this launch does not use.
    unused: Buffer,
}

impl<'a> Binder<'a> {
    pub fn new(context: &'a Arc<Context>, program: &'a Program, sizes: &'a Sizes) -> Self {
        Self {
            context,
            program,
            sizes,
            tokens: context.storage(8 * sizes.pass_tokens),
            tensors: Vec::new(),
            caches: Vec::new(),
            angles: Vec::new(),
            unused: context.storage(16),
        }
    }

    /// The embedding and every call, and the buffer that they leave the hidden state in.
    pub fn layers(&mut self) -> (Sequence, Buffer) {
        let (context, sizes) = (self.context, self.sizes);
        let activation = |width: usize| context.storage(sizes.pass_tokens * row_bytes(width));
        let (schedule, placed) = (&sizes.schedule, &sizes.buffers);
        let shared: Vec<Buffer> = placed.types.iter().map(|ty| activation(ty.width())).collect();
        // Calls of one function share its inner buffers.
        let inner =
            |steps: &Steps| steps.inner_widths().map(|width| width.map(activation)).collect();
        let inner: Vec<Vec<Option<Buffer>>> = sizes.functions.iter().map(inner).collect();
        let unused = self.unused.clone();
        let buffer =
            |&value: &usize| placed.of_value[value].map_or(&unused, |index| &shared[index]).clone();

        let mut sequence = Sequence::new(context, sizes.pass_tokens);
        for (call, step) in schedule.steps.iter().enumerate() {
            let function = match &step.action {
                Action::Call(callee) => callee.function,
                Action::Embed => {
                    self.embed(&mut sequence, ParamId(step.operands[0]), &buffer(&step.results[0]));
                    continue;
                }
                Action::Mask(_) => unreachable!("only a program that trains has masks"),
                Action::Score => return (sequence, buffer(&step.operands[0])),
                Action::ScoreGrad | Action::EmbedGrad(_) | Action::Finish(_) => break,
            };
            let Steps { steps, outputs } = &sizes.functions[function];
            let mut filled = inner[function].clone();
            for (&output, result) in outputs.iter().zip(&step.results) {
                filled[output] = Some(buffer(result));
            }
            let buffers = step.operands.iter().map(buffer).chain(filled.into_iter().flatten());
            let frame = Frame { call, buffers: buffers.collect() };
            for ((kernel, width), y) in steps.iter().zip(&frame.buffers[step.operands.len()..]) {
                self.step(&mut sequence, &frame, kernel, (y, View::whole(*width)));
            }
        }
        unreachable!("a forward pass ends with the score")
    }

    fn embed(&mut self, sequence: &mut Sequence, table: ParamId, rows: &Buffer) {
        let y = View::whole(self.program.param(table).ty.width());
        let table = self.tensor(vec![Source::Param(table)], Packing::Stacked);
        for shard in &self.tensors[table].shards {
            let words = shape(&[y], &[shard.first_row, shard.rows], &[]);
            let grid = Grid::per_item(Kernel::Embed, y.stride / 4);
            sequence.push(&[grid], &words, &[&self.tokens, &shard.buffer, rows]);
        }
    }

    fn step(&mut self, sequence: &mut Sequence, frame: &Frame, step: &Step, y: Operand<'_>) {
        match *step {
            Step::Product(ref product) => {
                let product = self.bind_product(frame, product, y);
                self.product(sequence, product);
            }
            Step::Attention(ref attention) => self.attention(sequence, frame, attention, y),
            Step::Elementwise(a, op) => self.elementwise(sequence, frame, a, op, y),
            Step::Norm { x, gain, epsilon } => {
                let schedule = &self.sizes.schedule;
                let size = Source::of(schedule, frame.call, gain).ty(schedule).width();
                let gain = self.vector(frame, gain, Packing::Vector);
                let words = shape(&[x.view, y.1], &[size], &[epsilon]);
                let grid = Grid::per_token(Kernel::Norm, x.view.width / size);
                sequence.push(&[grid], &words, &[&frame.buffers[x.buffer], &gain, y.0]);
            }
            Step::Rope { x, ref rotation, inverse } => {
                let (angles, pairs) = self.angles(Some(rotation), inverse);
                let words = shape(&[x.view, y.1], &[rotation.head_size, pairs], &[]);
                let grid = Grid::per_item(Kernel::Rope, x.view.width);
                let source = &frame.buffers[x.buffer];
                sequence.push(&[grid], &words, &[source, &self.tokens, &angles, y.0]);
            }
            Step::Conv { x, weight, taps } => {
                let weight = self.vector(frame, weight, Packing::Vector);
                self.conv(sequence, frame.operand(x), &weight, taps, y);
            }
            Step::DeltaRule(operands, heads) => {
                self.delta_rule(sequence, operands.map(|x| frame.operand(x)), heads, y)
            }
        }
    }

    fn bind_product<'f>(
        &mut self,
        frame: &'f Frame,
        product: &Product,
        y: Operand<'f>,
    ) -> BoundProduct<'f> {
        let source = |&weight: &Value| Source::of(&self.sizes.schedule, frame.call, weight);
        BoundProduct {
            x: frame.operand(product.x),
            weights: product.weights.iter().map(source).collect(),
            norm: product
                .norm
                .map(|(gain, epsilon)| (self.vector(frame, gain, Packing::Vector), epsilon)),
            gated: product.gated,
            residual: product.residual.map(|place| frame.operand(place)),
            y,
        }
    }

    /// One launch for each shard of the weights.
    pub fn product(&mut self, sequence: &mut Sequence, product: BoundProduct<'_>) {
        let BoundProduct { x, norm, weights, gated, residual, y } = product;
        let tensor =
            self.tensor(weights, if gated { Packing::Interleaved } else { Packing::Stacked });
        let (gain, epsilon) = norm.unwrap_or((self.unused.clone(), 0.0));
        let residual = residual.unwrap_or((&self.unused, View::default()));
        for shard in &self.tensors[tensor].shards {
            let skipped = if gated { shard.first_row / 2 } else { shard.first_row };
            let rest = |view: View| View { first: view.first + skipped, ..view };
            let views = [x.1, rest(y.1), rest(residual.1)];
            let words = shape(&views, &[shard.rows, gated.into()], &[epsilon]);
            let grids = product_grids(shard.rows, &self.context.limits);
            sequence.push(&grids, &words, &[x.0, &shard.buffer, &gain, residual.0, y.0]);
        }
    }

    fn attention(
        &mut self,
        sequence: &mut Sequence,
        frame: &Frame,
        op: &Attention,
        y: Operand<'_>,
    ) {
        let (context, heads) = (self.context, op.heads);
        let [q, k, v] = [op.q.0, op.k.0, op.v].map(|place| frame.operand(place));
        let bytes = self.sizes.capacity * cache_row_bytes(heads, &context.limits);
        let (keys, values) = (context.storage(bytes), context.storage(bytes));

        let (angles, pairs) = self.angles(op.k.1.as_ref(), false);
        let words = shape(&[k.1, v.1], &[pairs, heads.size], &[]);
        let grid = Grid::per_item(Kernel::Append, heads.key_value * heads.size.div_ceil(4));
        sequence.push(&[grid], &words, &[k.0, &self.tokens, &angles, v.0, &keys, &values]);
        let (angles, pairs) = self.angles(op.q.1.as_ref(), false);
        let scale = (heads.size as f32).sqrt().recip();
        let words = shape(
            &[q.1, y.1],
            &[pairs, heads.query, heads.key_value, heads.reach(self.sizes.capacity)],
            &[scale],
        );
        let grids = attention_grids(heads, &context.limits);
        sequence.push(&grids, &words, &[q.0, &self.tokens, &angles, &keys, &values, y.0]);
        self.caches.push(Cache { heads, keys, values });
    }

    fn elementwise(
        &mut self,
        sequence: &mut Sequence,
        frame: &Frame,
        a: Place,
        op: Elementwise,
        y: Operand<'_>,
    ) {
        let of = |place: Place| (frame.buffers[place.buffer].clone(), place.view);
        let every_row = View::default();
        // The codes are those of `elementwise.wgsl`.
        let (code, b, factor) = match op {
            Elementwise::Add(b) => (0, of(b), 0.0),
            Elementwise::AddBias(bias) => {
                (0, (self.vector(frame, bias, Packing::Vector), every_row), 0.0)
            }
            Elementwise::Mul(b) => (1, of(b), 0.0),
            Elementwise::Scale(factor) => (2, (self.unused.clone(), every_row), factor),
            Elementwise::SwiGlu(up) => (3, of(up), 0.0),
            Elementwise::Glu(gate) => (4, of(gate), 0.0),
            Elementwise::FakeQuant(scale) => {
                (5, (self.vector(frame, scale, Packing::Scale), every_row), 0.0)
            }
            Elementwise::ScaleBy(factor) => {
                (6, (self.vector(frame, factor, Packing::Vector), every_row), 0.0)
            }
        };
        let words = shape(&[a.view, b.1, y.1], &[code], &[factor]);
        let grid = Grid::per_item(Kernel::Elementwise, a.view.width);
        sequence.push(&[grid], &words, &[&frame.buffers[a.buffer], &b.0, y.0]);
    }

    /// An index into `tensors`. Equal requests share one, as a tied classifier and embedding do.
    fn tensor(&mut self, sources: Vec<Source>, packing: Packing) -> usize {
        let equal = |tensor: &PackedWeights| tensor.sources == sources && tensor.packing == packing;
        self.tensors.iter().position(equal).unwrap_or_else(|| {
            let schedule = &self.sizes.schedule;
            self.tensors.push(PackedWeights::new(self.context, schedule, sources, packing));
            self.tensors.len() - 1
        })
    }

    fn vector(&mut self, frame: &Frame, value: Value, packing: Packing) -> Buffer {
        let tensor =
            self.tensor(vec![Source::of(&self.sizes.schedule, frame.call, value)], packing);
        self.tensors[tensor].shards[0].buffer.clone()
    }

    /// A table of cosines and sines, and its pairs to a position. The host computes it, since a
    /// GPU's own sine is accurate only near zero.
    fn angles(&mut self, rotation: Option<&Rotation>, inverse: bool) -> (Buffer, usize) {
        let Some(rotation) = rotation else { return (self.unused.clone(), 0) };
        let pairs = rotation.frequencies.len();
        let known = self.angles.iter().find(|it| it.0 == *rotation && it.1 == inverse);
        if let Some((.., table)) = known {
            return (table.clone(), pairs);
        }
        let angle = |index: usize| {
            let (sin, cos) = rotation.sin_cos((index / pairs) as u32, index % pairs);
            [cos as f32, if inverse { -sin } else { sin } as f32]
        };
        let angles: Vec<[f32; 2]> = (0..self.sizes.capacity * pairs).map(angle).collect();
        let table = self.context.storage(size_of_val(&angles[..]));
        self.context.write(&table, &angles);
        self.angles.push((rotation.clone(), inverse, table.clone()));
        (table, pairs)
    }
}
