//! Generation: a chunk of tokens at a time, with keys and values kept in surfaces.
//!
//! The model is cut at each op in which tokens meet. The parts between have the weights, as constants of 1×1
//! convolutions while the limit on loaded programs allows. Attention itself has none, so all
//! layers share one program for each length of cache. Nothing compiles after start-up.

mod attention;
mod cache;
mod loader;
mod pieces;
mod recurrence;

use std::collections::HashMap;
use std::sync::Arc;

use anetrain_ir::{
    Decoder, Error, KvCache, ParamId, Program, Result, Type, Weights, check_capacity, check_feed,
};

use crate::buffer::{Buffer, ScaledBuffer};
use crate::engine::Engine;
use crate::kernel::{CallSite, Kernel};
use crate::lower::port_shape;
use crate::parameters::Parameter;
use crate::tables::Tables;
use attention::{Attention, Chunk};
use cache::Caches;
use loader::{Bucket, CHUNK, Call, Loader, SHORTEST_CACHE, Step, buckets};
use pieces::{CutModel, Piece};

/// The longest axis of any chip (R11).
const LONGEST_CACHE: usize = 65536;

pub struct Generator {
    engine: Arc<Engine>,
    cut: CutModel,
    vocabulary: usize,
    capacity: usize,
    position: usize,
    /// For each of the cut model's lookups: its table, and the buffer for its rows.
    lookups: Vec<(Parameter, Buffer)>,
    tables: Tables,
    kernels: Vec<Kernel>,
    /// For each piece.
    steps: Vec<Step>,
    logits: Call,
    buckets: Vec<Bucket>,
    /// One for each attention op, as `caches` has.
    attentions: Vec<Attention>,
    caches: Caches,
}

