//! Matrix products, attention, and the ops that slide a kernel over an image.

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

/// An equation with each letter replaced by the place where it first appears. `None` if it is long.
fn pattern(equation: &str) -> Option<Vec<Option<usize>>> {
    let place = |mark: char| if mark.is_alphabetic() { equation.find(mark) } else { None };
    let has_its_marks = equation.len() < 32 && equation.contains(',') && equation.contains("->");
    has_its_marks.then(|| equation.chars().map(place).collect())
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
        let dilations = self.sizes("dilations", 2, 1)?;
        let reach = |axis: usize| {
            (kernel.shape[2 + axis] - 1).saturating_mul(dilations[axis]).min(1 << 48) + 1
        };
        let (window, [height, width]) = self.window(ty, ("weight", [reach(0), reach(1)]), false)?;
        let window = Window { dilations: [dilations[0], dilations[1]], groups, ..window };
        let bias = self.optional_exactly("bias", &Type::new(ty.dtype, [outputs]))?;
        let shape = [ty.shape[0], outputs, height, width];
        Ok((Op::Conv { x, weight, bias, window }, Type::new(ty.dtype, shape)))
    }

    pub(super) fn max_pool(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        self.require(ty.rank() == 4, "x", || format!("must have rank 4, but is {ty}"))?;
        let kernel = self.sizes("kernel_sizes", 2, 1)?;
        let (kernel, ceil_mode) = ([kernel[0], kernel[1]], self.flag("ceil_mode")?);
        let (window, [height, width]) = self.window(ty, ("kernel_sizes", kernel), ceil_mode)?;
        let shape = [ty.shape[0], ty.shape[1], height, width];
        Ok((Op::MaxPool { x, kernel, window }, Type::new(ty.dtype, shape)))
    }

    /// How a kernel moves, and the height and width of the result. The argument `key` gives the
    /// kernel, which `reaches` this far along each axis. In `ceil_mode` it may hang over the end.
    fn window(
        &mut self,
        x: &Type,
        (key, reaches): (&str, [usize; 2]),
        ceil_mode: bool,
    ) -> Result<(Window, [usize; 2])> {
        let paddings = [
            (Padding::Valid, "valid"),
            (Padding::Custom, "custom"),
            (Padding::Same { odd_before: false }, "same"),
            (Padding::Same { odd_before: true }, "same_lower"),
        ];
        let padding = self.choice("pad_type", &paddings)?;
        let strides = self.sizes("strides", 2, 1)?;
        let custom = self.sizes("pad", 4, 0)?;
        let (mut pad, mut sizes) = ([0; 2], [0; 2]);
        for axis in 0..2 {
            let (size, stride, reach) = (x.shape[2 + axis], strides[axis], reaches[axis]);
            let (before, total) = match padding {
                Padding::Valid => (0, 0),
                Padding::Custom => (custom[2 * axis], custom[2 * axis] + custom[2 * axis + 1]),
                Padding::Same { odd_before } => {
                    let total = ((size.div_ceil(stride) - 1) * stride + reach).saturating_sub(size);
                    ((total + usize::from(odd_before)) / 2, total)
                }
            };
            self.require(reach <= size + total, key, || format!("reaches past {x}"))?;
            let travel = size + total - reach;
            // A last position that starts in the padding does not count.
            let overhangs =
                ceil_mode && travel % stride > 0 && travel.next_multiple_of(stride) < before + size;
            (pad[axis], sizes[axis]) = (before, travel / stride + 1 + usize::from(overhangs));
        }
        Ok((Window { strides: [strides[0], strides[1]], dilations: [1; 2], pad, groups: 1 }, sizes))
    }

    pub(super) fn einsum(&mut self) -> Result<Typed> {
        let [x, y] = self.tensors("values")?[..] else {
            return Err(self.fault("values", "must be two tensors"));
        };
        let (left, right) = (&self.graph[x].ty, &self.graph[y].ty);
        let fits =
            left.dtype.is_float() && left.dtype == right.dtype && left.rank() == right.rank();
        let ranks =
            || format!("must be floats of one type and of rank 3 or 4, but are {left} and {right}");
        self.require(fits && (3..=4).contains(&left.rank()), "values", ranks)?;
        let (batch, equation) = (left.rank() - 3, self.string("equation")?);
        let wanted = ["chw,whu->chu", "nchw,nwhu->nchu"][batch];
        self.require(pattern(equation) == pattern(wanted), "equation", || {
            format!("is {equation:?}, but must have the form {wanted:?}")
        })?;
        self.contracts("values", right.shape[batch], left.shape[batch + 2])?;
        let others = |ty: &Type| [&ty.shape[..batch], &[1, ty.shape[batch + 1], 1]].concat();
        let mut shape = self.broadcast("values", &others(right), &others(left))?;
        (shape[batch], shape[batch + 2]) = (left.shape[batch], right.shape[batch + 2]);
        Ok((Op::Einsum { x, y }, Type::new(left.dtype, shape)))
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
