//! `mil check` and `mil run`, as a user types them.

use std::fs;
use std::path::Path;
use std::process::Command;

use anetrain_mil::{Builder, DType, Type, Value, blob};
use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// `out = (z - a) · first + second`, with its ports out of order and a weight file for each constant.
const TEXT: &str = r#"program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "3505.4.1"}})]
{
    func main<ios18>(tensor<fp16, [2, 1]> z, tensor<fp16, [2, 1]> a) {
        tensor<fp16, [1]> first = const()[name = string("first"), val = tensor<fp16, [1]>(BLOBFILE(path = string("@model_path/first.bin"), offset = uint64(64)))];
        tensor<fp16, [1]> second = const()[name = string("second"), val = tensor<fp16, [1]>(BLOBFILE(path = string("@model_path/second.bin"), offset = uint64(64)))];
        tensor<fp16, [2, 1]> d = sub(x = z, y = a)[name = string("d")];
        tensor<fp16, [2, 1]> p = mul(x = d, y = first)[name = string("p")];
        tensor<fp16, [2, 1]> out = add(x = p, y = second)[name = string("out")];
    } -> (out);
}
"#;

struct Folder(tempfile::TempDir);

impl Folder {
    fn new(text: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.path().join("k.mil"), text).unwrap();
        for (name, value) in [("first.bin", 2.0), ("second.bin", 0.5)] {
            let mut writer = blob::Writer::default();
            writer.push(&Type::new(DType::Fp16, [1]), &f16::from_f32(value).to_le_bytes());
            fs::write(folder.path().join(name), writer.finish().unwrap()).unwrap();
        }
        folder.inputs(&[("a", &[1.0, 2.0]), ("z", &[5.0, 3.0])]);
        folder
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn inputs(&self, tensors: &[(&str, &[f32])]) {
        let bytes = |values: &[f32]| values.iter().flat_map(|x| x.to_le_bytes()).collect();
        let bytes: Vec<Vec<u8>> = tensors.iter().map(|(_, values)| bytes(values)).collect();
        let views = tensors.iter().zip(&bytes).map(|((name, values), bytes)| {
            (name, TensorView::new(Dtype::F32, vec![values.len(), 1], bytes).unwrap())
        });
        fs::write(self.path().join("in"), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// What `anetrain mil` prints, on stdout and then on stderr.
    fn mil(&self, arguments: &str, status: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_anetrain"));
        command.arg("mil").args(arguments.split(' ')).current_dir(self.path());
        command.env("ANETRAIN_ENGINE", "off");
        let done = command.output().unwrap();
        let printed = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        assert_eq!(done.status.code(), Some(status), "{printed}");
        printed
    }
}

const RUN: &str = "run k.mil --inputs in --outputs out --device";

#[test]
fn check_draws_the_line_the_caret_the_rule_and_the_remedy() {
    let folder = Folder::new(&TEXT.replace("sub(x = z, y = a)", "sin(x = z)"));
    let printed = folder.mil("check k.mil --chip m2", 1);
    let expected = r#"error[R24]: m2 has no `sin`
 --> k.mil:7:34
  |
7 |         tensor<fp16, [2, 1]> d = sin(x = z)[name = string("d")];
  |                                  ^^^
"#;
    assert!(
        printed.contains(expected) && printed.contains("= help: compute the table"),
        "{printed}"
    );
    assert!(folder.mil("check k.mil --chip m3", 0).contains("warning[R1]"));
    folder.mil("check k.mil --chip m9", 2);

    let result: serde_json::Value = folder.mil("check k.mil --chip m2 --json", 1).parse().unwrap();
    let last = result["diagnostics"].as_array().unwrap().iter().find(|one| one["rule"] == "R24");
    assert_eq!([&result["errors"], &last.unwrap()["line"], &last.unwrap()["column"]], [1, 7, 34]);
    assert!(folder.mil(&format!("{RUN} sim:m2"), 1).contains(expected));
    folder.mil(&format!("{RUN} cpu"), 0);
}

#[test]
fn check_survives_files_that_are_not_mil() {
    let folder = Folder::new("");
    let cases: [(&[u8], &str); 5] = [
        (b"", "the text ends"),
        (b"\xef\xbb\xbfprogram(1.3)\r\n", "the text ends"),
        (b"\xff\xfep\0", "UTF-8"),
        (b"program\x1b[2J", "U+001B"),
        (&[b' '; (16 << 20) + 1], "16 MiB"),
    ];
    for (bytes, cause) in cases {
        fs::write(folder.path().join("k.mil"), bytes).unwrap();
        let printed = folder.mil("check k.mil", 1);
        assert!(printed.contains(cause) && !printed.contains('\x1b'), "{printed}");
    }
    assert!(folder.mil("check absent.mil", 1).contains("absent.mil"));
}

#[test]
fn run_binds_ports_by_name_and_joins_the_weight_files() {
    let folder = Folder::new(TEXT);
    for device in ["cpu", "sim:m1"] {
        folder.mil(&format!("{RUN} {device}"), 0);
        let bytes = fs::read(folder.path().join("out")).unwrap();
        let out = SafeTensors::deserialize(&bytes).unwrap().tensor("out").unwrap();
        assert_eq!((out.dtype(), out.shape()), (Dtype::F16, &[2, 1][..]));
        assert_eq!(out.data(), [8.5, 2.5].map(|x| f16::from_f32(x).to_le_bytes()).as_flattened());
        fs::remove_file(folder.path().join("out")).unwrap();
    }
}

#[test]
fn run_names_what_is_wrong_and_writes_nothing() {
    let folder = Folder::new(TEXT);
    let fails = |cause: &str| {
        let printed = folder.mil(&format!("{RUN} cpu"), 1);
        assert!(printed.contains(cause) && !folder.path().join("out").exists(), "{printed}");
    };
    folder.inputs(&[("z", &[1.0, 2.0])]);
    fails("no tensor `a`");
    folder.inputs(&[("z", &[1.0, 2.0, 3.0])]);
    fails("`z` has shape [3, 1]");
    fs::write(folder.path().join("in"), "text").unwrap();
    fails("safetensors");
    fs::write(folder.path().join("second.bin"), [0; 130]).unwrap();
    fails("has no record");
    fs::remove_file(folder.path().join("first.bin")).unwrap();
    fails("first.bin");
    fs::write(folder.path().join("k.mil"), TEXT.replace("/first.bin", "/../first.bin")).unwrap();
    fails("outside the program's folder");
}

#[test]
fn run_overwrites_no_file_that_it_reads() {
    let folder = Folder::new(TEXT);
    for file in ["k.mil", "in", "second.bin"] {
        let before = fs::read(folder.path().join(file)).unwrap();
        let printed = folder.mil(&format!("run k.mil --inputs in --outputs ./{file}"), 1);
        assert!(printed.contains("overwrite"), "{printed}");
        assert_eq!(fs::read(folder.path().join(file)).unwrap(), before);
    }
}

#[test]
fn a_failed_run_on_the_cpu_blames_no_rule_of_the_chips() {
    // Too many channels for any chip, which is nothing to the CPU.
    let tall = TEXT.replace("[2, 1]", "[70000, 1]");
    let folder = Folder::new(&tall);
    fs::remove_file(folder.path().join("first.bin")).unwrap();
    let printed = folder.mil(&format!("{RUN} cpu"), 1);
    assert!(printed.contains("first.bin") && !printed.contains("R11"), "{printed}");

    let printed = Folder::new(&tall.replace("y = a", "y = b")).mil(&format!("{RUN} cpu"), 1);
    assert!(printed.contains("error[name]") && !printed.contains("R11"), "{printed}");
}

#[test]
fn run_warns_of_inputs_that_a_port_changes() {
    let cases = [
        ("fp16", 60_000.0, None),
        ("fp16", 70_000.0, Some("past 65504")),
        ("int32", 16_777_215.0, None),
        ("int32", 16_777_216.0, Some("2^24")),
        ("int32", 1.5, Some("not whole")),
    ];
    for (dtype, value, warning) in cases {
        let ty = format!("tensor<{dtype}, [1]>");
        let function = format!("func main<ios18>({ty} x) {{ {ty} y = identity(x = x); }} -> (y);");
        let folder = Folder::new(&format!("program(1.3) {{ {function} }}"));
        folder.inputs(&[("x", &[value])]);
        let printed = folder.mil(&format!("{RUN} cpu"), 0);
        assert_eq!(printed.contains("warning"), warning.is_some(), "{printed}");
        assert!(printed.contains(warning.unwrap_or_default()), "{printed}");
    }
}

/// `out` is the product of `[64, depth]` and `[depth, 256]`, with `after` between the two.
fn product(depth: usize, after: impl FnOnce(&mut Builder, Value) -> Value) -> Folder {
    let mut builder = Builder::new();
    let (a, b) = (builder.input("a", &[64, depth]), builder.input("b", &[depth, 256]));
    let product = builder.matmul(a, b, false, false);
    let out = after(&mut builder, product);
    builder.output("out", out);
    Folder::new(&builder.finish().program.to_string())
}

fn object(printed: &str) -> serde_json::Value {
    printed.lines().next().unwrap().parse().unwrap()
}

/// ANEForge's errors for N × N products of operands from N(0, 1/N), on an M1 Max and an M4. Every
/// element of such a product has the same distribution, so a block of one is enough.
#[test]
fn products_have_the_errors_that_were_measured_on_the_hardware() {
    for (depth, percent) in
        [(512, 0.258), (1024, 0.553), (2048, 1.213), (4096, 2.724), (8192, 6.164)]
    {
        let (folder, deviation) = (product(depth, |_, x| x), (depth as f64).powf(-0.5));
        for chip in ["m1", "m4"] {
            let run = format!(
                "run k.mil --random --std {deviation} --compare --json --device sim:{chip}"
            );
            let result = object(&folder.mil(&run, 0));
            let found = 100.0 * result["outputs"][0]["relative_error"].as_f64().unwrap();
            assert!((found / percent - 1.0).abs() < 0.05, "{found}% at {depth} on {chip}");
            assert!(result["overflow"].is_null());
        }
    }
}

#[test]
fn run_names_an_overflow_even_if_it_vanishes_before_the_output() {
    let folder = product(64, |builder, x| builder.sigmoid(x));
    let printed = folder.mil("run k.mil --random --std 100 --device sim:m1 --json", 0);
    let name = object(&printed)["overflow"].as_str().unwrap().to_owned();
    let text = fs::read_to_string(folder.path().join("k.mil")).unwrap();
    assert!(text.contains(&format!(" {name} = matmul(")), "{name}");
    assert!(printed.contains(&format!("`{name}` overflowed")), "{printed}");
    folder.mil("run k.mil --random --std nan", 2);
    folder.mil("run k.mil", 2);
}

#[test]
fn check_goes_through_every_file_and_fails_if_one_does() {
    let folder = Folder::new(TEXT);
    fs::write(folder.path().join("bad.mil"), "program").unwrap();
    let printed = folder.mil("check absent.mil bad.mil k.mil", 1);
    for part in ["cannot read absent.mil", "bad.mil fails", "k.mil passes"] {
        assert!(printed.contains(part), "{printed}");
    }
    assert_eq!(folder.mil("check k.mil k.mil --json", 0).lines().count(), 2);
}
