//! The convolutions and the delta rule in decoding. The host keeps their states, in f32: they are
//! little work, and fp16 would round a state anew for every token.

use anetrain_ir::{DeltaHeads, Result};
use anetrain_kernels::recurrent::{ConvState, delta_rule_step};

use super::attention::Chunk;
use crate::buffer::{Buffer, ScaledBuffer};

pub enum Recurrence {
    Conv { state: ConvState, width: usize },
    DeltaRule { state: Vec<f32>, heads: DeltaHeads },
}

impl Recurrence {
    /// Takes the state through a chunk's tokens. `operands` are the op's activations.
    pub fn advance(
        &mut self,
        operands: &[&ScaledBuffer],
        chunk: &Chunk<'_>,
        result: &Buffer,
    ) -> Result<ScaledBuffer> {
        let positions = chunk.positions[..chunk.tokens].iter().map(|&position| position as usize);
        let rows = match self {
            Self::Conv { state, width } => {
                let mut rows = operands[0].load_tokens(*width)?;
                rows.truncate(chunk.tokens * *width);
                rows.chunks_mut(*width)
                    .zip(positions)
                    .for_each(|(row, position)| state.step(row, position));
                rows
            }
            Self::DeltaRule { state, heads } => {
                let widths = heads.widths();
                let all = operands.iter().zip(widths).map(|(x, width)| x.load_tokens(width));
                let all: Vec<Vec<f32>> = all.collect::<Result<_>>()?;
                let step = |(token, position): (usize, usize)| {
                    let own =
                        std::array::from_fn(|at| &all[at][token * widths[at]..][..widths[at]]);
                    delta_rule_step(*heads, state, own, position)
                };
                positions.enumerate().flat_map(step).collect()
            }
        };
        chunk.store(rows, result)
    }
}
