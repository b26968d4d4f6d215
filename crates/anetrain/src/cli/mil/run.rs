//! `mil run`: one run of a program, on given or random inputs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anetrain::DeviceKind;
use anetrain::mil::{self, Port, Program};
use serde_json::json;

use super::findings::draw;
use super::tensors::{random_inputs, read_inputs, write_outputs};
use crate::cli::{Common, Failure, Outcome, output};

/// Run a program on safetensors inputs that are named after its ports, or on random ones
///
/// `@model_path` in the program stands for the folder that it is in.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain mil run kernel.mil --inputs in.safetensors \
                        --outputs out.safetensors --device sim:m1\n  \
                        anetrain mil run kernel.mil --random --compare --device sim:m1")]
pub struct Args {
    /// The MIL text
    file: PathBuf,
    /// A safetensors file with a tensor for each input port, in the declared shape
    #[arg(long, value_name = "F", required_unless_present = "random")]
    inputs: Option<PathBuf>,
    /// Draw the inputs from a normal distribution, by --seed. Integer ports get zeros
    #[arg(long, conflicts_with = "inputs")]
    random: bool,
    /// The standard deviation of random inputs [default: 1]
    #[arg(long, value_name = "X", conflicts_with = "inputs", value_parser = deviation)]
    std: Option<f32>,
    /// The safetensors file to write, with each output port in its declared type and shape
    #[arg(long, value_name = "F")]
    outputs: Option<PathBuf>,
    /// Also run on the CPU in f32, and give each output's relative error
    #[arg(long)]
    compare: bool,
    /// auto, ane, sim, sim:m1 to sim:m6, or cpu, which computes in f32 under no chip's rules
    #[arg(long, value_name = "D", default_value = "auto")]
    device: DeviceKind,
}

impl Args {
    /// What `@model_path` stands for.
    fn model_path(&self) -> &Path {
        self.file.parent().unwrap_or(Path::new(""))
    }
}

fn deviation(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|x| (1e-7..=1e4).contains(x)).ok_or("give a number from 1e-7 to 1e4")
}

pub fn run(args: &Args, common: &Common) -> Outcome {
    let text = super::read_text(&args.file)?;
    show_findings(args, &text)?;
    refuse_to_overwrite(args, &text)?;
    let mut program = compile(args, &text, args.device)?;
    let ports = program.inputs().to_vec();
    let inputs = match &args.inputs {
        Some(path) => read_inputs(path, &ports)?,
        None => random_inputs(&ports, args.std.unwrap_or(1.0), common.seed.unwrap_or(0)),
    };
    let named: Vec<_> =
        ports.iter().zip(&inputs).map(|(port, all)| (&*port.name, &all[..])).collect();
    let outputs = program.run(&named)?;
    if let Some(path) = &args.outputs {
        write_outputs(path, program.outputs(), &outputs)?;
    }
    if let Some(name) = program.overflow() {
        output::warn(format_args!("`{name}` overflowed: it holds infinity or NaN"));
    }
    let mut errors = BTreeMap::new();
    if args.compare {
        for (name, expected) in compile(args, &text, DeviceKind::CPU)?.run(&named)? {
            let error = anetrain_probes::relative_error(&outputs[&name], &expected);
            errors.insert(name, error);
        }
    }
    show_result(args, common, &program, &errors);
    Ok(())
}

/// `errors` has each output's relative error, if they were compared.
fn show_result(args: &Args, common: &Common, program: &Program, errors: &BTreeMap<String, f64>) {
    let file = args.outputs.as_ref().map(|path| path.display().to_string());
    let device = program.device().to_string();
    let port = |Port { name, dtype, shape, .. }: &Port| {
        let mut port = json!({"name": name, "dtype": dtype, "shape": shape});
        errors.get(name).inspect(|&error| port["relative_error"] = json!(error));
        port
    };
    let outputs: Vec<_> = program.outputs().iter().map(port).collect();
    let result =
        json!({"file": file, "device": device, "outputs": outputs, "overflow": program.overflow()});
    common.show(&result, || {
        for Port { name, dtype, shape, .. } in program.outputs() {
            let error =
                errors.get(name).map(|error| format!(", {:.3}% from the CPU's", 100.0 * error));
            output::line(format_args!("{name}: {dtype} {shape:?}{}", error.unwrap_or_default()));
        }
        let wrote = file.map(|file| format!(" and wrote {file}")).unwrap_or_default();
        output::line(format_args!("Ran on {device}{wrote}"));
    });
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
    let Some(Ok(target)) = args.outputs.as_deref().map(Path::canonicalize) else { return Ok(()) };
    let weights = mil::weight_files(text, args.model_path());
    let mut read = args.inputs.iter().chain([&args.file]).chain(&weights);
    if read.any(|path| path.canonicalize().is_ok_and(|path| path == target)) {
        return Err(Failure::new("--outputs would overwrite what is read; give it another path"));
    }
    Ok(())
}

fn compile(args: &Args, text: &str, device: DeviceKind) -> Outcome<Program> {
    let program = Program::compile(text, args.model_path(), device)
        .map_err(|error| Failure::new(format!("{}: {error}", args.file.display())))?;
    if device == DeviceKind::AUTO && program.device() == DeviceKind::CPU {
        output::note(
            "Using the CPU, in f32: no Neural Engine is free. --device sim rounds as one does.",
        );
    }
    Ok(program)
}
