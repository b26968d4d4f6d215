//! The delta rule's decays and strengths, from its three numbers for each token and head.

use super::{CHUNK, PLAIN};
use crate::graph::{Binary, Graph, Id, Kind};
use crate::lower::ports::{ChunkMask, Geometry, Table};
use crate::lower::scaled::{Lowering, ScaledNode};
use crate::scaling::TRUE_SIZE_TARGET;

/// The exponential of minus this is zero in fp16. No token decays by more, and the first of an
/// example decays by just that.
pub const STRONGEST_DECAY: f32 = 20.0;
/// Above this, a rate overflows (R41).
const HIGHEST_LOG_RATE: f32 = 11.0;

/// Unless stated, each is a column with a row for each token of a chunk.
pub struct Gates {
    pub strength: Id,
    /// The decay from the chunk's first state to a token, and from the token to the chunk's end.
    pub from_start: Id,
    pub to_end: Id,
    /// One number: the decay over the whole chunk.
    pub across: Id,
    /// A square: the decay from the token of a column to that of a row, and zero above the diagonal.
    pub between: Id,
    /// `[1, heads, 1, T]`: the slopes of the decay's logarithm in the step and in the logarithm of the
    /// rate, and one less the strength.
    pub slopes: [Id; 3],
}

/// `1 / (1 + exp(x))`, which is zero where the divisor overflows.
fn falling_sigmoid(graph: &mut Graph, x: Id) -> Id {
    let (one, divisor) = (graph.scalar(1.0), graph.map(Kind::OnePlusExp { negated: false }, x));
    graph.binary(Binary::Div, one, divisor)
}

fn sigmoid(graph: &mut Graph, x: Id) -> Id {
    let negated = graph.with_scalar(Binary::Mul, x, -1.0);
    falling_sigmoid(graph, negated)
}

/// `max(x, 0) + log(1 + e)`, with `e = exp(-|x|)`. Adding 1 would round a small `e` away, so the
/// logarithm is the series of `2 · atanh(e / (2 + e))`.
fn softplus(graph: &mut Graph, x: Id) -> Id {
    let magnitude = graph.map(Kind::Abs, x);
    let negated = graph.with_scalar(Binary::Mul, magnitude, -1.0);
    let e = graph.map(Kind::Exp, negated);
    let divisor = graph.with_scalar(Binary::Add, e, 2.0);
    let inverse = graph.with_scalar(Binary::Pow, divisor, -1.0);
    let z = graph.mul(e, inverse);
    let (square, mut series) = (graph.mul(z, z), graph.scalar(2.0 / 7.0));
    for odd in [5.0, 3.0, 1.0] {
        let higher = graph.mul(square, series);
        series = graph.with_scalar(Binary::Add, higher, 2.0 / odd);
    }
    let ratio = graph.mul(series, inverse);
    let (logarithm, positive) = (graph.mul(e, ratio), graph.with_scalar(Binary::Maximum, x, 0.0));
    graph.add(positive, logarithm)
}

impl Lowering {
    /// From the step, the logarithm of the rate and the strength of so many `heads`.
    pub(super) fn gates(&mut self, operands: [&ScaledNode; 3], heads: usize) -> Gates {
        let [step, log_rate, strength] = operands.map(|x| {
            let x = self.unscale(x, 1.0, TRUE_SIZE_TARGET);
            self.graph.slice(x.node, [0; 4], [1, heads, 1, self.geometry.tokens()])
        });
        let starts = self.table(Table::ExampleStarts);
        let [lower, strict] =
            [ChunkMask::Lower, ChunkMask::StrictlyLower].map(|it| self.table(Table::Chunk(it)));
        let (geometry, graph) = (self.geometry, &mut self.graph);
        let log_rate = graph.map(Kind::Clip(-STRONGEST_DECAY, HIGHEST_LOG_RATE), log_rate);
        let rate = graph.map(Kind::Exp, log_rate);
        let rate = graph.with_scalar(Binary::Mul, rate, -1.0);
        let limited = Kind::Clip(-STRONGEST_DECAY, 0.0);
        let [log_decay, slope] = [softplus(graph, step), sigmoid(graph, step)].map(|factor| {
            let product = graph.mul(rate, factor);
            graph.map(limited.clone(), product)
        });
        let slopes = [slope, log_decay, falling_sigmoid(graph, strength)];
        let resets = graph.with_scalar(Binary::Mul, starts, -STRONGEST_DECAY);
        let log_decay = graph.add(log_decay, resets);

        // Each sum has only its own terms. A difference of running sums would lose the small ones.
        let log_decays = by_head(graph, log_decay, geometry);
        let terms = graph.mul(log_decays, lower);
        let (sums, segments) = (graph.sum(terms, &[3]), graph.matmul(terms, strict, PLAIN));
        let [from_start, between] = [sums, segments].map(|x| graph.map(Kind::Exp, x));
        let (between, column) = (graph.mul(between, lower), graph.shape(from_start));
        let last_row = |graph: &mut Graph, x| {
            let [batches, chunks, _, width] = graph.shape(x);
            graph.slice(x, [0, 0, CHUNK - 1, 0], [batches, chunks, 1, width])
        };
        let (to_end, across, strength) =
            (last_row(graph, between), last_row(graph, from_start), sigmoid(graph, strength));
        let [to_end, strength] =
            [to_end, by_head(graph, strength, geometry)].map(|row| graph.reshape(row, column));
        Gates { strength, from_start, to_end, across, between, slopes }
    }
}

/// Swaps the first two axes, as a mere view if one has no length.
fn swapped(graph: &mut Graph, x: Id, shape: [usize; 4]) -> Id {
    let x = graph.reshape(x, shape);
    if shape[..2].contains(&1) { x } else { graph.transpose(x, [1, 0, 2, 3]) }
}

/// `[1, heads, 1, T]` as a row for each chunk.
fn by_head(graph: &mut Graph, x: Id, Geometry { sequences, seq }: Geometry) -> Id {
    let heads = graph.shape(x)[1];
    let x = swapped(graph, x, [heads, sequences, 1, seq]);
    graph.reshape(x, [sequences * heads, seq / CHUNK, 1, CHUNK])
}

/// The reverse, from rows or from columns.
pub fn by_channel(graph: &mut Graph, x: Id, Geometry { sequences, seq }: Geometry) -> Id {
    let heads = graph.shape(x)[0] / sequences;
    let x = swapped(graph, x, [sequences, heads, 1, seq]);
    graph.reshape(x, [1, heads, 1, sequences * seq])
}
