//! Quantised activations and compressed weights.

use super::{Call, Result, Typed};
use crate::graph::{Affine, Op, Value};
use crate::rules::R33;
use crate::{DType, Diagnostic, Type};

impl<'a> Call<'a> {
    /// An operand that is known at compile time.
    fn constant(&mut self, key: &str) -> Result<(Value, &'a Type)> {
        let (value, ty) = self.tensor(key)?;
        self.require(self.graph[value].constant, key, || "must be a constant".into())?;
        Ok((value, ty))
    }

    fn scale(&mut self) -> Result<(Value, &'a Type)> {
        self.constant("scale")?;
        self.floats("scale")
    }

    /// The map with one scale, or one for each index of `axis`, and the type of its numbers.
    fn per_channel(&mut self, x: Value, codes: DType) -> Result<(Affine, DType)> {
        let shape = self.graph.shape(x);
        let axis = self.optional("axis", |call, key| call.axis(key, shape.len()))?;
        let weights = self.op.text == "constexpr_affine_dequantize";
        if weights && axis == Some(1) {
            let message = "`constexpr_affine_dequantize` has `axis` 1";
            return Err(Diagnostic::error(&R33, self.op.span, message));
        }
        let (scale, scales) = self.scale()?;
        let zero_point = self.optional("zero_point", |call, key| {
            call.constant(key)?;
            call.tensor_of(key, codes)
        })?;
        let mut blocks = vec![1; shape.len()];
        for (key, given) in [("scale", Some(scales)), ("zero_point", zero_point.map(|one| one.1))] {
            let Some(ty) = given.filter(|ty| ty.elements() > 1) else { continue };
            let axis = axis.filter(|&axis| ty.shape == [shape[axis]]).ok_or_else(|| {
                self.fault(key, &format!("is {ty}: give one, or one for each index of `axis`"))
            })?;
            blocks[axis] = shape[axis];
        }
        Ok((Affine { x, scale, zero_point: zero_point.map(|one| one.0), blocks }, scales.dtype))
    }

    pub(super) fn quantize(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("input")?;
        let codes =
            self.choice("output_dtype", &[(DType::Int8, "int8"), (DType::Uint8, "uint8")])?;
        let (affine, numbers) = self.per_channel(x, codes)?;
        self.require(numbers == ty.dtype, "scale", || format!("must hold {}", ty.dtype))?;
        Ok((Op::Quantize(affine), Type::new(codes, ty.shape.clone())))
    }

    pub(super) fn dequantize(&mut self, key: &str) -> Result<Typed> {
        let (x, ty) = self.tensor(key)?;
        let bytes = matches!(ty.dtype, DType::Int8 | DType::Uint8);
        self.require(bytes, key, || format!("must hold int8 or uint8, but is {ty}"))?;
        let (affine, numbers) = self.per_channel(x, ty.dtype)?;
        Ok((Op::Dequantize(affine), Type::new(numbers, ty.shape.clone())))
    }

    /// Fails unless each axis of `ty` falls into as many equal blocks as `blocks` says.
    fn divides(&self, key: &str, blocks: &[usize], ty: &Type) -> Result<()> {
        let even = ty.shape.iter().zip(blocks).all(|(size, count)| size % count == 0);
        self.require(even && blocks.len() == ty.rank(), key, || {
            format!("has {blocks:?} blocks, which do not divide {ty}")
        })
    }

    pub(super) fn blockwise_shift_scale(&mut self) -> Result<Typed> {
        let (x, ty) = self.constant("data")?;
        let (scale, scales) = self.scale()?;
        self.divides("scale", &scales.shape, ty)?;
        let zero_point = self.optional("offset", |call, key| {
            let (offset, offsets) = call.constant(key)?;
            call.require(offsets.shape == scales.shape, key, || "must match `scale`".into())?;
            Ok(offset)
        })?;
        let affine = Affine { x, scale, zero_point, blocks: scales.shape.clone() };
        Ok((Op::Dequantize(affine), Type::new(scales.dtype, ty.shape.clone())))
    }

    pub(super) fn lut_to_dense(&mut self) -> Result<Typed> {
        let (indices, ty) = self.constant("indices")?;
        let (lut, table) = self.constant("lut")?;
        let codes = ty.dtype.range().filter(|range| *range.start() == 0 && *range.end() < 256);
        let entries = codes.map(|range| *range.end() as usize + 1).ok_or_else(|| {
            self.fault("indices", &format!("must be unsigned and at most 8 bits, but is {ty}"))
        })?;
        let Some(blocks) = table.shape.strip_suffix(&[entries, 1]) else {
            return Err(self.fault("lut", &format!("must end in [{entries}, 1], but is {table}")));
        };
        self.divides("lut", blocks, ty)?;
        Ok((Op::Lookup { indices, lut }, Type::new(table.dtype, ty.shape.clone())))
    }

    pub(super) fn sparse_to_dense(&mut self) -> Result<Typed> {
        self.constant("mask")?;
        let (mask, ty) = self.tensor_of("mask", DType::Uint1)?;
        let (nonzero_data, list) = self.constant("nonzero_data")?;
        let is_list = list.rank() == 1;
        self.require(is_list, "nonzero_data", || format!("must be a list, but is {list}"))?;
        Ok((Op::Scatter { mask, nonzero_data }, Type::new(list.dtype, ty.shape.clone())))
    }
}
