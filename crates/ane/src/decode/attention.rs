//! One layer's attention in decoding: what the host does around the engine's call, or in its place.

use anetrain_ir::{Error, Heads, Program, Result, Rotation, Type, Weights};

use super::cache::Cache;
use super::chunk::{Chunk, Span};
use super::loader::CHUNK;
use super::pieces::BiasAndRope;
use crate::buffer::{Buffer, ScaledBuffer};
use crate::engine::Engine;
use crate::host;
use crate::kernel::{CallSite, Kernel, LARGEST_PRECISE_SCORE};
use crate::lower::port_shape;

pub struct Attention {
    heads: Heads,
    biased: Option<Biased>,
    /// Once its scores have been too large for fp16, a layer stays on the host.
    is_on_host: bool,
}

/// The host adds a layer's query and key biases, applies RoPE, and takes the key bias from every
/// key again. That centres the keys as training does, and changes no softmax.
struct Biased {
    of_queries: Turn,
    of_keys: Turn,
    queries: Buffer,
}

struct Turn {
    bias: Vec<f32>,
    rotation: Rotation,
}

impl Turn {
    /// Adds the bias to each row and turns it by its position. If `centres`, takes the bias away.
    fn apply(&self, rows: &mut [f32], positions: &[u32], centres: bool) {
        let (size, pairs) = (self.rotation.head_size, self.rotation.pairs());
        for (row, &position) in rows.chunks_mut(self.bias.len()).zip(positions) {
            if !centres {
                let unturned = row
                    .iter_mut()
                    .zip(&self.bias)
                    .enumerate()
                    .filter(|(at, _)| at % size >= 2 * pairs);
                unturned.for_each(|(_, (x, bias))| *x += bias);
            }
            for pair in 0..pairs {
                let (sin, cos) = self.rotation.sin_cos(position, pair);
                for (head, bias) in row.chunks_mut(size).zip(self.bias.chunks(size)) {
                    let places = [pair, pair + pairs];
                    let [x, y] = places.map(|at| f64::from(head[at]) + f64::from(bias[at]));
                    for (at, turned) in
                        places.into_iter().zip([x * cos - y * sin, y * cos + x * sin])
                    {
                        head[at] =
                            (turned - if centres { f64::from(bias[at]) } else { 0.0 }) as f32;
                    }
                }
            }
        }
    }
}

impl Attention {
    pub fn load(
        engine: &Engine,
        heads: Heads,
        biases: Option<&[BiasAndRope; 2]>,
        program: &Program,
        weights: &dyn Weights,
    ) -> Result<Self> {
        let turn = |BiasAndRope { bias, rotation }: &BiasAndRope| -> Result<Turn> {
            Ok(Turn {
                bias: weights.values(*bias, program.param(*bias))?,
                rotation: rotation.clone(),
            })
        };
        let biased = |[of_queries, of_keys]: &[BiasAndRope; 2]| -> Result<Biased> {
            let queries =
                engine.buffer(port_shape(Type::Activation(heads.query * heads.size), CHUNK))?;
            Ok(Biased { of_queries: turn(of_queries)?, of_keys: turn(of_keys)?, queries })
        };
        Ok(Self { heads, biased: biases.map(biased).transpose()?, is_on_host: false })
    }

