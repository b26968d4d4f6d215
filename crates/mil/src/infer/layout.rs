//! Ops that move elements and compute nothing.

use super::call::{MAX_LIST, marked};
use super::{Call, Result, Typed};
use crate::graph::{Op, Run, Value};
use crate::{DType, MAX_RANK, Type};

fn whole(size: usize) -> Run {
    Run { start: 0, step: 1, count: size }
}

fn slice(x: Value, ty: &Type, runs: Vec<Run>) -> Typed {
    let shape: Vec<_> = runs.iter().map(|run| run.count).collect();
    (Op::Slice { x, runs }, Type::new(ty.dtype, shape))
}

/// The indices of Python's `[begin:end:step]` on an axis of `size`.
fn python_slice(size: usize, begin: Option<i64>, end: Option<i64>, step: i64) -> Run {
    let size = size as i64;
    let (first, last) = if step > 0 { (0, size) } else { (size - 1, -1) };
    let bound = |index: i64| {
        let index = if index < 0 { index + size } else { index };
        index.clamp(first.min(last), first.max(last))
    };
    let (start, end) = (begin.map_or(first, bound), end.map_or(last, bound));
    let distance = ((end - start) * step.signum()).max(0) as usize;
    let count = distance.div_ceil(step.unsigned_abs() as usize);
    Run { start: start.max(0) as usize, step: if count > 1 { step as isize } else { 1 }, count }
}

