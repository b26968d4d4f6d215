//! `mil check` and `mil run`, as a user types them.

use std::fs;
use std::path::Path;
use std::process::Command;

use anetrain_mil::{DType, Type, blob};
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
