use anetrain_chip::Chip;
use anetrain_mil::{RULES, Severity, check, parse};

use crate::text;

const NO: &str = "no = bool(false)";
const ONES: &str = "ones = I[1, 1]";
const CONV: [&str; 4] =
    [ONES, "pad = I[0, 0, 0, 0]", "valid = string(\"valid\")", "one = int32(1)"];
const BY_W: &str = "conv(x = x, weight = w, strides = ones, dilations = ones, pad = pad, pad_type = valid, groups = one)";

/// A program that breaks a rule, and what the rule says on M1 to M5: `E`, `W` or `-`.
struct Case(&'static str, &'static str, String);

fn unary(ty: &str, before: &[&str], op: &str) -> String {
    let last = format!("{ty} y = {op}");
    text(&format!("{ty} x"), &[before, &[&last]].concat(), "y")
}

fn conv(inputs: &str, before: &[&str], result: &str, after: &[&str], output: &str) -> String {
    text(inputs, &[&CONV, before, &[&format!("{result} y = {BY_W}")], after].concat(), output)
}

fn matmul(size: usize, other: &str) -> String {
    let product =
        format!("T[32, 32] y = matmul(x = x, y = {other}, transpose_x = yes, transpose_y = no)");
    text(&format!("T[{size}, 32] w, T[{size}, 32] x"), &[NO, "yes = bool(true)", &product], "y")
}

fn weights(parameters: &str) -> String {
    let data = "quantized_data = tensor<int8, [2, 32]>(BLOB(w, 64)), zero_point = int8(0)";
    let head = format!("T[2, 32] w = constexpr_affine_dequantize()[{data}, {parameters}, END");
    unary("T[2, 32]", &[&head], "add(x = x, y = w)").replace("END[", "")
}

fn language() -> Vec<Case> {
    let plain = unary("T[32]", &[], "abs(x = x)");
    vec![
        Case("syntax", "EEEEE", plain.replacen(';', "", 1)),
        Case("name", "EEEEE", unary("T[32]", &[], "abs(x = y)")),
        Case("name", "EEEEE", unary("T[32]", &["x = fp16(1)"], "abs(x = x)")),
        Case("name", "EEEEE", unary("T[32]", &["state = fp16(1)"], "abs(x = x)")),
        Case("type", "EEEEE", text("T[32] x", &["T[64] y = abs(x = x)"], "y")),
        Case("type", "EEEEE", unary("T[32]", &["c = fp32(1)"], "add(x = x, y = c)")),
        Case("type", "EEEEE", unary("T[32]", &["c = int32(1)"], "softmax(x = x, axis = c)")),
        Case("type", "EEEEE", unary("T[32]", &["c = I[31]"], "reshape(x = x, shape = c)")),
        Case(
            "type",
            "EEEEE",
            unary("T[32]", &["a = I[1]", "c = I[32]"], "slice_by_size(x = x, begin = a, size = c)"),
        ),
        Case("argument", "EEEEE", unary("T[32]", &[], "softmax(x = x)")),
        Case("argument", "EEEEE", unary("T[32]", &[], "abs(x = x, y = x)")),
        Case("unknown-op", "EEEEE", unary("T[32]", &[], "frobnicate(x = x)")),
        Case("header", "EEEEE", plain.replace("main", "other")),
        Case("form", "WWWWW", format!("// mine\n{plain}")),
        Case("form", "WWWWW", plain.replace("({{", "(\n{{")),
        Case("form", "WWWWW", unary("T[32]", &[], "add(x = x, y = fp16(1))")),
    ]
}

