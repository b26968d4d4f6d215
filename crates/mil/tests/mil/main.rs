//! The text form, the weight file, the builder and the rules.

mod blob;
mod builder;
mod rules;
mod text;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A program's text. Each statement is `TYPE name = op(...)`, or `name = LITERAL` for a `const`.
/// `T[..]` is short for an fp16 tensor type, `I[..]` for a list of int32, and `BLOB(file, offset)`
/// for a tensor's place in a weight file.
fn text(inputs: &str, body: &[&str], outputs: &str) -> String {
    let statement = |line: &&str| {
        let line = expand(line);
        let (left, right) = line.split_once(" = ").unwrap();
        match left.rsplit_once(' ') {
            Some((_, name)) => format!("{line}[name = string(\"{name}\")];\n"),
            None => {
                let ty = right.split_once('(').unwrap().0;
                format!("{ty} {left} = const()[name = string(\"{left}\"), val = {right}];\n")
            }
        }
    };
    let (inputs, body) = (expand(inputs), body.iter().map(statement).collect::<String>());
    let header = "program(1.3)\n[buildInfo = dict<string, string>({{\"a\", \"b\"}})]";
    format!("{header}\n{{ func main<ios18>({inputs}) {{\n{body}}} -> ({outputs}); }}\n")
}

fn expand(line: &str) -> String {
    let mut line = line.to_string();
    for (open, close) in [("T[", ']'), ("I[", ']'), ("BLOB(", ')')] {
        while let Some((before, rest)) = line.split_once(open) {
            let (inside, after) = rest.split_once(close).unwrap();
            let long = match open {
                "T[" => format!("tensor<fp16, [{inside}]>"),
                "I[" => format!("tensor<int32, [{}]>([{inside}])", inside.split(',').count()),
                _ => {
                    let (file, offset) = inside.split_once(", ").unwrap();
                    let path = format!("string(\"@model_path/{file}\")");
                    format!("BLOBFILE(path = {path}, offset = uint64({offset}))")
                }
            };
            line = format!("{before}{long}{after}");
        }
    }
    line
}
