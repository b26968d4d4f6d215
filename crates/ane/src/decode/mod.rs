//! Generation: a chunk of tokens at a time, of one sequence or of several, with keys and values kept in surfaces.
//!
//! The model is cut at each op in which tokens meet. The parts between have the weights, as constants of 1×1
//! convolutions while the limit on loaded programs allows. Attention itself has none, so all
//! layers share one program for each length of cache. Nothing compiles after start-up.

mod attention;
mod cache;
mod chunk;
mod loader;
mod pieces;
mod recurrence;

use std::collections::HashMap;
use std::sync::Arc;

use anetrain_ir::{
    Decoder, Error, Feed, Heads, KvCache, MOST_SEQUENCES, ParamId, Program, Result, Type, Weights,
    check_capacity, check_feeds,
};

use crate::buffer::{Buffer, ScaledBuffer};
use crate::engine::Engine;
use crate::kernel::{CallSite, Kernel};
use crate::lower::port_shape;
use crate::parameters::Parameter;
use crate::tables::Tables;
use attention::Attention;
use cache::{Cache, Caches};
use chunk::Chunk;
use loader::{Bucket, CHUNK, Call, Loader, SHORTEST_CACHE, Step, buckets};
use pieces::{CutModel, Piece};
use recurrence::Recurrence;

/// The longest axis of any chip (R11).
const LONGEST_CACHE: usize = 65536;

pub struct Generator {
    engine: Arc<Engine>,
    cut: CutModel,
    vocabulary: usize,
    capacity: usize,
    /// For each of the cut model's lookups: its table, and the buffer for its rows.
    lookups: Vec<(Parameter, Buffer)>,
    tables: Tables,
    kernels: Vec<Kernel>,
    /// For each piece.
    steps: Vec<Step>,
    logits: Call,
    buckets: Vec<Bucket>,
    /// One for each attention op, with its heads.
    attentions: Vec<Attention>,
    all_heads: Vec<Heads>,
    /// Each is made when it is first used.
    sequences: Vec<Sequence>,
}

struct Sequence {
    position: usize,
    caches: Caches,
    /// For each piece that runs on the host.
    recurrences: Vec<Recurrence>,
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
            all_heads,
            sequences: Vec::new(),
            vocabulary: program.vocabulary(),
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

    /// The first bucket that holds `tokens` positions, and is as long as the caches of these sequences.
    /// Their caches move to its length.
    fn make_room(&mut self, sequences: &[usize], tokens: usize) -> Result<usize> {
        while sequences.iter().any(|&sequence| sequence >= self.sequences.len()) {
            let states = self.steps.iter().filter_map(|step| match step {
                Step::OnHost(state, _) => Some(state.clone()),
                Step::OnEngine(_) => None,
            });
            let caches = Caches::new(&self.engine, self.all_heads.iter().copied(), SHORTEST_CACHE)?;
            self.sequences.push(Sequence { position: 0, caches, recurrences: states.collect() });
        }
        let longest =
            sequences.iter().map(|&it| self.sequences[it].caches.length).fold(tokens, usize::max);
        let bucket = self.buckets.partition_point(|bucket| bucket.length < longest);
        for &sequence in sequences {
            let (caches, length) =
                (&mut self.sequences[sequence].caches, self.buckets[bucket].length);
            if caches.length < length {
                caches.grow(&self.engine, length)?;
                let kernels = self.buckets.iter_mut().flat_map(|bucket| &mut bucket.kernels);
                kernels.for_each(|kernel| kernel.runner.forget_requests());
            }
        }
        Ok(bucket)
    }

