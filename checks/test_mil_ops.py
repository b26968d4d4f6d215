"""Each op's type against coremltools, and its values against coremltools or PyTorch."""

import coremltools as ct
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types
from mil_oracle import numpy_type
from mil_replay import replay

RANDOM = np.random.default_rng(0)


def halves(*shape, low=-2.0):
    return RANDOM.uniform(low, 2, shape).astype(np.float16)


def codes(dtype, *shape):
    limits = types.type_mapping.builtin_to_range(types.string_to_builtin(dtype))
    return RANDOM.integers(limits.low, limits.high, shape, endpoint=True).astype(numpy_type(dtype))


def conv(pad_type, torch_pad, strides=(1, 1), dilations=(1, 1), groups=1, kernel=(3, 2)):
    x, weight, bias = halves(2, 4, 6, 7), halves(6, 4 // groups, *kernel), halves(6)
    image, *filters = (torch.tensor(part).float() for part in (x, weight, bias))
    expected = F.conv2d(F.pad(image, torch_pad), *filters, strides, 0, dilations, groups)
    left, right, top, bottom = torch_pad if pad_type == "custom" else [0] * 4
    window = dict(strides=strides, dilations=dilations, pad=[top, bottom, left, right])
    arguments = dict(x=x, weight=weight, bias=bias, pad_type=pad_type, groups=groups, **window)
    return "conv", arguments, expected.numpy()


def max_pool(pad_type, pad, strides, ceil_mode=False):
    x = halves(2, 3, 6, 8)
    expected = F.max_pool2d(torch.tensor(x).float(), (3, 3), strides, pad, ceil_mode=ceil_mode)
    window = dict(kernel_sizes=[3, 3], strides=strides, pad=[pad * (pad_type == "custom")] * 4)
    return "max_pool", dict(x=x, pad_type=pad_type, ceil_mode=ceil_mode, **window), expected.numpy()


def einsum(equation, *shapes):
    values = tuple(halves(*shape) for shape in shapes)
    expected = np.einsum(equation, *(value.astype(np.float64) for value in values))
    return "einsum", dict(values=values, equation=equation), expected


def attention(mask):
    given = dict(query=halves(1, 2, 3, 4), key=halves(1, 2, 5, 4), value=halves(1, 2, 5, 4))
    wide = [torch.tensor(part).float() for part in given.values()]
    torch_mask = torch.tensor(mask) if mask.dtype == bool else torch.tensor(mask).float()
    expected = F.scaled_dot_product_attention(*wide, attn_mask=torch_mask)
    return "scaled_dot_product_attention", dict(given, attn_mask=mask), expected.numpy()


X, POSITIVE, HALF = halves(2, 3, 4, 5), halves(2, 3, 4, 5, low=0.2), np.float16(0.5)
UNARY = (
    "abs atan ceil cos erf exp exp2 floor identity relu round sigmoid sign sin softplus softsign "
    "square tanh"
)
BINARY = (
    "add sub mul real_div maximum minimum equal not_equal less less_equal greater greater_equal"
)
REDUCTIONS = "sum mean max min sum_square l1_norm l2_norm log_sum_exp"
MODES = ["EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"]
MASKS = dict(begin_mask=[False, False, True, False], end_mask=[False, True, True, False])
WIDE = X.astype(np.float64)
# The hardware rounds a half away from zero, where coremltools rounds it to even.
HALVES_AWAY = np.trunc(WIDE * 128 + np.copysign(0.5, WIDE)).clip(-128, 127)
SPARSE = codes("uint1", 4, 5)

# An op and its arguments, then the expected value where coremltools computes none, sums in
# fp16 or leaves an argument out.
CASES = [
    *((op, dict(x=X)) for op in UNARY.split()),
    *((op, dict(x=POSITIVE, epsilon=HALF)) for op in ["rsqrt", "log", "inverse"]),
    *(("gelu", dict(x=X, mode=mode)) for mode in MODES),
    *((op, dict(x=X, y=X[:1, :, :1].copy())) for op in BINARY.split()),
    *((f"reduce_{op}", dict(x=X, axes=[1, -1], keep_dims=False)) for op in REDUCTIONS.split()),
    *(("softmax", dict(x=X, axis=axis)) for axis in [1, -1]),
    *(("pow", dict(x=POSITIVE, y=y)) for y in [-HALF, np.float16(-1), halves(5)]),
    ("sqrt", dict(x=POSITIVE)),
    ("silu", dict(x=X), F.silu(torch.tensor(WIDE)).numpy()),
    ("relu6", dict(x=X * 4), (WIDE * 4).clip(0, 6)),
    ("leaky_relu", dict(x=X, alpha=HALF)),
    (
        "l2_norm",
        dict(x=X, epsilon=HALF),
        WIDE / np.sqrt((WIDE**2).sum((1, 2, 3), keepdims=True) + 0.5),
    ),
    ("cast", dict(x=X * 300, dtype="int16")),
    max_pool("valid", 0, (2, 1)),
    max_pool("same", 1, (1, 1)),
    max_pool("custom", 1, (2, 3), ceil_mode=True),
    einsum("nchw,nwhu->nchu", (2, 3, 4, 5), (2, 5, 4, 6)),
    einsum("abc,cbd->abd", (3, 4, 5), (5, 4, 2)),
    ("clip", dict(x=X, alpha=-HALF, beta=HALF)),
    ("select", dict(cond=X[0] > 0, a=X, b=HALF)),
    ("cast", dict(x=X, dtype="fp32")),
    ("reduce_sum", dict(x=X, axes=[0, 1, 2], keep_dims=True), WIDE.sum((0, 1, 2), keepdims=True)),
    ("layer_norm", dict(x=X, axes=[1, 3], gamma=halves(3, 5), beta=halves(3, 5), epsilon=HALF)),
    ("matmul", dict(x=X, y=halves(3, 6, 4), transpose_x=True, transpose_y=True)),
    ("linear", dict(x=X, weight=halves(6, 5), bias=halves(6))),
    conv("valid", [0] * 4, kernel=(1, 1)),
    conv("valid", [0] * 4, dilations=(2, 1), groups=2),
    conv("custom", [0, 3, 2, 1], strides=(2, 3)),
    conv("same", [0, 1, 1, 1]),
    conv("same_lower", [1, 0, 1, 1]),
    attention(halves(3, 5)),
    attention(np.tri(3, 5, dtype=bool)),
    ("reshape", dict(x=X, shape=[6, -1, 2])),
    ("reshape", dict(x=X, shape=[0, 1, -1, 0])),
    ("expand_dims", dict(x=X[0], axes=[0, -1])),
    ("squeeze", dict(x=X[:1, :, :1].copy(), axes=[0, 2])),
    ("transpose", dict(x=X, perm=[0, 2, 1, -1])),
    ("reverse", dict(x=X, axes=[1, 3])),
    ("tile", dict(x=X, reps=[1, 2, 1, 3])),
    ("slice_by_size", dict(x=X, begin=[0, 1, 2, 1], size=[-1, 2, 1, -1])),
    (
        "slice_by_index",
        dict(x=X, begin=[0, 1, 0, -4], end=[9, 0, 0, 5], stride=[1, 1, -1, 2], **MASKS),
    ),
    (
        "slice_by_index",
        dict(x=X[0], begin=[-1, 0, 1], end=[0, 4, 3], squeeze_mask=[True, False, False]),
    ),
    ("split", dict(x=X, axis=2, num_splits=2)),
    ("split", dict(x=X, axis=-1, split_sizes=[2, 3])),
    ("stack", dict(values=(X, POSITIVE), axis=2)),
    ("concat", dict(values=(X, halves(2, 1, 4, 5)), axis=1, interleave=False)),
    (
        "concat",
        dict(values=(X, POSITIVE), axis=1, interleave=True),
        np.stack([X, POSITIVE], 2).reshape(2, 6, 4, 5),
    ),
    ("gather", dict(x=X, indices=np.int32([[2, 0]]), axis=1)),
    ("quantize", dict(input=X, scale=np.float16(2**-7), output_dtype="int8"), HALVES_AWAY),
    (
        "quantize",
        dict(
            input=X,
            scale=np.float16([0.5, 1, 2]),
            zero_point=np.uint8([7, 8, 9]),
            axis=1,
            output_dtype="uint8",
        ),
    ),
    ("dequantize", dict(input=codes("int8", 2, 3), scale=halves(3, low=0.1), axis=1)),
    (
        "constexpr_affine_dequantize",
        dict(quantized_data=codes("uint8", 2, 3), scale=halves(2), zero_point=np.uint8(9), axis=0),
    ),
    (
        "constexpr_blockwise_shift_scale",
        dict(data=codes("int4", 4, 6), scale=halves(2, 3), offset=codes("int4", 2, 3)),
    ),
    ("constexpr_lut_to_dense", dict(indices=codes("uint3", 4, 5), lut=halves(2, 1, 8, 1))),
    ("constexpr_sparse_to_dense", dict(mask=SPARSE, nonzero_data=halves(SPARSE.sum()))),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_op_has_the_type_and_values_that_others_give_it(anetrain, tmp_path, case):
    name, arguments, *expected = case
    with Function({}, opset_version=ct.target.iOS18):
        results = getattr(mb, name)(**arguments)
    op = (results[0] if isinstance(results, list | tuple) else results).op
    if hasattr(op, "materialized_val_inference"):
        expected = [op.materialized_val_inference()]
    expected = expected or [one.val for one in op.outputs]

    found = replay(anetrain, tmp_path, [op], op.outputs, inputs={})
    for ours, values in zip(found, expected, strict=True):
        # coremltools rounds a few steps to fp16, each by 2⁻¹¹ of a number up to about 4.
        values = np.asarray(values, np.float32)
        np.testing.assert_allclose(ours, values, rtol=2e-3, atol=2e-3, strict=True)
