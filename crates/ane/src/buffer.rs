//! Surfaces seen as rows of fp16 numbers, and conversions to and from f32.

use std::sync::Arc;

use anetrain_ane_sys::{Driver, DriverError, Element, ErrorKind, Port, Surface};
use anetrain_ir::{Error, Result};
use anetrain_mil_eval::read_port;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::graph::{Shape, padded};
use crate::scaling::{Scale, TARGET};

/// A norm's epsilon is scaled with its input, and must stay in range however small that is.
pub const HIGHEST_ACTIVATION_EXPONENT: i32 = 14;

/// A transposing copy goes in squares of this size, which stay in the fastest cache.
const TILE: usize = 32;

/// A surface that holds one tensor, each row padded to 64 bytes (R4). A clone shares the surface.
#[derive(Clone)]
pub struct Buffer {
    pub surface: Arc<dyn Surface>,
    pub rows: usize,
    pub width: usize,
}

/// A buffer, and how it holds its values at present.
#[derive(Clone)]
pub struct ScaledBuffer {
    pub buffer: Buffer,
    pub scale: Scale,
}

/// The rows of a tensor, across its first three axes.
pub fn rows_of(shape: Shape) -> usize {
    shape[..3].iter().product()
}

/// The size of the buffer for a tensor.
pub fn bytes_of(shape: Shape) -> u64 {
    2 * (rows_of(shape) * padded(shape[3])) as u64
}

pub fn device_error(error: DriverError) -> Error {
    match error.kind {
        ErrorKind::Stalled => Error::Stalled(error.message),
        ErrorKind::Unavailable => Error::Device(format!("{error}; use --device cpu")),
        _ => Error::Device(format!("the Neural Engine's driver failed: {error}")),
    }
}

impl Buffer {
    /// A buffer of zeros.
    pub fn new(driver: &dyn Driver, shape: Shape) -> Result<Self> {
        let surface = driver.surface(bytes_of(shape) as usize).map_err(|error| {
            Error::Device(format!(
                "the Neural Engine gave no surface for a tensor of shape {shape:?}: {error}; \
                 try a smaller --batch or --seq, --recompute, or --device cpu"
            ))
        })?;
        Ok(Self { surface, rows: rows_of(shape), width: shape[3] })
    }

    /// The start of the same surface, as a tensor of another shape.
    pub fn viewed(&self, shape: Shape) -> Self {
        Self { surface: self.surface.clone(), rows: rows_of(shape), width: shape[3] }
    }

    /// Likewise, with as many rows of a smaller `width`.
    pub fn narrowed(&self, width: usize) -> Self {
        Self { width, ..self.clone() }
    }

    /// Elements from one row to the next.
    pub fn stride(&self) -> usize {
        padded(self.width)
    }

    pub fn read<R>(&self, view: impl FnOnce(&[f16]) -> R) -> Result<R> {
        let (length, mut view, mut result) = (2 * self.rows * self.stride(), Some(view), None);
        let mut once = |bytes: &[u8]| {
            result = view.take().map(|view| view(bytemuck::cast_slice(&bytes[..length])))
        };
        self.surface.read(&mut once).map_err(device_error)?;
        Ok(result.expect("a surface calls back once"))
    }

    pub fn write<R>(&self, fill: impl FnOnce(&mut [f16]) -> R) -> Result<R> {
        let length = self.rows * self.stride();
        self.write_whole(|all| fill(&mut all[..length]))
    }

    /// Like [`Buffer::write`], with whatever the driver added to the end of the surface.
    pub fn write_whole<R>(&self, fill: impl FnOnce(&mut [f16]) -> R) -> Result<R> {
        let (mut fill, mut result) = (Some(fill), None);
        let mut once = |bytes: &mut [u8]| {
            result = fill.take().map(|fill| fill(bytemuck::cast_slice_mut(bytes)))
        };
        self.surface.write(&mut once).map_err(device_error)?;
        Ok(result.expect("a surface calls back once"))
    }

    pub fn clear(&self) -> Result<()> {
        self.write(|data| data.fill(f16::ZERO))
    }

    /// Sets every element from its row and column.
    pub fn fill(&self, element: impl Fn(usize, usize) -> f32 + Sync) -> Result<()> {
        let fill_row = |(row, into): (usize, &mut [f16])| {
            for (column, x) in into[..self.width].iter_mut().enumerate() {
                *x = f16::from_f32(element(row, column));
            }
        };
        self.write(|data| {
            data.par_chunks_mut(self.stride()).with_min_len(64).enumerate().for_each(fill_row)
        })
    }

