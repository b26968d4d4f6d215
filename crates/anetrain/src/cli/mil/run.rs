//! `mil run`: safetensors in, safetensors out.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anetrain::DeviceKind;
use anetrain::mil::{self, Port, Program};
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::check::{chip_of, draw};
use crate::cli::{Common, Failure, Outcome, output};

/// Run a program on safetensors inputs that are named after its ports
///
/// `@model_path` in the program stands for the folder that it is in.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain mil run kernel.mil --inputs in.safetensors \
                        --outputs out.safetensors --device sim:m1")]
pub struct Args {
    /// The MIL text
    file: PathBuf,
    /// A safetensors file with a tensor for each input port, in the declared shape
    #[arg(long, value_name = "F")]
    inputs: PathBuf,
    /// The safetensors file to write, with each output port in its declared type and shape
    #[arg(long, value_name = "F")]
    outputs: PathBuf,
    /// auto, ane, sim, sim:m1 to sim:m5, or cpu, which computes in f32 under no chip's rules
    #[arg(long, value_name = "D", default_value = "auto")]
    device: DeviceKind,
}

pub fn run(args: &Args, common: &Common) -> Outcome {
    let target = args.outputs.canonicalize().ok();
    if target.is_some()
        && [&args.file, &args.inputs].iter().any(|read| read.canonicalize().ok() == target)
    {
        return Err(Failure::new("--outputs would overwrite what is read; give it another path"));
    }
    let mut program = compile(args)?;
    let inputs = read_inputs(&args.inputs, program.inputs())?;
    let named = program.inputs().to_vec();
    let named: Vec<_> =
        named.iter().zip(&inputs).map(|(port, all)| (&*port.name, &all[..])).collect();
    let outputs = program.run(&named)?;
    write_outputs(&args.outputs, program.outputs(), &outputs)?;

    let (file, device) = (args.outputs.display().to_string(), program.device().to_string());
    if common.json {
        let port =
            |port: &Port| json!({"name": port.name, "dtype": port.dtype, "shape": port.shape});
        let outputs: Vec<_> = program.outputs().iter().map(port).collect();
        output::json(&json!({"file": file, "device": device, "outputs": outputs}));
    } else {
        for Port { name, dtype, shape, .. } in program.outputs() {
            output::line(format_args!("{name}: {dtype} {shape:?}"));
        }
        output::line(format_args!("Ran on {device} and wrote {file}"));
    }
    Ok(())
}

/// Compiles the program, and shows what `mil check` would say about it on that device.
fn compile(args: &Args) -> Outcome<Program> {
    let text = super::read_text(&args.file)?;
    let chip = chip_of(args.device);
    let mut found = mil::check(&text, &chip.unwrap_or(anetrain_ane_sys::Chip::NEWEST).to_string())?;
    let program = Program::compile(&text, args.file.parent().unwrap_or(Path::new("")), args.device);
    // With no engine only the language counts. Rows and port order are our job here.
    found.retain(|one| match chip {
        Some(_) => !["R4", "R5"].contains(&one.rule),
        None => program.is_err() && one.is_error,
    });
    draw(&args.file, &text, &found).into_iter().for_each(output::note);
    let program =
        program.map_err(|error| Failure::new(format!("{}: {error}", args.file.display())))?;
    if args.device == DeviceKind::AUTO && program.device() == DeviceKind::CPU {
        output::note(
            "Using the CPU, in f32: there is no Neural Engine. --device sim rounds as one does.",
        );
    }
    Ok(program)
}

fn read_inputs(path: &Path, ports: &[Port]) -> Outcome<Vec<Vec<f32>>> {
    let fail = |fault: String| Failure::new(format!("{}: {fault}", path.display()));
    let unreadable =
        |error: &dyn std::error::Error| fail(format!("{error}; give a safetensors file"));
    let bytes = fs::read(path).map_err(|error| unreadable(&error))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| unreadable(&error))?;
    let mut names = file.names();
    names.sort_unstable();
    let read = |Port { name, dtype, shape, .. }: &Port| {
        let tensor = file.tensor(name).map_err(|_| {
            fail(format!("there is no tensor `{name}` among {names:?}; add one of shape {shape:?}"))
        })?;
        let axes =
            |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        if axes(tensor.shape()) != axes(shape) {
            return Err(fail(format!(
                "`{name}` has shape {:?}; make it {shape:?}",
                tensor.shape()
            )));
        }
        let values = numbers(&tensor)
            .ok_or_else(|| fail(format!("`{name}` holds {}; save it as F32", tensor.dtype())))?;
        let overflows = |x: &f32| x.is_finite() && f16::from_f32(*x).is_infinite();
        if dtype == "fp16" && values.iter().any(overflows) {
            output::warn(format_args!("`{name}` has values past 65504, which fp16 makes infinite"));
        }
        Ok(values)
    };
    let inputs = ports.iter().map(read).collect::<Outcome<_>>()?;
    for spare in names.iter().filter(|name| ports.iter().all(|port| port.name != **name)) {
        output::warn(format_args!("the program has no input {spare:?}, so that tensor is unused"));
    }
    Ok(inputs)
}

fn numbers(tensor: &TensorView<'_>) -> Option<Vec<f32>> {
    fn each<const N: usize>(bytes: &[u8], number: fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.iter().copied().map(number).collect())
    }
    match tensor.dtype() {
        Dtype::F16 => each(tensor.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => each(tensor.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F32 => each(tensor.data(), f32::from_le_bytes),
        Dtype::F64 => each(tensor.data(), |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::I32 => each(tensor.data(), |bytes| i32::from_le_bytes(bytes) as f32),
        Dtype::I64 => each(tensor.data(), |bytes| i64::from_le_bytes(bytes) as f32),
        _ => None,
    }
}

fn write_outputs(path: &Path, ports: &[Port], outputs: &BTreeMap<String, Vec<f32>>) -> Outcome {
    let encode = |port: &Port| -> (Dtype, Vec<u8>) {
        let values = outputs[&port.name].iter();
        match port.dtype.as_str() {
            "fp16" => (Dtype::F16, values.flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect()),
            "int32" => (Dtype::I32, values.flat_map(|&x| (x as i32).to_le_bytes()).collect()),
            _ => (Dtype::F32, values.flat_map(|x| x.to_le_bytes()).collect()),
        }
    };
    let encoded: Vec<_> = ports.iter().map(encode).collect();
    let mut views = Vec::new();
    for (port, (dtype, bytes)) in ports.iter().zip(&encoded) {
        views.push((&port.name, TensorView::new(*dtype, port.shape.clone(), bytes)?));
    }
    fs::write(path, safetensors::serialize(views, None)?).map_err(|error| {
        Failure::new(format!("cannot write {}: {error}; choose another --outputs", path.display()))
    })
}
