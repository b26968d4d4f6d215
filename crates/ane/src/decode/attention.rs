//! One layer's attention in decoding: what the host does around the engine's call, or in its place.

use anetrain_ir::{Error, Heads, Program, Result, Rotation, Type, Weights};

use super::cache::Cache;
use super::loader::CHUNK;
use super::pieces::BiasAndRope;
use crate::buffer::{Buffer, HIGHEST_ACTIVATION_EXPONENT, ScaledBuffer};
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
    /// The cache's keys in f32, token by token.
    keys: Vec<f32>,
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

/// The tokens of one call.
pub struct Chunk<'a> {
    /// For each column. The last token is repeated to fill them.
    pub positions: &'a [u32],
    pub tokens: usize,
}

impl Chunk<'_> {
    /// Stores a row for each token, and repeats the last to fill the columns.
    pub fn store(&self, mut rows: Vec<f32>, into: &Buffer) -> Result<ScaledBuffer> {
        let width = rows.len() / self.tokens;
        while rows.len() < self.positions.len() * width {
            rows.extend_from_within(rows.len() - width..);
        }
        into.store_tokens(&rows, width, HIGHEST_ACTIVATION_EXPONENT)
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
            Ok(Biased {
                of_queries: turn(of_queries)?,
                of_keys: turn(of_keys)?,
                queries,
                keys: Vec::new(),
            })
        };
        Ok(Self { heads, biased: biases.map(biased).transpose()?, is_on_host: false })
    }

    /// Adds a chunk's keys and values to the cache. Returns its queries.
    pub fn append(
        &mut self,
        cache: &mut Cache,
        [q, k, v]: [&ScaledBuffer; 3],
        chunk: &Chunk<'_>,
        layer: &str,
    ) -> Result<Queries> {
        let Heads { query, key_value, size, .. } = self.heads;
        let (position, width) = (chunk.positions[0] as usize, key_value * size);
        let (mut keys, mut values) = (k.load_tokens(width)?, v.load_tokens(width)?);
        keys.truncate(chunk.tokens * width);
        values.truncate(chunk.tokens * width);
        let mut queries = Queries { stored: q.clone(), unrounded: None };
        if let Some(biased) = &mut self.biased {
            biased.of_keys.apply(&mut keys, chunk.positions, true);
            biased.keys.truncate(position * width);
            biased.keys.extend(&keys);
            let mut rows = q.load_tokens(query * size)?;
            biased.of_queries.apply(&mut rows, chunk.positions, false);
            let stored = biased.queries.store_tokens(&rows, query * size, i32::MAX)?;
            queries = Queries { stored, unrounded: Some(rows) };
        }
        cache.write([&keys, &values], position, layer)?;
        Ok(queries)
    }

    /// Attends with `kernel`, or on the host if its scores are too large.
    pub fn attend(
        &mut self,
        (kernel, site): (&mut Kernel, CallSite<'_>),
        cache: &Cache,
        queries: Queries,
        chunk: &Chunk<'_>,
        result: &Buffer,
    ) -> Result<ScaledBuffer> {
        if !self.is_on_host {
            let [keys, values] = cache.halves.clone();
            let operands = [queries.stored.clone(), keys, values];
            if let Some(mut results) =
                kernel.run_if_precise(site, &operands, std::slice::from_ref(result))?
            {
                return Ok(results.remove(0));
            }
            kernel.engine.allow_attention_on_host(site.name)?;
            self.is_on_host = true;
        }
        let width = self.heads.query * self.heads.size;
        let queries = queries.unrounded.map_or_else(|| queries.stored.load_tokens(width), Ok)?;
        let [rounded_keys, values] = cache.read(chunk.positions[0] as usize + chunk.tokens)?;
        let keys = self.biased.as_ref().map_or(&rounded_keys, |biased| &biased.keys);
        chunk.store(
            host::attend([&queries[..chunk.tokens * width], keys, &values], self.heads),
            result,
        )
    }

    /// Centres the keys that another device has put in the cache. They come in fp16, so they are
    /// refused if the biases alone could give scores that are too large.
    pub fn adopt(&mut self, cache: &mut Cache, tokens: usize) -> Result<()> {
        let Some(Biased { of_queries, of_keys, keys, .. }) = &mut self.biased else {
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
        *keys = rounded_keys
            .iter()
            .zip(of_keys.bias.iter().cycle())
            .map(|(x, bias)| x - bias)
            .collect();
        cache.write([keys, &values], 0, "the prompt")
    }
}

/// A chunk's queries, after any bias and RoPE.
pub struct Queries {
    stored: ScaledBuffer,
    /// In f32, if the host made them.
    unrounded: Option<Vec<f32>>,
}