    /// The stored numbers, without the padding of the rows.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.width];
        let port = Port::predicted("", Element::F16, [1, 1, self.rows, self.width]);
        read_port(&port, &*self.surface, &mut values).map_err(device_error)?;
        Ok(values)
    }

    /// The largest stored magnitude. It is not finite if any element is not.
    pub fn amax(&self) -> Result<f32> {
        let of_row =
            |row: &[f16]| row[..self.width].iter().map(|x| (x.to_bits() & 0x7fff) as i16).max();
        let bits = self.read(|data| data.chunks(self.stride()).filter_map(of_row).max())?;
        Ok(f16::from_bits(bits.unwrap_or(0) as u16).to_f32())
    }

    /// Combines a block of `size` rows and columns of `source`, which starts at `from`, into the
    /// block of this buffer that starts at `to`.
    pub fn merge(
        &self,
        to: [usize; 2],
        source: &Buffer,
        from: [usize; 2],
        size: [usize; 2],
        combine: impl Fn(&mut [f16], &[f16]),
    ) -> Result<()> {
        source.read(|data| {
            self.write(|target| {
                for row in 0..size[0] {
                    let into = &mut target[(to[0] + row) * self.stride() + to[1]..][..size[1]];
                    combine(into, &data[(from[0] + row) * source.stride() + from[1]..][..size[1]]);
                }
            })
        })?
    }

    /// Copies all of `source` into the block of this buffer that starts at `to`.
    pub fn paste(&self, to: [usize; 2], source: &Buffer) -> Result<()> {
        self.merge(to, source, [0, 0], [source.rows, source.width], <[f16]>::copy_from_slice)
    }

    /// Stores the host's activations, which have `width` channels for each token in turn, at an
    /// exponent of at most `highest`.
    pub fn store_tokens(&self, values: &[f32], width: usize, highest: i32) -> Result<ScaledBuffer> {
        let amaxes: Vec<f32> = values.par_chunks(TILE * width).map(amax_of).collect();
        let mut scale = Scale::fitting(amax_of(&amaxes), TARGET);
        scale.exponent = scale.exponent.min(highest);
        self.store_columns(values, width, &vec![scale.factor(); self.width])?;
        Ok(ScaledBuffer { buffer: self.clone(), scale })
    }

    /// Stores each run of `height` values as a column, times that column's factor.
    pub fn store_columns(&self, values: &[f32], height: usize, factors: &[f32]) -> Result<()> {
        let stride = self.stride();
        let store_rows = |(index, rows): (usize, &mut [f16])| {
            let first = height.min(index * TILE);
            for (block, (values, factors)) in
                values.chunks(TILE * height).zip(factors.chunks(TILE)).enumerate()
            {
                let mut tile = [[0.0; TILE]; TILE];
                for (column, (values, factor)) in values.chunks(height).zip(factors).enumerate() {
                    tile.iter_mut()
                        .zip(&values[first..])
                        .for_each(|(row, x)| row[column] = x * factor);
                }
                for (into, row) in rows.chunks_mut(stride).zip(&tile) {
                    into[block * TILE..][..TILE].convert_from_f32_slice(row);
                }
            }
        };
        debug_assert_eq!(values.len(), height * self.width);
        self.write(|data| data.par_chunks_mut(TILE * stride).enumerate().for_each(store_rows))
    }

    /// Sets the first column of each pair to the second column of `source`, and all others to zero.
    pub fn take_columns(
        &self,
        source: &Buffer,
        pairs: impl Iterator<Item = [usize; 2]>,
    ) -> Result<()> {
        let pairs: Vec<[usize; 2]> = pairs.collect();
        let take = |(into, row): (&mut [f16], &[f16])| {
            into.fill(f16::ZERO);
            pairs.iter().for_each(|&[to, from]| into[to] = row[from]);
        };
        source.read(|data| {
            self.write(|into| {
                into.chunks_mut(self.stride()).zip(data.chunks(source.stride())).for_each(take)
            })
        })?
    }

    pub fn unscaled(&self, amax: f32) -> ScaledBuffer {
        ScaledBuffer { buffer: self.clone(), scale: Scale::unscaled(amax) }
    }
}

impl ScaledBuffer {
    /// The true values, without the padding of the rows.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let (mut values, factor) = (self.buffer.to_vec()?, self.scale.factor().recip());
        values.iter_mut().for_each(|x| *x *= factor);
        Ok(values)
    }

    /// The reverse of [`Buffer::store_tokens`].
    pub fn load_tokens(&self, width: usize) -> Result<Vec<f32>> {
        let (stride, factor) = (self.buffer.stride(), self.scale.factor().recip());
        let mut values = vec![0.0; self.buffer.width * width];
        self.buffer.read(|data| {
            values.par_chunks_mut(TILE * width).enumerate().for_each(|(block, tokens)| {
                let mut tile = [[0.0; TILE]; TILE];
                for (index, rows) in data[..width * stride].chunks(TILE * stride).enumerate() {
                    for (into, row) in tile.iter_mut().zip(rows.chunks(stride)) {
                        row[block * TILE..][..TILE].convert_to_f32_slice(into);
                    }
                    for (column, token) in tokens.chunks_mut(width).enumerate() {
                        token[index * TILE..]
                            .iter_mut()
                            .zip(&tile)
                            .for_each(|(x, row)| *x = row[column] * factor);
                    }
                }
            })
        })?;
        Ok(values)
    }
}

/// The largest magnitude. It is not finite if any element is not.
pub fn amax_of(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, NaN above infinity, and integers vectorise.
    let largest = values.iter().map(|x| (x.to_bits() & 0x7fff_ffff) as i32).max();
    f32::from_bits(largest.unwrap_or(0) as u32)
}

/// Conversions go through the stack in runs of this many elements.
const RUN: usize = 512;

/// `into ← fp16(values · factor)`.
pub fn narrow(values: &[f32], factor: f32, into: &mut [f16]) {
    let mut run = [0.0; RUN];
    for (values, into) in values.chunks(RUN).zip(into.chunks_mut(RUN)) {
        let run = &mut run[..values.len()];
        run.iter_mut().zip(values).for_each(|(scaled, x)| *scaled = x * factor);
        into[..values.len()].convert_from_f32_slice(run);
    }
}

/// `into ← into + halves · factor`.
pub fn add_widened(halves: &[f16], factor: f32, into: &mut [f32]) {
    let mut run = [0.0; RUN];
    for (halves, into) in halves.chunks(RUN).zip(into.chunks_mut(RUN)) {
        let run = &mut run[..into.len()];
        halves[..into.len()].convert_to_f32_slice(run);
        into.iter_mut().zip(run).for_each(|(sum, x)| *sum += *x * factor);
    }
}