impl Generator {
    pub fn load(
        engine: Arc<Engine>,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Self> {
        program.verify()?;
        if capacity > LONGEST_CACHE {
            return Err(Error::Unsupported(format!(
                "the Neural Engine generates sequences of up to {LONGEST_CACHE} tokens, not \
                 {capacity}; lower --max-tokens, or use --device cpu"
            )));
        }
        let cut = CutModel::new(program);
        let buckets = buckets(&engine, &cut.head_shapes, capacity)?;
        let parts = cut.pieces.iter().filter(|it| matches!(it, Piece::Weighted { .. })).count();
        let programs = parts + buckets.len() * cut.head_shapes.len() + 1;
        let mut loader = Loader::new(&engine, program, weights, programs);
        let steps =
            cut.pieces.iter().map(|piece| loader.step(piece, &cut)).collect::<Result<_>>()?;
        let lookup = |&(_, table): &(_, ParamId)| {
            let rows = port_shape(Type::Activation(program.param(table).ty.width()), CHUNK);
            Ok((loader.parameter(table)?, engine.buffer(rows)?))
        };
        let lookups: Vec<(Parameter, Buffer)> =
            cut.lookups.iter().map(lookup).collect::<Result<_>>()?;
        let logits = loader.logits(&lookups[0].0)?;
        let Loader { tables, kernels, .. } = loader;
        engine.free_scratch();
        let (mut all_heads, mut attentions) = (Vec::new(), Vec::new());
        for piece in &cut.pieces {
            if let Piece::Attention { shape, biases, .. } = piece {
                let heads = cut.head_shapes[*shape];
                all_heads.push(heads);
                attentions.push(Attention::load(
                    &engine,
                    heads,
                    biases.as_ref(),
                    program,
                    weights,
                )?);
            }
        }
        Ok(Self {
            attentions,
            caches: Caches::new(&engine, all_heads.into_iter(), SHORTEST_CACHE)?,
            vocabulary: program.vocabulary(),
            position: 0,
            engine,
            cut,
            capacity,
            lookups,
            tables,
            kernels,
            steps,
            logits,
            buckets,
        })
    }

    /// The bucket for `tokens` positions. The caches move to it if theirs is too short.
    fn make_room(&mut self, tokens: usize) -> Result<usize> {
        let bucket =
            self.buckets.partition_point(|bucket| bucket.length < tokens.max(self.caches.length));
        if self.buckets[bucket].length > self.caches.length {
            self.caches.grow(&self.engine, self.buckets[bucket].length)?;
            let kernels = self.buckets.iter_mut().flat_map(|bucket| &mut bucket.kernels);
            kernels.for_each(|kernel| kernel.runner.forget_requests());
        }
        Ok(bucket)
    }

    /// Appends at most a chunk of tokens, and returns their last hidden state.
    fn feed_chunk(&mut self, tokens: &[u32]) -> Result<ScaledBuffer> {
        let bucket = self.make_room(self.position + tokens.len())?;
        let bucket = &mut self.buckets[bucket];
        let real = |column: usize| column.min(tokens.len() - 1);
        let positions: Vec<u32> =
            (0..CHUNK.seq).map(|column| (self.position + real(column)) as u32).collect();
        self.tables.set_positions(&positions)?;
        bucket.tables.set_positions(&positions)?;

        let (chunk, mut values) =
            (Chunk { positions: &positions, tokens: tokens.len() }, HashMap::new());
        for ((input, _), (table, rows)) in self.cut.lookups.iter().zip(&self.lookups) {
            values.insert(*input, chunk.store(table.embed(tokens)?, rows)?);
        }
        let mut layers = self.attentions.iter_mut().zip(&mut self.caches.layers);
        for (index, (piece, step)) in self.cut.pieces.iter().zip(&mut self.steps).enumerate() {
            match (piece, step) {
                (Piece::Conv { x, output, .. }, Step::OnHost(state, result)) => {
                    values.insert(*output, state.advance(&[&values[x]], &chunk, result)?);
                }
                (Piece::DeltaRule { operands, output, .. }, Step::OnHost(state, result)) => {
                    values.insert(
                        *output,
                        state.advance(&operands.map(|it| &values[&it]), &chunk, result)?,
                    );
                }
                (Piece::Weighted { name, inputs, outputs, .. }, Step::OnEngine(step)) => {
                    let activations = inputs.iter().map(|input| &values[input]);
                    let operands: Vec<ScaledBuffer> =
                        activations.chain(&step.weights).cloned().collect();
                    let kernel = &mut self.kernels[step.kernel];
                    let results = kernel.run(CallSite { index, name }, &operands, &step.results)?;
                    values.extend(outputs.iter().copied().zip(results));
                }
                (Piece::Attention { name, operands, output, .. }, Step::OnEngine(step)) => {
                    let (attention, cache) = layers.next().expect("one for each attention op");
                    let queries =
                        attention.append(cache, operands.map(|it| &values[&it]), &chunk, name)?;
                    let call = (&mut bucket.kernels[step.kernel], CallSite { index, name });
                    values.insert(
                        *output,
                        attention.attend(call, cache, queries, &chunk, &step.results[0])?,
                    );
                }
                _ => unreachable!("the step of another piece"),
            }
        }
        self.position += tokens.len();
        Ok(values[&self.cut.output].clone())
    }
}

impl Decoder for Generator {
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        check_feed(tokens, logits, self.position, self.capacity, self.vocabulary)?;
        let mut operands = Vec::new();
        for chunk in tokens.chunks(CHUNK.seq) {
            operands = vec![self.feed_chunk(chunk)?];
        }
        operands.extend_from_slice(&self.logits.weights);
        let site = CallSite { index: 0, name: "the classifier" };
        let shards = self.kernels[self.logits.kernel].run(site, &operands, &self.logits.results)?;
        for (shard, into) in shards.iter().zip(logits.chunks_mut(shards[0].buffer.rows)) {
            // The last column is the last token, or a repeat of it.
            let factor = shard.scale.factor().recip();
            shard.buffer.read(|data| {
                for (logit, row) in into.iter_mut().zip(data.chunks(CHUNK.seq)) {
                    *logit = row[CHUNK.seq - 1].to_f32() * factor;
                }
            })?;
        }
        Ok(())
    }

    fn position(&self) -> usize {
        self.position
    }

    fn truncate(&mut self, position: usize) {
        self.position = self.position.min(position);
    }

    fn adopt_cache(
        &mut self,
        tokens: usize,
        fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        check_capacity(tokens, self.capacity)?;
        self.position = 0;
        self.make_room(tokens)?;
        self.caches.adopt(fill)?;
        let mut layers = self.attentions.iter_mut().zip(&mut self.caches.layers);
        layers.try_for_each(|(attention, cache)| attention.adopt(cache, tokens))?;
        self.position = tokens;
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.engine.take_notices()
    }
}
