//! Each op on row-major f32 tensors.

mod elementwise;
mod fold;
mod layout;
mod products;
mod quantized;
mod walk;

use anetrain_ane_sys::Result;
use anetrain_mil::graph::{Graph, Op, Value};

use self::quantized::Blocks;
use crate::Numerics;
use crate::loops::{CHUNK, chunks};
use crate::pool::{Array, Buffer, Pool};

/// A tensor's elements with its shape.
#[derive(Clone, Copy)]
struct View<'a> {
    data: &'a [f32],
    shape: &'a [usize],
}

/// What every kernel needs.
#[derive(Clone)]
pub(crate) struct Kernels {
    pub numerics: Numerics,
    pub pool: Pool,
}

impl Kernels {
    /// The kernels for the inner steps of one op, which do not round.
    fn exact(&self) -> Self {
        Self { numerics: Numerics::EXACT, pool: self.pool.clone() }
    }

    /// A new buffer of `length` floats, which `each` writes in [`chunks`] of `size`.
    fn fill(&self, length: usize, size: usize, each: impl Fn(usize, &mut [f32]) + Sync) -> Buffer {
        let mut out = self.pool.take(length);
        chunks(&mut out, size, each);
        out
    }

    fn round(&self, values: &mut [f32]) {
        if self.numerics.ties.is_some() {
            chunks(values, CHUNK, |_, chunk| self.numerics.round(chunk));
        }
    }

    /// Computes a node's result from `values`, which holds its operands.
    pub fn compute(&self, graph: &Graph, result: Value, values: &[Option<Array>]) -> Result<Array> {
        let tensor = |value: Value| values[value.index()].as_ref().expect("a value before its use");
        let view = |value: Value| View { data: tensor(value), shape: graph.shape(value) };
        let ty = &graph[result].ty;
        let shape = &ty.shape[..];
        let buffer = match graph.node(result).expect("a computed value").op {
            Op::Reshape { x } => return Ok(tensor(x).clone()),
            Op::Slice { x, ref runs } => return Ok(self.slice(tensor(x), graph.shape(x), runs)),
            Op::Transpose { x, ref perm } => {
                return Ok(self.transpose(tensor(x), graph.shape(x), perm));
            }
            Op::Tile { x } => self.tile(view(x), shape),
            Op::Concat { ref values, axis, interleave } => {
                let parts: Vec<_> = values.iter().map(|&value| view(value).data).collect();
                self.concat(&parts, shape, axis, interleave)
            }
            Op::Gather { x, indices, axis } => self.gather(view(x), tensor(indices), axis)?,
            Op::Unary { function, x } => self.unary(function, tensor(x)),
            Op::Binary { function, x, y } => self.binary(function, view(x), view(y), shape),
            Op::Select { cond, a, b } => self.select([cond, a, b].map(view), shape),
            Op::Cast { x } => self.cast(tensor(x), ty.dtype),
            Op::Reduce { function, x, ref reduced } => self.reduce(function, view(x), reduced),
            Op::Softmax { x, axis } => self.softmax(view(x), axis),
            Op::LayerNorm { x, ref reduced, gamma, beta, epsilon } => {
                let learned = [gamma, beta].map(|learned| learned.map(|value| view(value).data));
                self.layer_norm(view(x), reduced, learned, epsilon)
            }
            Op::L2Norm { x, epsilon } => self.l2_norm(view(x), epsilon),
            Op::MaxPool { x, kernel, window } => self.max_pool(view(x), kernel, window, shape),
            Op::Einsum { x, y } => {
                return Ok(self.einsum([x, y].map(|one| (tensor(one), graph.shape(one))), shape));
            }
            Op::Matmul { x, y, transpose_x, transpose_y } => {
                self.matmul([view(x), view(y)], [transpose_x, transpose_y], shape)
            }
            Op::Linear { x, weight, bias } => self.linear(view(x), view(weight), bias.map(view)),
            Op::Conv { x, weight, bias, window } => {
                self.conv(view(x), view(weight), bias.map(view), window, shape)
            }
            Op::Attention { query, key, value, mask } => {
                let heeded =
                    |mask: &Value| !(self.numerics.ignores_constant_masks && graph[*mask].constant);
                let mask = mask.filter(heeded).map(|mask| (view(mask), graph[mask].ty.dtype));
                self.attention([query, key, value].map(view), mask, shape)
            }
            Op::Quantize(ref affine) => self.quantize(Blocks::of(affine, view), ty.dtype),
            Op::Dequantize(ref affine) => self.dequantize(Blocks::of(affine, view)),
            Op::Lookup { indices, lut } => self.look_up(view(indices), view(lut)),
            Op::Scatter { mask, nonzero_data } => {
                self.scatter(tensor(mask), tensor(nonzero_data))?
            }
        };
        Ok(buffer.into())
    }
}
