//! `mil run`: safetensors in, safetensors out.

use std::path::{Path, PathBuf};

use anetrain::DeviceKind;
use anetrain::mil::{self, Port, Program};
use anetrain_ane_sys::Chip;
use serde_json::json;

use super::chip_of;
use super::findings::draw;
use super::tensors::{read_inputs, write_outputs};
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
    let mut found = mil::check(&text, &chip.unwrap_or(Chip::NEWEST).to_string())?;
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
