//! Matrix products, convolutions and attention.

use super::{Call, Result, Typed};
use crate::graph::{Op, Window};
use crate::{DType, Type};

#[derive(Clone, Copy)]
enum Padding {
    Valid,
    Custom,
    /// Keeps the size, with the odd zero before or after.
    Same {
        odd_before: bool,
    },
}

impl Call<'_> {
    /// The batch axes, then the rows and columns after any transpose.
    fn matrices<'t>(
        &self,
        key: &str,
        ty: &'t Type,
        transposed: bool,
    ) -> Result<(&'t [usize], usize, usize)> {
        match ty.shape.split_last_chunk() {
            Some((batch, &[rows, columns])) if transposed => Ok((batch, columns, rows)),
            Some((batch, &[rows, columns])) => Ok((batch, rows, columns)),
            None => Err(self.fault(key, &format!("needs a rank of at least 2, but is {ty}"))),
        }
    }

    fn contracts(&self, key: &str, length: usize, other: usize) -> Result<()> {
        self.require(length == other, key, || {
            format!("has {length} elements to contract, but the other operand has {other}")
        })
    }

    pub(super) fn matmul(&mut self) -> Result<Typed> {
        let (x, left) = self.floats("x")?;
        let (y, right) = self.tensor_of("y", left.dtype)?;
        let (transpose_x, transpose_y) = (self.flag("transpose_x")?, self.flag("transpose_y")?);
        let (left_batch, rows, inner) = self.matrices("x", left, transpose_x)?;
        let (right_batch, length, columns) = self.matrices("y", right, transpose_y)?;
        self.contracts("y", length, inner)?;
        let mut shape = self.broadcast("y", right_batch, left_batch)?;
        shape.extend([rows, columns]);
        Ok((Op::Matmul { x, y, transpose_x, transpose_y }, Type::new(left.dtype, shape)))
    }

    pub(super) fn linear(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        let (weight, matrix) = self.tensor_of("weight", ty.dtype)?;
        let (&[outputs, inputs], Some((&length, batch))) =
            (&matrix.shape[..], ty.shape.split_last())
        else {
            return Err(self.fault("weight", &format!("is {matrix}, which cannot apply to {ty}")));
        };
        self.contracts("weight", inputs, length)?;
        let bias = self.optional_exactly("bias", &Type::new(ty.dtype, [outputs]))?;
        Ok((Op::Linear { x, weight, bias }, Type::new(ty.dtype, [batch, &[outputs]].concat())))
    }

    pub(super) fn conv(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        let (weight, kernel) = self.tensor_of("weight", ty.dtype)?;
        for (key, ty) in [("x", ty), ("weight", kernel)] {
            self.require(ty.rank() == 4, key, || format!("must have rank 4, but is {ty}"))?;
        }
        let (channels, outputs) = (ty.shape[1], kernel.shape[0]);
        let groups = usize::try_from(self.int("groups")?).unwrap_or(0);
        let divides = groups > 0 && channels % groups == 0 && outputs % groups == 0;
        self.require(divides, "groups", || format!("must divide {channels} and {outputs}"))?;
        self.contracts("weight", kernel.shape[1], channels / groups)?;
        let (window, [height, width]) = self.window(ty, kernel, groups)?;
        let bias = self.optional_exactly("bias", &Type::new(ty.dtype, [outputs]))?;
        let shape = [ty.shape[0], outputs, height, width];
        Ok((Op::Conv { x, weight, bias, window }, Type::new(ty.dtype, shape)))
    }

    /// How the kernel moves, and the height and width of the result.
    fn window(&mut self, x: &Type, kernel: &Type, groups: usize) -> Result<(Window, [usize; 2])> {
        let paddings = [
            (Padding::Valid, "valid"),
            (Padding::Custom, "custom"),
            (Padding::Same { odd_before: false }, "same"),
            (Padding::Same { odd_before: true }, "same_lower"),
        ];
        let padding = self.choice("pad_type", &paddings)?;
        let (strides, dilations) = (self.sizes("strides", 2, 1)?, self.sizes("dilations", 2, 1)?);
        let custom = self.sizes("pad", 4, 0)?;
        let (mut pad, mut sizes) = ([0; 2], [0; 2]);
        for axis in 0..2 {
            let (size, stride) = (x.shape[2 + axis], strides[axis]);
            let reach =
                (kernel.shape[2 + axis] - 1).saturating_mul(dilations[axis]).min(1 << 48) + 1;
            let (before, total) = match padding {
                Padding::Valid => (0, 0),
                Padding::Custom => (custom[2 * axis], custom[2 * axis] + custom[2 * axis + 1]),
                Padding::Same { odd_before } => {
                    let total = ((size.div_ceil(stride) - 1) * stride + reach).saturating_sub(size);
                    ((total + usize::from(odd_before)) / 2, total)
                }
            };
            self.require(reach <= size + total, "weight", || format!("reaches past {x}"))?;
            (pad[axis], sizes[axis]) = (before, (size + total - reach) / stride + 1);
        }
        let (strides, dilations) = ([strides[0], strides[1]], [dilations[0], dilations[1]]);
        Ok((Window { strides, dilations, pad, groups }, sizes))
    }

    pub(super) fn attention(&mut self) -> Result<Typed> {
        let (query, queries) = self.floats("query")?;
        let (key, keys) = self.tensor_of("key", queries.dtype)?;
        let (value, values) = self.tensor_of("value", queries.dtype)?;
        let (batch, rows, depth) = self.matrices("query", queries, false)?;
        let (key_batch, count, key_depth) = self.matrices("key", keys, false)?;
        let (value_batch, value_count, columns) = self.matrices("value", values, false)?;
        for (name, other) in [("key", key_batch), ("value", value_batch)] {
            self.require(other == batch, name, || format!("must start with the axes {batch:?}"))?;
        }
        self.contracts("key", key_depth, depth)?;
        self.contracts("value", value_count, count)?;
        let scores = [batch, &[rows, count]].concat();
        let mask = self.optional("attn_mask", |call, name| {
            let (mask, ty) = call.tensor(name)?;
            let fits = [queries.dtype, DType::Bool].contains(&ty.dtype)
                && call.broadcast(name, &ty.shape, &scores)? == scores;
            call.require(fits, name, || format!("is {ty}, but the scores are {scores:?}"))?;
            Ok(mask)
        })?;
        let ty = Type::new(queries.dtype, [batch, &[rows, columns]].concat());
        Ok((Op::Attention { query, key, value, mask }, ty))
    }
}
