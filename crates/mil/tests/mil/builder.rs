use anetrain_chip::Chip;
use anetrain_mil::{Builder, Module, check};
use half::f16;

/// A program with most of the builder's ops.
pub fn sample() -> Module {
    let mut b = Builder::new();
    let (x, y) = (b.input("in000", &[1, 64, 1, 32]), b.input("in001", &[1, 1, 32, 32]));
    let weight = b.constant(&[64, 64, 1, 1], &[f16::ONE; 64 * 64]);
    let hidden = b.conv(x, weight);
    let hidden = b.through_int8(hidden, &[0.5]);
    let weight = b.constexpr_affine_dequantize(&[64, 64, 1, 1], &[3; 64 * 64], &[0.25]);
    let hidden = b.conv(hidden, weight);
    let heads = b.reshape(hidden, &[1, 2, 32, 32]);
    let heads = b.transpose(heads, &[0, 1, 3, 2]);
    let scores = b.matmul(heads, y, false, true);
    let scores = b.softmax(scores, 3);
    let first = b.slice_by_size(scores, &[0; 4], &[1, 1, 32, 32]);
    let joined = b.concat(&[first, y], 1);
    let sums = b.reduce_sum(joined, &[1]);
    b.output("out000", sums);
    b.finish()
}

#[test]
fn what_is_built_passes_on_every_chip_without_a_warning() {
    let program = sample().program;
    for chip in Chip::ALL {
        let found = check(&program, chip);
        assert!(found.is_empty(), "{found:?}");
    }
}

#[test]
fn dead_code_goes_and_each_output_is_the_result_of_an_op() {
    let mut b = Builder::new();
    let x = b.input("in000", &[32]);
    let unused = b.constant(&[32], &[f16::ONE; 32]);
    b.add(x, unused);
    b.output("out000", x);
    let Module { program, blob } = b.finish();
    let text = program.to_string();
    let expected = [
        "    func main<ios18>(tensor<fp16, [32]> in000) {",
        r#"        fp16 v3 = const()[name = string("v3"), val = fp16(0x1p+0)];"#,
        r#"        tensor<fp16, [32]> out000 = mul(x = in000, y = v3)[name = string("out000")];"#,
        "    } -> (out000);",
        "}",
    ];
    assert_eq!(text.lines().skip(3).collect::<Vec<_>>(), expected);
    assert_eq!(blob, None);
}

#[test]
#[should_panic(expected = "does not broadcast: [3] with [2]")]
fn operands_that_do_not_fit_are_caught_where_they_meet() {
    let mut b = Builder::new();
    let (x, y) = (b.input("x", &[2]), b.input("y", &[3]));
    b.add(x, y);
}

/// These spellings are derived from the names of variants, so a renamed variant would lose its op.
#[test]
fn each_function_is_known_by_its_name_in_mil() {
    let mut b = Builder::new();
    let x = b.input("x", &[2, 4]);
    let unary = "abs ceil cos erf exp exp2 floor relu round sigmoid sign silu sin sqrt square tanh";
    for op in unary.split(' ') {
        b.op(op, [("x", x.into())]);
    }
    let arithmetic = "add sub mul real_div pow maximum minimum";
    let comparisons = "equal not_equal less less_equal greater greater_equal";
    for op in arithmetic.split(' ').chain(comparisons.split(' ')) {
        b.op(op, [("x", x.into()), ("y", x.into())]);
    }
    for function in ["sum", "mean", "max", "min", "sum_square", "l2_norm", "log_sum_exp"] {
        let y = b.reduce(&format!("reduce_{function}"), x, &[1]);
        assert_eq!(b.shape(y), [2, 1]);
    }
}
