//! Checks a MIL program of one's own against an M1's rules, then compiles and runs it.
//!
//! `cargo run --release --example own_mil [DEVICE]`, where DEVICE is `sim:m1`, `ane`, `cpu`...

use anetrain::mil::{self, Program};

/// `out = a · b / 8`.
const TEXT: &str = r#"program(1.3)
[buildInfo = dict<string, string>({{"coremlc-component-MIL", "3510.2.1"}, {"coremlc-version", "3505.4.1"}, {"coremltools-component-milinternal", ""}, {"coremltools-version", "9.0"}})]
{
    func main<ios18>(tensor<fp16, [1, 1, 2, 64]> a, tensor<fp16, [1, 1, 64, 32]> b) {
        bool no = const()[name = string("no"), val = bool(false)];
        tensor<fp16, [1, 1, 2, 32]> sums = matmul(transpose_x = no, transpose_y = no, x = a, y = b)[name = string("sums")];
        fp16 eighth = const()[name = string("eighth"), val = fp16(0.125)];
        tensor<fp16, [1, 1, 2, 32]> out = mul(x = sums, y = eighth)[name = string("out")];
    } -> (out);
}
"#;

fn main() -> anetrain::Result<()> {
    for finding in mil::check(TEXT, "m1")? {
        println!("line {}: {}; {}", finding.line, finding.message, finding.remedy);
    }

    let device = std::env::args().nth(1).unwrap_or_else(|| "sim:m1".into()).parse()?;
    let mut program = Program::compile(TEXT, ".", device)?;

    // The second row sums to 32768, which fp16 can hold but the engine's `matmul` cannot.
    let a = [[1.0; 64], [256.0; 64]].concat();
    let outputs = program.run(&[("a", &a), ("b", &[2.0; 64 * 32])])?;
    let (first, second) = (outputs["out"][0], outputs["out"][32]);
    println!("On {}, the rows are {first} and {second}; exactly, 16 and 4096.", program.device());
    assert_eq!(first, 16.0);
    Ok(())
}