impl Call<'_> {
    pub(super) fn identity(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        Ok((Op::Reshape { x }, ty.clone()))
    }

    pub(super) fn reshape(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let given = self.ints("shape")?;
        // A 0 keeps the size of that axis, and one -1 takes what is left.
        let size = |(axis, &size): (usize, &i64)| match size {
            0 if given.len() == ty.rank() => ty.shape[axis],
            -1 => 1,
            _ => size.max(0) as usize,
        };
        let mut result =
            Type::new(ty.dtype, given.iter().enumerate().map(size).collect::<Vec<_>>());
        let open = given.iter().position(|&size| size == -1);
        if let Some(axis) = open {
            result.shape[axis] = ty.elements() / result.elements().max(1);
        }
        let fits = result.elements() == ty.elements()
            && open == given.iter().rposition(|&size| size == -1);
        self.require(fits, "shape", || {
            format!("is {given:?}, which does not hold the {} elements of {ty}", ty.elements())
        })?;
        Ok((Op::Reshape { x }, result))
    }

    pub(super) fn expand_dims(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let rank = ty.rank() + self.ints("axes")?.len().min(MAX_RANK);
        let mut sizes = ty.shape.iter().copied();
        let size = |added: bool| if added { 1 } else { sizes.next().unwrap_or(1) };
        let shape: Vec<_> = self.marks("axes", rank)?.into_iter().map(size).collect();
        Ok((Op::Reshape { x }, Type::new(ty.dtype, shape)))
    }

    pub(super) fn squeeze(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let marks = self.marks("axes", ty.rank())?;
        let units = marked(&ty.shape, &marks, true).iter().all(|&size| size == 1);
        self.require(units, "axes", || format!("names an axis of {ty} whose size is not 1"))?;
        Ok((Op::Reshape { x }, Type::new(ty.dtype, marked(&ty.shape, &marks, false))))
    }

    pub(super) fn transpose(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let perm = self.axes("perm", ty.rank())?;
        self.require(perm.len() == ty.rank(), "perm", || format!("must name each axis of {ty}"))?;
        let shape: Vec<_> = perm.iter().map(|&axis| ty.shape[axis]).collect();
        Ok((Op::Transpose { x, perm }, Type::new(ty.dtype, shape)))
    }

    pub(super) fn slice_by_size(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let (begin, sizes) = (self.ints_of("begin", ty.rank())?, self.ints_of("size", ty.rank())?);
        let run = |axis: usize| {
            let length = ty.shape[axis] as i64;
            let start = if begin[axis] < 0 { begin[axis] + length } else { begin[axis] };
            let count = if sizes[axis] == -1 { length - start } else { sizes[axis] };
            self.require(start >= 0 && count > 0 && start + count <= length, "size", || {
                format!("takes {count} elements from index {start} on axis {axis} of {ty}")
            })?;
            Ok(Run { start: start as usize, ..whole(count as usize) })
        };
        Ok(slice(x, ty, (0..ty.rank()).map(run).collect::<Result<_>>()?))
    }

    /// One flag for each axis, all false if the argument is left out.
    fn mask(&mut self, key: &str, rank: usize) -> Result<Vec<bool>> {
        let mask = self.optional(key, Self::flags)?.map_or(vec![false; rank], <[bool]>::to_vec);
        self.require(mask.len() == rank, key, || format!("needs {rank} flags"))?;
        Ok(mask)
    }

    pub(super) fn slice_by_index(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let rank = ty.rank();
        let (begin, end) = (self.ints_of("begin", rank)?, self.ints_of("end", rank)?);
        let steps = self.optional("stride", |call, key| call.ints_of(key, rank))?;
        let (open_begin, open_end) = (self.mask("begin_mask", rank)?, self.mask("end_mask", rank)?);
        let squeezed = self.mask("squeeze_mask", rank)?;
        let run = |axis: usize| {
            let step = steps.map_or(1, |steps| steps[axis]);
            self.require(step != 0, "stride", || "is zero".into())?;
            let begin = (!open_begin[axis]).then_some(begin[axis]);
            let end = (!open_end[axis] && !squeezed[axis]).then_some(end[axis]);
            let run = python_slice(ty.shape[axis], begin, end, step);
            self.require(run.count > 0, "end", || format!("leaves axis {axis} of {ty} empty"))?;
            Ok(if squeezed[axis] { Run { start: run.start, ..whole(1) } } else { run })
        };
        let (op, result) = slice(x, ty, (0..rank).map(run).collect::<Result<_>>()?);
        Ok((op, Type::new(ty.dtype, marked(&result.shape, &squeezed, false))))
    }

    pub(super) fn reverse(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let run = |(&size, back)| python_slice(size, None, None, if back { -1 } else { 1 });
        Ok(slice(x, ty, ty.shape.iter().zip(self.marks("axes", ty.rank())?).map(run).collect()))
    }

    pub(super) fn split(&mut self) -> Result<Vec<Typed>> {
        let (x, ty) = self.tensor("x")?;
        let axis = self.axis("axis", ty.rank())?;
        let length = ty.shape[axis];
        let (key, parts) = if self.has("split_sizes") {
            self.optional("num_splits", Self::int)?;
            ("split_sizes", self.ints("split_sizes")?.len())
        } else {
            ("num_splits", self.int("num_splits")?.max(0) as usize)
        };
        let sensible = (1..=MAX_LIST).contains(&parts);
        self.require(sensible, key, || format!("must make 1 to {MAX_LIST} parts"))?;
        let sizes = self.optional("split_sizes", |call, key| call.sizes(key, parts, 1))?;
        let sizes = sizes.unwrap_or_else(|| vec![length / parts; parts]);
        let covers = sizes.iter().sum::<usize>() == length;
        self.require(covers, key, || format!("does not divide axis {axis} of {ty}"))?;
        let mut runs: Vec<_> = ty.shape.iter().map(|&size| whole(size)).collect();
        runs[axis].count = 0;
        let part = |count| {
            runs[axis] = Run { start: runs[axis].start + runs[axis].count, ..whole(count) };
            slice(x, ty, runs.clone())
        };
        Ok(sizes.into_iter().map(part).collect())
    }

    pub(super) fn tile(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let reps = self.sizes("reps", ty.rank(), 1)?;
        let shape = ty.shape.iter().zip(reps).map(|(size, times)| size.saturating_mul(times));
        Ok((Op::Tile { x }, Type::new(ty.dtype, shape.collect::<Vec<_>>())))
    }

    pub(super) fn gather(&mut self) -> Result<Typed> {
        let (x, ty) = self.tensor("x")?;
        let (indices, picks) = self.tensor_of("indices", DType::Int32)?;
        let axis = self.optional("axis", |call, key| call.axis(key, ty.rank()))?.unwrap_or(0);
        let batch_dims = self.optional("batch_dims", Self::int)?.unwrap_or(0);
        self.optional("validate_indices", Self::flag)?;
        self.require(batch_dims == 0, "batch_dims", || "must be 0".into())?;
        self.require(ty.rank() > 0, "x", || "must not be a scalar".into())?;
        let shape = [&ty.shape[..axis], &picks.shape, &ty.shape[axis + 1..]].concat();
        Ok((Op::Gather { x, indices, axis }, Type::new(ty.dtype, shape)))
    }

    /// Fails unless all of `values` have one type, but for the size of the axis `free`.
    fn alike(&self, values: &[Value], free: Option<usize>) -> Result<()> {
        let first = &self.graph[values[0]].ty;
        values.iter().try_for_each(|&value| {
            let ty = &self.graph[value].ty;
            let same = |axis| Some(axis) == free || ty.shape[axis] == first.shape[axis];
            let fits =
                (ty.dtype, ty.rank()) == (first.dtype, first.rank()) && (0..ty.rank()).all(same);
            self.require(fits, "values", || format!("cannot join {first} and {ty}"))
        })
    }

    pub(super) fn concat(&mut self) -> Result<Typed> {
        let values = self.tensors("values")?;
        let mut ty = self.graph[values[0]].ty.clone();
        let (axis, interleave) = (self.axis("axis", ty.rank())?, self.flag("interleave")?);
        self.alike(&values, (!interleave).then_some(axis))?;
        let sizes = values.iter().map(|&value| self.graph.shape(value)[axis]);
        ty.shape[axis] = sizes.fold(0, usize::saturating_add);
        Ok((Op::Concat { values, axis, interleave }, ty))
    }

    pub(super) fn stack(&mut self) -> Result<Typed> {
        let values = self.tensors("values")?;
        let mut ty = self.graph[values[0]].ty.clone();
        let axis = self.axis("axis", ty.rank() + 1)?;
        self.alike(&values, None)?;
        ty.shape.insert(axis, values.len());
        Ok((Op::Concat { values, axis, interleave: false }, ty))
    }
}
