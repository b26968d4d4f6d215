//! Generation: a chunk of tokens at a time, with keys and values kept in surfaces.
//!
//! The model is cut at each attention op. The parts between have the weights, as constants of 1×1
//! convolutions while the limit on loaded programs allows. Attention itself has none, so all
//! layers share one program for each length of cache. Nothing compiles after start-up.

mod cache;
mod script;

use std::sync::Arc;

use anetrain_ir::{
    Decoder, Error, KvCache, ParamId, Program, Result, Slot, Type, Weights, check_capacity,
    check_feed,
};

use crate::Form;
use crate::buffer::{Buffer, Stored};
use crate::engine::Engine;
use crate::graph::{ALIGN, MOST_ROWS};
use crate::inline::{inline, known_shards, logits_function, read_param};
use crate::kernel::{Kernel, Site};
use crate::lower::{Geometry, Known, port_shape};
use crate::parameters::{Parameter, Sharding};
use crate::recipe::{Recipe, Work};
use crate::self_check::checked_kernel;
use crate::tables::Tables;
use cache::{Cache, Caches};
use script::{Line, Script};

/// The narrowest port that needs no padding. A single token is repeated to fill it.
const CHUNK: Geometry = Geometry { sequences: 1, seq: ALIGN };
const SHORTEST_CACHE: usize = 128;
/// The longest axis of any chip (R11).
const LONGEST_CACHE: usize = 65536;
/// Reports of the limit range from 112 to 128, and other processes count too (R10).
const MOST_PROGRAMS: usize = 50;

pub struct Generator {
    engine: Arc<Engine>,
    script: Script,
    vocabulary: usize,
    capacity: usize,
    position: usize,
    embedding: Parameter,
    embedded: Buffer,
    tables: Tables,
    kernels: Vec<Kernel>,
    /// For each line of the script.
    steps: Vec<Step>,
    logits: Step,
    buckets: Vec<Bucket>,
    caches: Caches,
}

struct Step {
    /// An index into the generator's kernels or, for attention, into a bucket's.
    kernel: usize,
    /// The operands after the activations. There are none if weights are compiled in.
    weights: Vec<Stored>,
    results: Vec<Buffer>,
}

/// Attention over caches of one length.
struct Bucket {
    length: usize,
    tables: Tables,
    /// One for each shape of heads in the model.
    kernels: Vec<Kernel>,
}