fn packaging_and_sizes() -> Vec<Case> {
    let stored = |first: &str, second: &str| unary("T[32]", &[first, second], "add(x = a, y = b)");
    let wide = "w = T[1, 32000, 1, 1](BLOB(w, 64))";
    let inner_rank_5 = [
        "five = I[1, 2, 3, 1, 32]",
        "two = I[6, 32]",
        "T[1, 2, 3, 1, 32] r = reshape(x = x, shape = five)",
        "T[6, 32] y = reshape(x = r, shape = two)",
    ];
    vec![
        Case("R1", "WWWWW", stored("a = T[32](BLOB(a, 64))", "b = T[32](BLOB(b, 64))")),
        Case("R2", "WWWWW", stored("a = T[32](BLOB(w, 128))", "b = fp16(1)")),
        Case("R2", "-----", stored("a = T[32](BLOB(w, 64))", "b = T[32](BLOB(w, 192))")),
        Case("R16", "WWWWW", stored("a = T[32](BLOB(w, 4294967296))", "b = fp16(1)")),
        Case("R4", "WWWWW", unary("T[48]", &[], "abs(x = x)")),
        Case("R5", "WWWWW", text("T[32] in2, T[32] in10", &["T[32] y = abs(x = in2)"], "y")),
        Case("R11", "-----", unary("T[1, 65536, 16384, 32]", &[], "abs(x = x)")),
        Case("R11", "EEE--", unary("T[1, 1, 1, 16385]", &[], "abs(x = x)")),
        Case("R11", "EEE--", unary("T[1, 1, 65536, 32]", &[], "abs(x = x)")),
        Case("R11", "EEEEE", unary("T[1, 65537, 1, 32]", &[], "abs(x = x)")),
        Case("R11", "EEEEE", unary("T[1, 1, 1, 1, 1, 32]", &[], "abs(x = x)")),
        Case("R11", "WWWWW", unary("T[1, 2, 3, 1, 32]", &[], "abs(x = x)")),
        Case("R11", "-----", text("T[6, 32] x", &inner_rank_5, "y")),
        Case("R12", "EEEWW", matmul(16416, "w")),
        Case("R12", "-----", matmul(16384, "w")),
        Case("R13", "WWWWW", conv("T[1, 32000, 1, 32] x", &[wide], "T[1, 1, 1, 32]", &[], "y")),
        Case("R14", "WWWWW", matmul(48, "w")),
    ]
}

fn ops() -> Vec<Case> {
    let axes = ["axes = I[0]", "yes = bool(true)"];
    let reduced = |op: &str, then: &str| {
        let first = format!("T[1] r = {op}(x = x, axes = axes, keep_dims = yes)");
        text("T[32] x", &[axes[0], axes[1], "c = fp16(1e-9)", &first, then], "y")
    };
    let attention = "scaled_dot_product_attention(query = x, key = x, value = x, attn_mask = m)";
    let linear = "linear(x = x, weight = x)";
    let widened = ["t = string(\"fp32\")", "tensor<fp32, [32]> y = cast(x = x, dtype = t)"];
    let norm = [axes[0], "e = fp16(1)", "g = T[1024](BLOB(w, 64))"];
    let chain: Vec<_> = (0..2209).map(|at| format!("T[32] v{} = abs(x = v{at})", at + 1)).collect();
    let halves = ["a = I[0]", "n = I[16]", "one = int32(0)", NO];
    let twins = [
        "T[16] p = slice_by_size(x = x, begin = a, size = n)",
        "T[16] q = slice_by_size(x = x, begin = a, size = n)",
    ];
    let join = "concat(values = (p, q), axis = one, interleave = no)";
    vec![
        Case("R17", "EEEEE", unary("T[32]", &["a = int32(0)"], "concat(values = (x), axis = a)")),
        Case("R18", "EEEEE", unary("T[32]", &[], "rsqrt(x = x)")),
        Case("R18", "EEEEE", unary("T[32]", &[], "gelu(x = x)")),
        Case("R19", "EEEEE", unary("T[1, 32, 32]", &["m = T[32, 32](BLOB(w, 64))"], attention)),
        Case("R19", "-----", unary("T[1, 32, 32]", &["T[1, 32, 32] m = abs(x = x)"], attention)),
        Case("R20", "WWWWW", reduced("reduce_mean", "T[1] y = abs(x = r)")),
        Case(
            "R22",
            "EWWWW",
            conv("T[1, 1, 1, 1] w, T[2, 1, 1, 32] x", &[], "T[2, 1, 1, 32]", &[], "y"),
        ),
        Case(
            "R22",
            "-----",
            conv("T[1, 1, 1, 1] w, T[1, 1, 1, 32] x", &[], "T[1, 1, 1, 32]", &[], "y"),
        ),
        Case("R22", "WWWWW", unary("T[32, 32]", &[], linear)),
        Case("R23", "EEEEE", unary("tensor<fp32, [32]>", &[], "abs(x = x)")),
        Case("R23", "EEEEE", text("T[32] x", &["tensor<bool, [32]> y = less(x = x, y = x)"], "y")),
        Case("R23", "WW---", text("T[32] x", &widened, "y")),
        Case("R24", "EEEEE", unary("T[32]", &[], "cumsum(x = x)")),
        Case("R24", "EEEEE", unary("T[32]", &[], "scatter_nd(data = x)")),
        Case("R24", "EE---", unary("T[32]", &[], "sin(x = x)")),
        Case("R25", "EEEEE", reduced("reduce_sum", "T[32] y = abs(x = x)")),
        Case("R25", "EEEEE", reduced("reduce_sum", "T[1] y = mul(x = r, y = c)")),
        Case("R25", "WWWWW", unary("T[32]", &["T[32] dead = abs(x = x)"], "abs(x = x)")),
        Case("R26", "WWWWW", matmul(32, "x")),
        Case("R26", "WWWWW", unary("T[32]", &[&halves[..], &twins].concat(), join)),
        Case("R27", "EEEEE", text("T[32] x", &[], "x")),
        Case("R27", "WWWWW", unary("T[32]", &[], "identity(x = x)")),
        Case("R28", "----W", unary("T[32]", &[], "abs(x = x)")),
        Case("R29", "WWWWW", unary("T[96]", &["a = int32(-1)"], "softmax(x = x, axis = a)")),
        Case(
            "R30",
            "WW---",
            unary("T[1024]", &norm, "layer_norm(x = x, axes = axes, gamma = g, epsilon = e)"),
        ),
        Case(
            "R31",
            "WWWWW",
            text("T[32] v0", &chain.iter().map(String::as_str).collect::<Vec<_>>(), "v2209"),
        ),
        Case("R33", "EEEEE", unary("T[32]", &[], "constexpr_affine_dequantize(scale = x)")),
        Case("R33", "EEEEE", weights("axis = int32(1), scale = fp16(1)")),
        Case("R33", "WWWWW", weights("axis = int32(0), scale = T[2]([1, 2])")),
        Case("R33", "-----", weights("axis = int32(0), scale = fp16(1)")),
    ]
}

