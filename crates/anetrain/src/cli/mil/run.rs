//! `mil run`: safetensors in, safetensors out.

use std::path::{Path, PathBuf};

use anetrain::DeviceKind;
use anetrain::mil::{self, Port, Program};
use serde_json::json;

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

impl Args {
    /// What `@model_path` stands for.
    fn model_path(&self) -> &Path {
        self.file.parent().unwrap_or(Path::new(""))
    }
}

pub fn run(args: &Args, common: &Common) -> Outcome {
    let text = super::read_text(&args.file)?;
    show_findings(args, &text)?;
    refuse_to_overwrite(args, &text)?;
    let mut program = compile(args, &text)?;
    let ports = program.inputs().to_vec();
    let inputs = read_inputs(&args.inputs, &ports)?;
    let named: Vec<_> =
        ports.iter().zip(&inputs).map(|(port, all)| (&*port.name, &all[..])).collect();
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

/// Shows what `mil check` would say on that device.
fn show_findings(args: &Args, text: &str) -> Outcome {
    let mut found =
        args.device.chip().map_or(Ok(mil::check_types(text)), |chip| mil::check(text, &chip))?;
    // Padding the rows and ordering the ports is this command's job.
    found.retain(|one| !["R4", "R5"].contains(&one.rule));
    draw(&args.file, text, &found).into_iter().for_each(output::note);
    Ok(())
}

fn refuse_to_overwrite(args: &Args, text: &str) -> Outcome {
    // Only a file that exists can be lost.
    let Ok(target) = args.outputs.canonicalize() else { return Ok(()) };
    let weights = mil::weight_files(text, args.model_path());
    let mut read = [&args.file, &args.inputs].into_iter().chain(&weights);
    if read.any(|path| path.canonicalize().is_ok_and(|path| path == target)) {
        return Err(Failure::new("--outputs would overwrite what is read; give it another path"));
    }
    Ok(())
}

fn compile(args: &Args, text: &str) -> Outcome<Program> {
    let program = Program::compile(text, args.model_path(), args.device)
        .map_err(|error| Failure::new(format!("{}: {error}", args.file.display())))?;
    if args.device == DeviceKind::AUTO && program.device() == DeviceKind::CPU {
        output::note(
            "Using the CPU, in f32: there is no Neural Engine. --device sim rounds as one does.",
        );
    }
    Ok(program)
}
