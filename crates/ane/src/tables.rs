//! The inputs that the host computes from sizes and token positions: RoPE tables and masks.

use anetrain_ane_sys::Driver;
use anetrain_ir::{Heads, Result};

use crate::buffer::Buffer;
use crate::graph::padded;
use crate::lower::{ChunkMask, Geometry, Span, Table, Turn};

/// One element of a table, for tokens at these positions.
pub fn element(table: &Table, seq: usize, positions: &[u32], row: usize, column: usize) -> f32 {
    let flag = |holds: bool| f32::from(u8::from(holds));
    let sin_cos = |turn: &Turn, channel: usize| {
        let pairs = turn.rotation.pairs();
        let (sin, cos) = match channel % padded(turn.rotation.head_size) < 2 * pairs {
            true => turn.rotation.sin_cos(positions[column], channel % pairs),
            false => (0.0, 1.0),
        };
        (
            if turn.inverse { -sin } else { sin } as f32,
            (cos - f64::from(flag(turn.less_one))) as f32,
        )
    };
    // Places are counted from the middle of a block, which keeps them and their halves exact in fp16.
    let window = |heads: Heads, block: usize, repeats: usize| {
        let (last, reach) =
            (row / repeats % seq % block + 1, heads.reach(positions[row / repeats] as usize));
        [if reach < last { reach } else { block }, 0]
            .map(|back| last as f32 - (back + block / 2) as f32)
    };
    match *table {
        Table::Cosines(ref turn) => sin_cos(turn, row).1,
        Table::Sines(ref turn) => sin_cos(turn, row).0,
        Table::Turns(ref turn) => {
            let (pairs, (sin, cos)) = (turn.rotation.pairs(), sin_cos(turn, row));
            [cos, -sin, sin, cos][row / pairs]
        }
        Table::QuarterTurn { size, pairs, .. } => {
            let row = row % padded(size);
            flag(column < pairs && column + pairs == row)
                - flag(row < pairs && row + pairs == column)
        }
        Table::Spread { size, .. } => {
            let (head, channel) = (row / padded(size), row % padded(size));
            flag(channel < size && column == head * size + channel)
        }
        Table::KeyPlaces { block, heads } => {
            let (sequence, start) = (row / seq.div_ceil(block), row % seq.div_ceil(block) * block);
            let place = match column.checked_sub(start) {
                Some(within) => (within.min(block) + 1) as f32,
                None if column + (positions[sequence * seq + start] as usize) < start => {
                    -(block as f32)
                }
                None => {
                    let in_reach =
                        heads.window.map_or(block, |window| window.saturating_sub(start - column));
                    in_reach.min(block) as f32 - block as f32
                }
            };
            place - (block / 2) as f32
        }
        Table::WindowCentres { heads, block, repeats } => {
            window(heads, block, repeats).iter().sum::<f32>() / 2.0
        }
        Table::WindowRadii { heads, block, repeats } => {
            let [first, last] = window(heads, block, repeats);
            (last - first) / 2.0
        }
        Table::CacheMask { heads, .. } => {
            let last = positions[row / heads.group()] as usize;
            flag(!(last - heads.reach(last)..=last).contains(&column))
        }
        Table::Neighbours { farthest, reversed } => {
            let (token, distance) = (row / farthest, row % farthest + 1);
            let later = positions.get(token + if reversed { distance } else { 0 });
            flag(later.is_some_and(|&position| position as usize >= distance))
        }
        Table::ExampleStarts => flag(positions[column] == 0),
        Table::Identity { .. } => flag(row == column),
        Table::Ones { .. } => 1.0,
        Table::Chunk(ChunkMask::Lower) => flag(row >= column),
        Table::Chunk(ChunkMask::StrictlyLower) => flag(row > column),
        Table::Chunk(ChunkMask::StrictlyUpper) => flag(row < column),
        Table::Chunk(ChunkMask::BelowBlocks(size)) => {
            flag(row / size % 2 == 1 && column / size + 1 == row / size)
        }
    }
}

/// One buffer for each table that some program reads.
pub struct Tables {
    geometry: Geometry,
    positions: Vec<u32>,
    buffers: Vec<(Table, Buffer)>,
}

impl Tables {
    /// Starts with two examples in each sequence, so that the self-check exercises the mask.
    pub fn new(geometry: Geometry) -> Self {
        let first_length = (geometry.seq * 3 / 4).max(1);
        let position = |token: usize| (token % geometry.seq % first_length) as u32;
        let positions = (0..geometry.tokens()).map(position).collect();
        Self { geometry, positions, buffers: Vec::new() }
    }

    pub fn get(&mut self, driver: &dyn Driver, table: &Table) -> Result<Buffer> {
        if let Some((_, buffer)) = self.buffers.iter().find(|(other, _)| other == table) {
            return Ok(buffer.clone());
        }
        let buffer = Buffer::new(driver, table.shape_and_span(self.geometry).0)?;
        self.refresh(table, &buffer)?;
        self.buffers.push((table.clone(), buffer.clone()));
        Ok(buffer)
    }

    /// Rewrites the tables that depend on positions, unless those are as before.
    pub fn set_positions(&mut self, positions: &[u32]) -> Result<()> {
        if self.positions == positions {
            return Ok(());
        }
        self.positions.copy_from_slice(positions);
        let varies = |table: &Table| table.shape_and_span(self.geometry).1 != Span::Whole;
        let mut varying = self.buffers.iter().filter(|(table, _)| varies(table));
        varying.try_for_each(|(table, buffer)| self.refresh(table, buffer))
    }

    fn refresh(&self, table: &Table, buffer: &Buffer) -> Result<()> {
        let (seq, positions) = (self.geometry.seq, &self.positions);
        buffer.fill(|row, column| element(table, seq, positions, row, column))
    }
}
