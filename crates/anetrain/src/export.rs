//! Writing a model for the program that will run it.

use std::io::ErrorKind::InvalidInput;
use std::path::{Path, PathBuf};

use anetrain_data::{DataOptions, Dataset};
use anetrain_formats::Float;
use anetrain_formats::export::{self, GgufType, MlxType};
use anetrain_ir::Weights;

use crate::card::model_card;
use crate::int8::{Calibration, quantized};
use crate::options::{from_names, positive};
use crate::{BaseDtype, Error, Model, Result, memory};

/// The tokens that a Core ML package takes, unless another length is given.
const CORE_ML_SEQ: usize = 128;
/// Its attention mask and scores grow with the square of the length.
const MAX_CORE_ML_SEQ: usize = 8192;

/// What a model is exported as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A folder for `transformers`, in f32 (the default), f16 or bf16.
    HuggingFace,
    /// A folder with the LoRA adapter alone, for PEFT, in the same types.
    Peft,
    /// A file for llama.cpp and Ollama, in f16, bf16, f32, int8, which is Q8_0, or int4, which is Q4_K_M. The default is f16
    /// for Llama, Mistral, Qwen2 and Qwen3, and bf16 for other families.
    Gguf,
    /// A file for llama2.c, in f32.
    Llama2c,
    /// An `.mlpackage` of the forward pass at a fixed length, in f16 (the default) or int8.
    CoreMl,
    /// A folder for mlx-lm, in any type. The default is that of a quantised base, and else bf16. With
    /// [`ExportOptions::adapter`] it has the LoRA adapter alone.
    Mlx,
}

/// The type of the exported weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// Q8_0 in GGUF; groups of 8-bit weights in MLX; int8 weights and activations in Core ML.
    Int8,
    /// Q4_K_M in GGUF; groups of 4-bit weights in MLX.
    Int4,
}

from_names!(Format, "format", {
    "hf" => HuggingFace, "peft" => Peft, "gguf" => Gguf, "llama2c" => Llama2c, "coreml" => CoreMl, "mlx" => Mlx,
});
from_names!(Dtype, "type", { "f32" => F32, "f16" => F16, "bf16" => Bf16, "int8" => Int8, "int4" => Int4 });

impl Dtype {
    fn float(self) -> Option<Float> {
        match self {
            Self::F32 => Some(Float::F32),
            Self::F16 => Some(Float::F16),
            Self::Bf16 => Some(Float::Bf16),
            Self::Int8 | Self::Int4 => None,
        }
    }
}

/// How to export. Start from `ExportOptions::default()`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ExportOptions {
    /// f32, f16, bf16, int8 or int4 [default: f16 or bf16 for gguf, f16 for coreml, bf16 or a quantised
    /// base's own for mlx, else f32].
    #[arg(long, value_name = "TYPE")]
    pub dtype: Option<Dtype>,
    /// MLX only: write the LoRA adapter alone, for mlx-lm's --adapter-path.
    #[arg(long)]
    pub adapter: bool,
    /// Core ML only: the fixed number of tokens [default: 128].
    #[arg(long, value_name = "S", value_parser = positive::<usize>, help_heading = "Core ML")]
    pub seq: Option<usize>,
    /// Core ML only: data like your app's, to calibrate scales on [default: the built-in sample].
    #[arg(long, value_name = "P", help_heading = "Core ML")]
    pub data: Option<PathBuf>,
    /// The column or key of each plain text.
    #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
    pub text_field: Option<String>,
    /// How `data` is read otherwise.
    #[command(flatten)]
    pub reading: DataOptions,
}