    /// Adds a chunk's keys and values to the cache of each of its spans. Returns its queries.
    pub fn append(
        &self,
        caches: &mut [&mut Cache],
        [q, k, v]: [&ScaledBuffer; 3],
        chunk: &Chunk,
        layer: &str,
    ) -> Result<Queries> {
        let Heads { query, key_value, size, .. } = self.heads;
        let width = key_value * size;
        let (mut keys, values) = (k.load_tokens(width)?, v.load_tokens(width)?);
        let mut queries = Queries { stored: q.clone(), unrounded: None };
        if let Some(biased) = &self.biased {
            biased.of_keys.apply(&mut keys, &chunk.positions[..chunk.tokens.len()], true);
            let mut rows = q.load_tokens(query * size)?;
            biased.of_queries.apply(&mut rows, &chunk.positions, false);
            let stored = biased.queries.store_tokens(&rows, query * size, i32::MAX)?;
            queries = Queries { stored, unrounded: Some(rows) };
        }
        for (span, cache) in chunk.spans.iter().zip(caches) {
            let (new, position) =
                ([&keys, &values].map(|rows| span.of(rows, width)), span.positions.start);
            if self.biased.is_some() {
                cache.exact_keys.truncate(position * width);
                cache.exact_keys.extend(new[0]);
            }
            cache.write(new, position, layer)?;
        }
        Ok(queries)
    }

    /// Attends with `kernel`, or on the host if its scores are too large. The kernel takes all columns to one
    /// cache, so it is called for each span, of which only that span's columns count.
    pub fn attend(
        &mut self,
        (kernel, site): (&mut Kernel, CallSite<'_>),
        caches: &[&mut Cache],
        queries: Queries,
        chunk: &Chunk,
        result: &Buffer,
    ) -> Result<ScaledBuffer> {
        let (width, mut rows) = (self.heads.query * self.heads.size, Vec::new());
        for (span, cache) in chunk.spans.iter().zip(caches) {
            if !self.is_on_host {
                let [keys, values] = cache.halves.clone();
                let operands = [queries.stored.clone(), keys, values];
                if let Some(mut results) =
                    kernel.run_if_precise(site, &operands, std::slice::from_ref(result))?
                {
                    if caches.len() == 1 {
                        return Ok(results.remove(0));
                    }
                    rows.extend(span.of(&results[0].load_tokens(width)?, width));
                    continue;
                }
                kernel.engine.allow_attention_on_host(site.name)?;
                self.is_on_host = true;
            }
            rows.extend(self.attend_on_host(span, cache, &queries)?);
        }
        chunk.store(rows, result)
    }

    fn attend_on_host(&self, span: &Span, cache: &Cache, queries: &Queries) -> Result<Vec<f32>> {
        let width = self.heads.query * self.heads.size;
        let queries =
            queries.unrounded.clone().map_or_else(|| queries.stored.load_tokens(width), Ok)?;
        let [rounded_keys, values] = cache.read(span.positions.end)?;
        let keys = if self.biased.is_some() { &cache.exact_keys } else { &rounded_keys };
        Ok(host::attend([span.of(&queries, width), keys, &values], self.heads))
    }

    /// Centres the keys that another device has put in the cache. They come in fp16, so they are
    /// refused if the biases alone could give scores that are too large.
    pub fn adopt(&self, cache: &mut Cache, tokens: usize) -> Result<()> {
        let Some(Biased { of_queries, of_keys, .. }) = &self.biased else {
            return Ok(());
        };
        let (size, group) = (self.heads.size, self.heads.group());
        for (head, query_bias) in of_queries.bias.chunks(size).enumerate() {
            let terms = query_bias.iter().zip(&of_keys.bias[head / group * size..]);
            let score = terms.map(|(a, b)| (a * b).abs()).sum::<f32>() / (size as f32).sqrt();
            if score > LARGEST_PRECISE_SCORE {
                let cause = "this model's key biases are too large to hand its keys over in fp16";
                return Err(Error::Unsupported(cause.into()));
            }
        }
        let [rounded_keys, values] = cache.read(tokens)?;
        let keys: Vec<f32> = rounded_keys
            .iter()
            .zip(of_keys.bias.iter().cycle())
            .map(|(x, bias)| x - bias)
            .collect();
        cache.write([&keys, &values], 0, "the prompt")?;
        cache.exact_keys = keys;
        Ok(())
    }
}

/// A chunk's queries, after any bias and RoPE.
pub struct Queries {
    stored: ScaledBuffer,
    /// In f32, if the host made them.
    unrounded: Option<Vec<f32>>,
}
