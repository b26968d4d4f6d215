//! The builder's method for each op that we emit, which passes all of that op's arguments.

use half::f16;

use super::{Arg, Builder};
use crate::{DType, Data, Literal, Type, Value};

macro_rules! elementwise {
    ($operands:tt: $($op:ident),*) => { $(elementwise!(@one $op $operands);)* };
    (@one $op:ident ($($operand:ident),*)) => {
        #[doc = concat!("The elementwise op `", stringify!($op), "`.")]
        pub fn $op(&mut self, $($operand: Value),*) -> Value {
            self.op(stringify!($op), [$((stringify!($operand), $operand.into())),*])
        }
    };
}

impl Builder {
    /// Constant weights `scale · code`. `scales` holds one number, or one for each index of the
    /// first axis, a form that is disputed (R33).
    pub fn constexpr_affine_dequantize(
        &mut self,
        shape: &[usize],
        codes: &[i8],
        scales: &[f32],
    ) -> Value {
        let data = self.stored(Type::new(DType::Int8, shape), bytemuck::cast_slice(codes));
        let attributes = vec![
            ("axis", Literal::int(0)),
            ("quantized_data", data),
            ("scale", self.scales(scales)),
            ("zero_point", Literal::new(Type::new(DType::Int8, []), Data::Ints(vec![0]))),
        ];
        self.push("constexpr_affine_dequantize", Vec::new(), attributes)
    }

    fn scales(&mut self, scales: &[f32]) -> Literal {
        if let [scale] = scales {
            return Literal::fp16(*scale);
        }
        let halves: Vec<_> = scales.iter().map(|&scale| f16::from_f32(scale)).collect();
        self.stored(Type::new(DType::Fp16, [halves.len()]), bytemuck::cast_slice(&halves))
    }

    /// `x` after a trip through int8, with one scale or one for each channel.
    pub fn through_int8(&mut self, x: Value, scales: &[f32]) -> Value {
        let scale = self.scales(scales);
        let mut shared = vec![("scale", Arg::from(self.literal(scale)))];
        shared.extend((scales.len() > 1).then(|| ("axis", Literal::int(1).into())));
        let own = [("input", x.into()), ("output_dtype", Literal::string("int8").into())];
        let codes = self.op("quantize", shared.iter().cloned().chain(own));
        self.op("dequantize", shared.into_iter().chain([("input", codes.into())]))
    }

    elementwise!((x, y): add, sub, mul, real_div, pow, minimum, maximum);
    elementwise!((x): abs, exp, sigmoid, sqrt);

    /// Normalises along one axis.
    pub fn softmax(&mut self, x: Value, axis: usize) -> Value {
        // The last axis has its hardware record as -1.
        let axis = if axis + 1 == self.shape(x).len() { -1 } else { axis as i64 };
        self.op("softmax", [("x", x.into()), ("axis", Literal::int(axis).into())])
    }

    /// Sums over `axes`, which stay with size 1.
    pub fn reduce_sum(&mut self, x: Value, axes: &[usize]) -> Value {
        self.reduce("reduce_sum", x, axes)
    }

    /// The largest element over `axes`, which stay with size 1.
    pub fn reduce_max(&mut self, x: Value, axes: &[usize]) -> Value {
        self.reduce("reduce_max", x, axes)
    }

    /// Any `reduce_` op over `axes`, which stay with size 1.
    pub fn reduce(&mut self, op: &str, x: Value, axes: &[usize]) -> Value {
        let (axes, keep) = (Literal::sizes(axes).into(), Literal::bool(true).into());
        self.op(op, [("x", x.into()), ("axes", axes), ("keep_dims", keep)])
    }

    /// A product over the last two axes. The others broadcast.
    pub fn matmul(&mut self, x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value {
        let arguments = [
            ("x", x.into()),
            ("y", y.into()),
            ("transpose_x", Literal::bool(transpose_x).into()),
            ("transpose_y", Literal::bool(transpose_y).into()),
        ];
        self.op("matmul", arguments)
    }

    /// A linear layer over channels: `[N, I, H, W]` and `[O, I, 1, 1]` give `[N, O, H, W]`.
    pub fn conv(&mut self, x: Value, weight: Value) -> Value {
        let arguments = [
            ("x", x.into()),
            ("weight", weight.into()),
            ("strides", Literal::sizes(&[1, 1]).into()),
            ("pad_type", Literal::string("valid").into()),
            ("pad", Literal::sizes(&[0; 4]).into()),
            ("dilations", Literal::sizes(&[1, 1]).into()),
            ("groups", Literal::int(1).into()),
        ];
        self.op("conv", arguments)
    }

    /// The same elements in another shape. It is `x` itself if that has the shape already.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Value {
        if self.shape(x) == shape {
            return x;
        }
        self.op("reshape", [("x", x.into()), ("shape", Literal::sizes(shape).into())])
    }

    /// Axis `i` of the result is axis `perm[i]` of `x`.
    pub fn transpose(&mut self, x: Value, perm: &[usize]) -> Value {
        self.op("transpose", [("x", x.into()), ("perm", Literal::sizes(perm).into())])
    }

    /// `size[i]` elements from `begin[i]` on each axis.
    pub fn slice_by_size(&mut self, x: Value, begin: &[usize], size: &[usize]) -> Value {
        let (begin, size) = (Literal::sizes(begin).into(), Literal::sizes(size).into());
        self.op("slice_by_size", [("x", x.into()), ("begin", begin), ("size", size)])
    }

    /// The slices of `x` along `axis` that the int32 `indices` name. Only Core ML can run it.
    pub fn gather(&mut self, x: Value, indices: Value, axis: usize) -> Value {
        let arguments = [
            ("x", x.into()),
            ("indices", indices.into()),
            ("axis", Literal::int(axis as i64).into()),
            ("batch_dims", Literal::int(0).into()),
            ("validate_indices", Literal::bool(false).into()),
        ];
        self.op("gather", arguments)
    }

    /// Joins values along an axis. One value is returned as it is.
    pub fn concat(&mut self, values: &[Value], axis: usize) -> Value {
        if let [only] = values {
            return *only;
        }
        let arguments = [
            ("values", Arg::Tuple(values.to_vec())),
            ("axis", Literal::int(axis as i64).into()),
            ("interleave", Literal::bool(false).into()),
        ];
        self.op("concat", arguments)
    }
}