impl Model {
    /// Writes the model to `out`, with its adapter merged unless the format is [`Format::Peft`] or
    /// [`ExportOptions::adapter`] is set.
    /// A folder for `transformers`, PEFT or mlx-lm gets a model card. Returns what a user should be told about the result.
    ///
    /// `out` appears whole or not at all. If it exists, it must be empty or an earlier export.
    pub fn export(
        &self,
        format: Format,
        out: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Vec<String>> {
        let (mut model, tokenizer, out) = (self.stored.clone(), &self.tokenizer, out.as_ref());
        if matches!(format, Format::HuggingFace | Format::Peft | Format::Mlx) {
            model.files.insert(
                export::CARD,
                model_card(self, format, format == Format::Peft || options.adapter),
            );
        }
        let model = &model;
        let refuse = |rule: &str| Err(Error::options(rule));
        if format != Format::CoreMl && (options.seq.is_some() || options.data.is_some()) {
            return refuse("--seq and --data apply to `--format coreml` only; leave them out");
        }
        if options.adapter && !matches!(format, Format::Mlx | Format::Peft) {
            return refuse(
                "--adapter applies to `--format mlx`; for PEFT's adapter use `--format peft`",
            );
        }
        // A Core ML package is built whole, and the other formats are streamed.
        memory::check_export(model, u64::from(format == Format::CoreMl))?;
        let dtype = options.dtype.unwrap_or(match format {
            Format::Gguf if !model.config().family.fits_f16 => Dtype::Bf16,
            Format::Gguf | Format::CoreMl => Dtype::F16,
            Format::HuggingFace | Format::Peft | Format::Llama2c | Format::Mlx => Dtype::F32,
        });
        match (format, dtype.float()) {
            (Format::HuggingFace, Some(float)) => export::hugging_face(model, out, float)?,
            (Format::Peft, Some(float)) => export::peft(model, out, float)?,
            (Format::HuggingFace | Format::Peft, None) => {
                let rule = "hf and peft take --dtype f32, f16 or bf16; to quantise, use gguf, mlx or coreml";
                return refuse(rule);
            }
            (Format::Llama2c, Some(Float::F32)) => export::llama2c(model, out)?,
            (Format::Llama2c, _) => {
                return refuse("llama2c is f32 only; leave --dtype out, or use gguf");
            }
            (Format::Gguf, float) => {
                let quantized =
                    if dtype == Dtype::Int4 { GgufType::Q4_K_M } else { GgufType::Q8_0 };
                let ty = float.map_or(quantized, GgufType::Float);
                return Ok(export::gguf(model, tokenizer.as_ref(), out, ty)?);
            }
            (Format::Mlx, Some(float)) if options.adapter => {
                return Ok(export::mlx_adapter(model, out, float)?);
            }
            (Format::Mlx, None) if options.adapter => {
                return refuse(
                    "an adapter takes --dtype f32, f16 or bf16; leave --adapter out to merge and quantise it",
                );
            }
            (Format::Mlx, float) => {
                let quantized =
                    if dtype == Dtype::Int4 { BaseDtype::Int4 } else { BaseDtype::Int8 };
                let ty = float.map_or(MlxType::Quantized(quantized), MlxType::Float);
                return Ok(export::mlx(
                    model,
                    out,
                    options.dtype.map_or(MlxType::AsTheBase, |_| ty),
                )?);
            }
            (Format::CoreMl, _) if matches!(dtype, Dtype::F16 | Dtype::Int8) => {
                return core_ml(self, out, dtype, options);
            }
            (Format::CoreMl, _) => return refuse("coreml takes --dtype f16 or int8; choose one"),
        }
        Ok(limits_of(format, self, self.is_quantized()?))
    }
}

/// What a format's own program will not take from the export.
fn limits_of(
    format: Format,
    Model { stored: model, tokenizer, .. }: &Model,
    is_quantized: bool,
) -> Vec<String> {
    let chats = tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.chat_template().is_some());
    let has_new_tokens = model.lora().is_some_and(|lora| !lora.tokens.is_empty());
    let limits = [
        (
            !model.architecture().custom.is_empty(),
            "Other programs will not run the custom layers, whose formulas no file holds.",
        ),
        (
            format == Format::Peft && has_new_tokens,
            "The adapter has tokens that its base never learnt. Load it with \
             AutoPeftModelForCausalLM, and give `generate` the tokenizer's eos_token_id: PEFT \
             would take the base's.",
        ),
        (
            format == Format::Peft && is_quantized,
            "The adapter is for a quantised base, which PEFT does not have. For that very model, export \
             as hf.",
        ),
        (
            format == Format::Llama2c && chats,
            "llama2.c has no place for a chat template, its tokens or its stop token; for chats, \
             export as gguf.",
        ),
    ];
    limits.into_iter().filter(|(holds, _)| *holds).map(|(_, limit)| limit.into()).collect()
}

fn core_ml(
    source: &Model,
    out: &Path,
    dtype: Dtype,
    options: &ExportOptions,
) -> Result<Vec<String>> {
    let mut model = source.stored.clone().merged();
    let seq = options.seq.unwrap_or(CORE_ML_SEQ.min(model.config().context));
    if !(1..=MAX_CORE_ML_SEQ).contains(&seq) {
        let rule = format!("--seq must be from 1 to {MAX_CORE_ML_SEQ} for Core ML");
        return Err(Error::options(rule));
    }
    model = model.for_length(seq);
    let (calibration, mut notices) = calibration(source, seq, options)?;
    if dtype == Dtype::Int8 {
        let report;
        (model, report) = quantized(model, || Ok(calibration.clone()))?;
        notices.push(report);
    }
    let program = model.program()?;
    let sample: Vec<u32> = calibration.tokens.iter().copied().cycle().take(seq).collect();
    export::export_folder(&model, out, "Manifest.json", |folder| {
        let exact = model.weights(&program);
        // Int8 must round the very weights that `eval --quantize int8` rounds.
        let weights: &dyn Weights =
            if dtype == Dtype::Int8 { &exact } else { &export::HalfPrecision(&exact) };
        let module = anetrain_ane::core_ml_module(&program, weights, &sample)?;
        let metadata = [("anetrain", env!("CARGO_PKG_VERSION"))];
        let written = anetrain_mil::coreml::write_package(folder, &module, &metadata);
        written.map_err(|cause| match cause.kind() {
            InvalidInput => Error::options(format!("{cause}; choose another --format")),
            _ => Error::writing(out, cause),
        })
    })?;
    if out.extension().is_none_or(|extension| extension != "mlpackage") {
        notices.push("Core ML opens a package only if its name ends in .mlpackage.".into());
    }
    Ok(notices)
}

/// The user's data, or else the best stand-in, with a notice that says which.
fn calibration(
    model: &Model,
    seq: usize,
    options: &ExportOptions,
) -> Result<(Calibration, Vec<String>)> {
    let model = model.clone().with_template(&options.reading)?;
    let (tokenizer, vocabulary) = (model.tokenizer.as_ref(), model.stored.config().vocabulary);
    let mut reading = model.reading(&options.reading, options.text_field.as_deref());
    reading.train_on_prompts = true;
    let draw = |dataset: Dataset| Calibration::from_rows(&dataset.all_rows(seq)?.0, seq);
    let (calibration, source) = match (&options.data, tokenizer) {
        (Some(data), _) => return Ok((draw(Dataset::open(data, None, &reading)?)?, Vec::new())),
        (None, Some(_)) => (draw(Dataset::sample(&reading)?)?, "the built-in sample"),
        (None, None) => {
            let tokens = (0..seq).map(|at| (at * vocabulary / seq) as u32).collect();
            (Calibration { tokens, positions: (0..seq as u32).collect() }, "arbitrary token ids")
        }
    };
    let notice =
        format!("The package's ranges were measured on {source}; give --data to use your own.");
    Ok((calibration, vec![notice]))
}