fn numerics() -> Vec<Case> {
    let (image, weight) = ("T[1, 1, 1, 32]", "w = T[1, 1, 1, 1](BLOB(w, 64))");
    let scaled = ["c = fp16(0.001)", "T[1, 1, 1, 32] z = mul(x = y, y = c)"];
    vec![
        Case("R37", "WWW--", unary("T[32, 32]", &["a = I[1]"], "reverse(x = x, axes = a)")),
        Case("R37", "-----", unary("T[32, 32]", &["a = I[0]"], "reverse(x = x, axes = a)")),
        Case("R39", "WWWWW", unary("T[32]", &["c = fp16(-1e9)"], "add(x = x, y = c)")),
        Case("R40", "WWWW-", unary("T[32]", &[], "sigmoid(x = x)")),
        Case("R43", "WWWWW", conv(&format!("{image} x"), &[weight], image, &scaled, "z")),
    ]
}

#[test]
fn each_rule_strikes_on_its_chips_with_its_severity() {
    let mut unseen = RULES.to_vec();
    let cases = [language(), packaging_and_sizes(), ops(), numerics()].into_iter().flatten();
    for Case(id, expected, text) in cases {
        let [said @ .., on_m6] = Chip::ALL.map(|chip| {
            let found = parse(&text).map_or_else(|error| vec![error], |tree| check(&tree, chip));
            let ill_formed = |id: &str| ["syntax", "name", "type", "argument"].contains(&id);
            assert!(
                found.iter().all(|one| one.rule.id == id || !ill_formed(one.rule.id)),
                "{found:?}"
            );
            let found: Vec<_> = found.into_iter().filter(|one| one.rule.id == id).collect();
            unseen.retain(|rule| found.iter().all(|one| one.rule != *rule));
            match found.iter().map(|one| one.severity).max() {
                Some(Severity::Error) => 'E',
                Some(Severity::Warning) => 'W',
                None => '-',
            }
        });
        assert_eq!(on_m6, said[4], "{id}");
        assert_eq!(String::from_iter(said), expected, "{id} on\n{text}");
    }
    assert!(unseen.is_empty(), "{unseen:?}");
}

#[test]
fn one_fault_hides_no_other_and_causes_none() {
    let body = ["T[32] a = frobnicate(x = x)", "T[32] b = abs(x = a)", "T[32] y = rsqrt(x = b)"];
    let text = text("T[32] x", &body, "y");
    let found = check(&parse(&text).unwrap(), Chip::M5);
    let places: Vec<_> = found.iter().map(|one| &text[one.span.range()]).collect();
    assert_eq!(places, ["frobnicate", "rsqrt"]);
    assert!(found[0].message.contains("frobnicate") && found[1].message.contains("epsilon"));
}
