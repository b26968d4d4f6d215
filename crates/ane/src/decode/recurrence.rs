//! The convolutions and the delta rule in decoding. The host keeps their states, in f32: they are
//! little work, and fp16 would round a state anew for every token.

use anetrain_ir::{DeltaHeads, Result};
use anetrain_kernels::recurrent::{ConvState, delta_rule_step};

use super::chunk::Span;
use crate::buffer::ScaledBuffer;

#[derive(Clone)]
pub enum Recurrence {
    Conv { state: ConvState, width: usize },
    DeltaRule { state: Vec<f32>, heads: DeltaHeads },
}

impl Recurrence {
    /// The rows of the op's activations.
    pub fn load(&self, operands: &[&ScaledBuffer]) -> Result<Vec<Vec<f32>>> {
        let widths = match self {
            Self::Conv { width, .. } => [*width; 6],
            Self::DeltaRule { heads, .. } => heads.widths(),
        };
        operands.iter().zip(widths).map(|(x, width)| x.load_tokens(width)).collect()
    }

    /// Takes the state through a span's tokens, and gives a row for each.
    pub fn advance(&mut self, operands: &[Vec<f32>], span: &Span) -> Vec<f32> {
        match self {
            Self::Conv { state, width } => {
                let mut rows = span.of(&operands[0], *width).to_vec();
                let placed = rows.chunks_mut(*width).zip(span.positions.clone());
                placed.for_each(|(row, position)| state.step(row, position));
                rows
            }
            Self::DeltaRule { state, heads } => {
                let widths = heads.widths();
                let step = |(column, position): (usize, usize)| {
                    let own = std::array::from_fn(|at| {
                        &operands[at][column * widths[at]..][..widths[at]]
                    });
                    delta_rule_step(*heads, state, own, position)
                };
                span.columns.clone().zip(span.positions.clone()).flat_map(step).collect()
            }
        }
    }
}