fn build(engine: &Arc<Engine>, name: String, work: Work, tables: &mut Tables) -> Result<Kernel> {
    let mut kernel =
        checked_kernel(engine, Recipe { name, work, geometry: CHUNK, calls: 1, flops: 0 }, tables)?;
    kernel.shed();
    Ok(kernel)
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
        let script = Script::new(program, &inline(program, 0..program.calls.len(), "decode"));
        let longest = capacity.max(SHORTEST_CACHE).next_power_of_two();
        let lengths = std::iter::successors(Some(SHORTEST_CACHE), |&length| {
            (length < longest).then_some(2 * length)
        });
        let mut buckets = Vec::new();
        for length in lengths {
            let mut tables = Tables::new(CHUNK);
            let attend = |(index, &heads)| {
                build(
                    &engine,
                    format!("attend_{index}_over_{length}"),
                    Work::CachedAttention { heads, length },
                    &mut tables,
                )
            };
            let kernels =
                script.head_shapes.iter().enumerate().map(attend).collect::<Result<_>>()?;
            buckets.push(Bucket { length, tables, kernels });
        }
        let parts = script.lines.iter().filter(|line| matches!(line, Line::Part { .. })).count();
        let programs = parts + buckets.len() * script.head_shapes.len() + 1;
        let mut loader = Loader {
            engine: &engine,
            program,
            weights,
            // The later forms take several programs for each part.
            compiles_in: programs <= MOST_PROGRAMS && engine.options.form == Form::Auto,
            tables: Tables::new(CHUNK),
            kernels: Vec::new(),
        };
        let steps =
            script.lines.iter().map(|line| loader.step(line, &script)).collect::<Result<_>>()?;
        let embedding = loader.frozen(program.embedding, MOST_ROWS)?;
        let logits = loader.logits(&embedding)?;
        let Loader { tables, kernels, .. } = loader;
        let heads = script.lines.iter().filter_map(|line| {
            if let Line::Attend { shape, .. } = line {
                Some(script.head_shapes[*shape])
            } else {
                None
            }
        });
        Ok(Self {
            caches: Caches::new(&engine, heads, SHORTEST_CACHE)?,
            embedded: engine.buffer(port_shape(Type::Activation(program.width()), CHUNK))?,
            vocabulary: program.vocabulary(),
            position: 0,
            engine,
            script,
            capacity,
            embedding,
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
            self.buckets
                .iter_mut()
                .flat_map(|bucket| &mut bucket.kernels)
                .for_each(|kernel| kernel.route.forget_requests());
        }
        Ok(bucket)
    }

    /// Appends at most a chunk of tokens, and returns their last hidden state.
    fn feed_chunk(&mut self, tokens: &[u32]) -> Result<Stored> {
        let bucket = self.make_room(self.position + tokens.len())?;
        let bucket = &mut self.buckets[bucket];
        let real = |column: usize| column.min(tokens.len() - 1);
        let positions: Vec<u32> =
            (0..CHUNK.seq).map(|column| (self.position + real(column)) as u32).collect();
        self.tables.set_positions(&positions)?;
        bucket.tables.set_positions(&positions)?;

        let padded: Vec<u32> = (0..CHUNK.seq).map(|column| tokens[real(column)]).collect();
        let mut values = std::collections::HashMap::from([(
            self.script.input,
            self.embedding.embed(&padded, &self.embedded)?,
        )]);
        let mut caches = self.caches.layers.iter_mut();
        for (index, (line, step)) in self.script.lines.iter().zip(&self.steps).enumerate() {
            match line {
                Line::Part { name, inputs, outputs, .. } => {
                    let operands: Vec<Stored> = inputs
                        .iter()
                        .map(|input| &values[input])
                        .chain(&step.weights)
                        .cloned()
                        .collect();
                    let results = self.kernels[step.kernel].run(
                        Site { index, name },
                        &operands,
                        &step.results,
                    )?;
                    values.extend(outputs.iter().copied().zip(results));
                }
                Line::Attend { name, operands: [q, k, v], output, .. } => {
                    let cache: &mut Cache = caches.next().expect("a cache for each attention op");
                    let [keys, cached_values] = cache.append(
                        [&values[k], &values[v]],
                        self.position,
                        tokens.len(),
                        name,
                    )?;
                    let operands = [values[q].clone(), keys, cached_values];
                    values.insert(
                        *output,
                        bucket.kernels[step.kernel]
                            .run(Site { index, name }, &operands, &step.results)?
                            .remove(0),
                    );
                }
            }
        }
        self.position += tokens.len();
        Ok(values[&self.script.output].clone())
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
        let site = Site { index: 0, name: "the classifier" };
        let shards = self.kernels[self.logits.kernel].run(site, &operands, &self.logits.results)?;
        for (Stored { buffer, scale }, into) in
            shards.iter().zip(logits.chunks_mut(shards[0].buffer.rows))
        {
            // The last column is the last token, or a repeat of it.
            let factor = scale.factor().recip();
            buffer.read(|data| {
                into.iter_mut()
                    .zip(data.chunks(CHUNK.seq))
                    .for_each(|(logit, row)| *logit = row[CHUNK.seq - 1].to_f32() * factor)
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
        self.position = tokens;
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.engine.take_notices()
    }
}

/// Builds the kernels that have weights.
struct Loader<'a> {
    engine: &'a Arc<Engine>,
    program: &'a Program,
    weights: &'a dyn Weights,
    compiles_in: bool,
    tables: Tables,
    kernels: Vec<Kernel>,
}

impl Loader<'_> {
    fn frozen(&self, id: ParamId, most_rows: usize) -> Result<Parameter> {
        let param = self.program.param(id);
        let mut parameter =
            Parameter::new(self.engine, param, Sharding::new(param.ty, most_rows), None)?;
        parameter.write(Slot::Weight(id), &read_param(self.program, id, self.weights)?)?;
        Ok(parameter)
    }

    fn step(&mut self, line: &Line, script: &Script) -> Result<Step> {
        let (function, inputs, params) = match line {
            Line::Part { function, inputs, params, .. } => (function, inputs, params),
            Line::Attend { shape, .. } => {
                let heads = script.head_shapes[*shape];
                let result = self
                    .engine
                    .buffer(port_shape(Type::Activation(heads.query * heads.size), CHUNK))?;
                return Ok(Step { kernel: *shape, weights: Vec::new(), results: vec![result] });
            }
        };
        let (mut known, mut weights) = (vec![None; inputs.len()], Vec::new());
        for &id in params {
            if self.compiles_in {
                known.push(Some(Known::new(read_param(self.program, id, self.weights)?)));
            } else {
                weights.extend(self.frozen(id, usize::MAX)?.shards);
            }
        }
        self.share_or_build(format!("decode_part_{}", self.kernels.len()), function, known, weights)
    }

    fn logits(&mut self, embedding: &Parameter) -> Result<Step> {
        let (id, sharding) = (self.program.classifier, embedding.sharding);
        let (known, weights) = match (self.compiles_in, id == self.program.embedding) {
            (true, _) => {
                (known_shards(sharding, &read_param(self.program, id, self.weights)?), Vec::new())
            }
            (false, true) => (Vec::new(), embedding.shards.clone()),
            (false, false) => (Vec::new(), self.frozen(id, MOST_ROWS)?.shards),
        };
        self.share_or_build("decode_logits".into(), &logits_function(sharding), known, weights)
    }

    fn share_or_build(
        &mut self,
        name: String,
        function: &anetrain_ir::Function,
        known: Vec<Option<Known>>,
        weights: Vec<Stored>,
    ) -> Result<Step> {
        let is_twin = |kernel: &Kernel| matches!(&kernel.recipe.work, Work::Function(other, _) if other == function);
        let kernel = match self.kernels.iter().position(is_twin).filter(|_| !self.compiles_in) {
            Some(twin) => twin,
            None => {
                self.kernels.push(build(
                    self.engine,
                    name,
                    Work::Function(function.clone(), known),
                    &mut self.tables,
                )?);
                self.kernels.len() - 1
            }
        };
        let results = self.kernels[kernel]
            .recipe
            .result_shapes()
            .into_iter()
            .map(|shape| self.engine.buffer(shape));
        Ok(Step { kernel, weights, results: results.collect::<Result<_>>()? })
    }
}
