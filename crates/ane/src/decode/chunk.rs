//! The tokens of one call, which share its columns whichever sequences they belong to.

use std::ops::Range;

use anetrain_ir::{Feed, Result};

use super::loader::CHUNK;
use crate::buffer::{Buffer, HIGHEST_ACTIVATION_EXPONENT, ScaledBuffer};

#[derive(Default)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    /// For each column. The last token is repeated to fill them.
    pub positions: Vec<u32>,
    pub spans: Vec<Span>,
}

/// The columns of one sequence.
pub struct Span {
    pub sequence: usize,
    pub columns: Range<usize>,
    /// The sequence's positions in them.
    pub positions: Range<usize>,
    /// The index of the feed, if its last token is here.
    pub ends: Option<usize>,
}

impl Span {
    /// Its part of `rows`, which has one for each column.
    pub fn of<'a>(&self, rows: &'a [f32], width: usize) -> &'a [f32] {
        &rows[self.columns.start * width..self.columns.end * width]
    }
}

impl Chunk {
    /// Fills one chunk after another. `position` gives the tokens that a sequence already has.
    pub fn all(feeds: &[Feed<'_>], position: impl Fn(usize) -> usize) -> Vec<Self> {
        let mut chunks: Vec<Self> = Vec::new();
        for (index, &Feed { sequence, mut tokens }) in feeds.iter().enumerate() {
            let mut position = position(sequence);
            while !tokens.is_empty() {
                let mut chunk =
                    chunks.pop_if(|last| last.tokens.len() < CHUNK.seq).unwrap_or_default();
                let first = chunk.tokens.len();
                let count = tokens.len().min(CHUNK.seq - first);
                chunk.tokens.extend(&tokens[..count]);
                chunk.positions.extend((position as u32..).take(count));
                chunk.spans.push(Span {
                    sequence,
                    columns: first..first + count,
                    positions: position..position + count,
                    ends: (count == tokens.len()).then_some(index),
                });
                chunks.push(chunk);
                (tokens, position) = (&tokens[count..], position + count);
            }
        }
        if let Some(Self { positions, .. }) = chunks.last_mut() {
            positions.resize(CHUNK.seq, positions[positions.len() - 1]);
        }
        chunks
    }

    /// Stores a row for each token, and repeats the last to fill the columns.
    pub fn store(&self, mut rows: Vec<f32>, into: &Buffer) -> Result<ScaledBuffer> {
        let width = rows.len() / self.tokens.len();
        while rows.len() < self.positions.len() * width {
            rows.extend_from_within(rows.len() - width..);
        }
        into.store_tokens(&rows, width, HIGHEST_ACTIVATION_EXPONENT)
    }
}