    /// Appends a chunk's tokens to their sequences, and returns their last hidden state.
    fn feed_chunk(&mut self, chunk: &Chunk) -> Result<ScaledBuffer> {
        let numbers: Vec<usize> = chunk.spans.iter().map(|span| span.sequence).collect();
        let longest = chunk.spans.iter().map(|span| span.positions.end).max().unwrap_or(0);
        let bucket = self.make_room(&numbers, longest)?;
        let bucket = &mut self.buckets[bucket];
        self.tables.set_positions(&chunk.positions)?;
        bucket.tables.set_positions(&chunk.positions)?;

        let mut values = HashMap::new();
        for ((input, _), (table, rows)) in self.cut.lookups.iter().zip(&self.lookups) {
            values.insert(*input, chunk.store(table.embed(&chunk.tokens)?, rows)?);
        }
        let mut unused: Vec<_> = self.sequences.iter_mut().map(Some).collect();
        let mut sequences: Vec<&mut Sequence> =
            numbers.iter().filter_map(|&it| unused[it].take()).collect();
        let (mut attentions, mut recurrence) = (self.attentions.iter_mut().enumerate(), 0);
        for (index, (piece, step)) in self.cut.pieces.iter().zip(&self.steps).enumerate() {
            let mut on_host = |first: &Recurrence, operands: &[&ScaledBuffer], result| {
                let (operands, mut rows) = (first.load(operands)?, Vec::new());
                for (span, sequence) in chunk.spans.iter().zip(&mut sequences) {
                    rows.extend(sequence.recurrences[recurrence].advance(&operands, span));
                }
                recurrence += 1;
                chunk.store(rows, result)
            };
            match (piece, step) {
                (Piece::Conv { x, output, .. }, Step::OnHost(first, result)) => {
                    values.insert(*output, on_host(first, &[&values[x]], result)?);
                }
                (Piece::DeltaRule { operands, output, .. }, Step::OnHost(first, result)) => {
                    values
                        .insert(*output, on_host(first, &operands.map(|it| &values[&it]), result)?);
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
                    let (layer, attention) = attentions.next().expect("one for each attention op");
                    let mut caches: Vec<&mut Cache> =
                        sequences.iter_mut().map(|it| &mut it.caches.layers[layer]).collect();
                    let queries = attention.append(
                        &mut caches,
                        operands.map(|it| &values[&it]),
                        chunk,
                        name,
                    )?;
                    let call = (&mut bucket.kernels[step.kernel], CallSite { index, name });
                    values.insert(
                        *output,
                        attention.attend(call, &caches, queries, chunk, &step.results[0])?,
                    );
                }
                _ => unreachable!("the step of another piece"),
            }
        }
        chunk.spans.iter().zip(sequences).for_each(|(span, it)| it.position = span.positions.end);
        Ok(values[&self.cut.output].clone())
    }

    /// Writes the logits of each feed that ends in the chunk, into its row.
    fn classify(&mut self, chunk: &Chunk, hidden: ScaledBuffer, logits: &mut [f32]) -> Result<()> {
        let operands = [&[hidden], &self.logits.weights[..]].concat();
        let site = CallSite { index: 0, name: "the classifier" };
        let shards = self.kernels[self.logits.kernel].run(site, &operands, &self.logits.results)?;
        for (feed, column) in
            chunk.spans.iter().filter_map(|it| Some((it.ends?, it.columns.end - 1)))
        {
            let own = &mut logits[feed * self.vocabulary..][..self.vocabulary];
            for (shard, into) in shards.iter().zip(own.chunks_mut(shards[0].buffer.rows)) {
                let factor = shard.scale.factor().recip();
                shard.buffer.read(|data| {
                    for (logit, row) in into.iter_mut().zip(data.chunks(CHUNK.seq)) {
                        *logit = row[column].to_f32() * factor;
                    }
                })?;
            }
        }
        Ok(())
    }
}

impl Decoder for Generator {
    fn most_sequences(&self) -> usize {
        MOST_SEQUENCES
    }

    fn feed_each(&mut self, feeds: &[Feed<'_>], logits: &mut [f32]) -> Result<()> {
        check_feeds(self, feeds, logits, self.capacity, self.vocabulary)?;
        for chunk in Chunk::all(feeds, |sequence| self.position(sequence)) {
            let hidden = self.feed_chunk(&chunk)?;
            if chunk.spans.iter().any(|span| span.ends.is_some()) {
                self.classify(&chunk, hidden, logits)?;
            }
        }
        Ok(())
    }

    fn position(&self, sequence: usize) -> usize {
        self.sequences.get(sequence).map_or(0, |sequence| sequence.position)
    }

    fn truncate(&mut self, sequence: usize, position: usize) {
        if let Some(sequence) = self.sequences.get_mut(sequence) {
            sequence.position = sequence.position.min(position);
        }
    }

    fn copy_prefix(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        self.truncate(to, 0);
        self.make_room(&[from, to], 0)?;
        if let Ok([from, to]) = self.sequences.get_disjoint_mut([from, to]) {
            to.caches.copy_from(&from.caches)?;
            to.position = tokens.min(from.position);
        }
        Ok(())
    }

    fn adopt_cache(
        &mut self,
        tokens: usize,
        fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        check_capacity(tokens, self.capacity)?;
        self.truncate(0, 0);
        self.make_room(&[0], tokens)?;
        let Sequence { position, caches, .. } = &mut self.sequences[0];
        caches.adopt(fill)?;
        let mut layers = self.attentions.iter().zip(&mut caches.layers);
        layers.try_for_each(|(attention, cache)| attention.adopt(cache, tokens))?;
        *position = tokens;
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.engine.take_notices()
    }
}
