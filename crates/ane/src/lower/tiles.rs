//! How attention is cut into tiles of heads and queries, and how their results are joined again.

use std::ops::Range;

use anetrain_ir::Heads;
use serde::{Deserialize, Serialize};

use crate::graph::{ALIGN, Binary, Graph, Id, MOST_ROWS, Product, padded};

/// The mask is built from places within a block, which fp16 must hold exactly.
pub const LONGEST_BLOCK: usize = 1024;
/// The most parts of one `concat`. More branches than this compile slowly (R31).
pub const MOST_PARTS: usize = 11;

/// Whether all of a row's weights take no more memory than its queries, keys, values and results.
/// Only then may they be kept, since they grow with the square of the row.
pub fn is_short_row(seq: usize, heads: Heads) -> bool {
    seq <= 4 * padded(heads.size)
}

/// The size of the tiles. `None` is as large as can be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiling {
    /// A tile has at most this many queries, and only the keys up to them.
    pub query_block: Option<usize>,
    /// It has at most this many key/value heads, so that their scores stay on the chip.
    pub head_block: Option<usize>,
}

impl Tiling {
    /// The queries in all blocks of a row but the last.
    pub fn block(self, seq: usize, heads: Heads) -> usize {
        let longest = LONGEST_BLOCK.min(MOST_ROWS / heads.group());
        let block = self.query_block.map_or(longest, |block| block.min(longest));
        (block / ALIGN * ALIGN).clamp(ALIGN, padded(seq))
    }

    /// For each block of heads, its tiles from the last to the first.
    pub fn tiles(self, seq: usize, heads: Heads) -> Vec<Vec<Tile>> {
        let cut = |length: usize, size: usize| {
            (0..length).step_by(size).map(move |start| start..length.min(start + size))
        };
        let blocks = cut(seq, self.block(seq, heads)).rev();
        let first_key = |query: usize| (query - heads.reach(query)) / ALIGN * ALIGN;
        let of_heads = |heads: Range<usize>| {
            blocks
                .clone()
                .map(|tokens| Tile {
                    heads: heads.clone(),
                    first_key: first_key(tokens.start),
                    tokens,
                })
                .collect()
        };
        let head_block = self.head_block.map_or(heads.key_value, |block| block.max(1));
        cut(heads.key_value, head_block).map(of_heads).collect()
    }
}

/// Some key/value heads, and some tokens of every sequence.
#[derive(Clone)]
pub struct Tile {
    pub heads: Range<usize>,
    pub tokens: Range<usize>,
    /// The keys before this one are outside the window of all of them.
    pub first_key: usize,
}

impl Tile {
    /// The keys that this tile's queries may see.
    pub fn keys(&self) -> Self {
        Self { tokens: self.first_key..self.tokens.end, ..self.clone() }
    }

    /// Its part of a tensor that lies token by token, as matrices with rows of `width`.
    pub fn of(&self, graph: &mut Graph, x: Id, width: usize) -> Id {
        let ([sequences, .., channels], heads) = (graph.shape(x), self.heads.len());
        let begin = [0, self.heads.start, self.tokens.start, 0];
        let part = graph.slice(x, begin, [sequences, heads, self.tokens.len(), channels]);
        graph.reshape(part, [sequences, heads, self.tokens.len() * channels / width, width])
    }
}

/// A result that is put together from the last block of tokens to the first.
#[derive(Default)]
pub struct Blocks {
    /// The finished blocks, in the order of their tokens.
    done: Vec<Id>,
    /// For a sum over blocks: what the keys before the finished ones have got so far.
    open: Option<Id>,
    amax: Option<Id>,
}

impl Blocks {
    fn prepend(&mut self, graph: &mut Graph, block: Id) {
        if self.done.len() == MOST_PARTS {
            self.done = vec![graph.concat(&self.done, 2)];
        }
        self.done.insert(0, block);
    }

    /// Takes a product that has a row for each of the tile's queries.
    pub fn of_queries(&mut self, graph: &mut Graph, tile: &Tile, part: Product) {
        let ([sequences, heads, rows, size], tokens) = (graph.shape(part.node), tile.tokens.len());
        let block = graph.reshape(part.node, [sequences, heads, tokens, rows / tokens * size]);
        self.prepend(graph, block);
        self.amax = Some(graph.join_with(Binary::Maximum, self.amax, part.amax));
    }

    /// Adds a product that has a row for each key of the tile. No earlier tile sees the last ones.
    pub fn of_keys(&mut self, graph: &mut Graph, tile: &Tile, part: Product) {
        let [sequences, heads, keys, size] = graph.shape(part.node);
        let rows = |graph: &mut Graph, x: Id, range: Range<usize>| {
            graph.slice(x, [0, 0, range.start, 0], [sequences, heads, range.len(), size])
        };
        let mut sum = part.node;
        if let Some(open) = self.open {
            // With a window, this tile is the first to see its earliest keys.
            let fresh = keys - graph.shape(open)[2];
            let shared = rows(graph, part.node, fresh..keys);
            sum = graph.add(open, shared);
            if fresh > 0 {
                let earliest = rows(graph, part.node, 0..fresh);
                sum = graph.concat(&[earliest, sum], 2);
            }
        }
        let earlier = keys - tile.tokens.len();
        self.open = (earlier > 0).then(|| rows(graph, sum, 0..earlier));
        let finished = rows(graph, sum, earlier..keys);
        self.prepend(graph, finished);
        self.amax = Some(graph.join_with(Binary::Add, self.amax, part.amax));
    }

    /// Joins the results of the blocks of heads.
    pub fn join(graph: &mut Graph, by_heads: &[Self]) -> Product {
        let parts: Vec<Id> = by_heads.iter().map(|it| graph.concat(&it.done, 2)).collect();
        let amaxes: Vec<Id> = by_heads.iter().filter_map(|it| it.amax).collect();
        Product { node: graph.concat(&parts, 1), amax: graph.fold(Binary::Maximum, &amaxes) }
    }
}
