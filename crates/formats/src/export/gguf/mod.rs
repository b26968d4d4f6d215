//! A model as llama.cpp names and orders it.

mod blocks;
mod container;
mod go_template;
mod keys;
mod modelfile;
mod prompting;
mod tensors;
mod types;
mod vocabulary;

use std::path::Path;

use anetrain_disk::Output;
use anetrain_text::Tokenizer;
use container::Header;
pub use types::GgufType;
use types::{TensorType, take_more_bits};

use super::destination::export_file;
use super::quantize::Tuning;
use super::refuse_custom_layers;
use crate::layout::Joined;
use crate::source::Source;
use crate::{Float, Result, StoredModel};

/// The first key of every file that we write.
const MARK: &str = "anetrain.export_version";
/// The magic, the version, two counts, and the length of the first key.
const MARK_OFFSET: u64 = 32;
const F32: TensorType = TensorType::Float(Float::F32);

/// Writes a GGUF file with its matrices in `ty`, and for a chat model Ollama's Modelfile beside it.
/// Returns what the user should know about them.
pub fn gguf(
    model: &StoredModel,
    tokenizer: Option<&Tokenizer>,
    out: &Path,
    ty: GgufType,
) -> Result<Vec<String>> {
    refuse_custom_layers(model, "GGUF")?;
    let model = model.clone().merged();
    let config = model.config();
    keys::refuse_what_llama_cpp_ignores(config)?;
    let (mut header, mut notices) = (Header::default(), Vec::new());
    header.key(MARK, 1u32);
    header.key("general.architecture", config.family.gguf);
    header.key(
        "general.name",
        &*vocabulary::model_name(&out.file_stem().unwrap_or_default().to_string_lossy(), tokenizer),
    );
    header.key("general.file_type", ty.code());
    header.key("general.quantization_version", 2u32);
    notices.extend(keys::describe_model(&mut header, config));
    notices.extend(vocabulary::describe(&mut header, tokenizer, config.vocabulary)?);

    let joined = Joined::with_some_apart(&model.architecture().build()?.1, tensors::is_taken_apart);
    let names: Vec<String> = joined.iter().map(|it| tensors::name(&it.name, config)).collect();
    let types =
        joined.iter().zip(take_more_bits(&names)).map(|(it, more)| ty.of_tensor(&it.shape, more));
    let named: Vec<_> =
        names.iter().zip(types).zip(&joined).map(|((name, ty), it)| (name, ty, it)).collect();
    for (name, ty, tensor) in &named {
        // A convolution's weight has a middle axis of one, which llama.cpp leaves out.
        let shape = if let [channels, 1, taps] = tensor.shape[..] {
            &[channels, taps]
        } else {
            &tensor.shape[..]
        };
        header.tensor(name, shape, *ty);
    }
    notices.extend(fallbacks(ty, named.iter().map(|&(_, ty, _)| ty)));
    let divisors = keys::rope_divisors(config);
    divisors.iter().for_each(|(name, values)| header.tensor(name, &[values.len()], F32));
    if ty == GgufType::Float(Float::F16) && !config.family.fits_f16 {
        notices.push("This family's activations may overflow f16 in llama.cpp. If its text is garbage, use bf16.".into());
    }
    if config.outer_type().is_some() {
        notices.push(
            "The file holds the text model. For images, use the base's own `mmproj` file.".into(),
        );
    }

    export_file(&model, out, is_marked, |path| {
        let (mut output, tuning) = (Output::create(path, out)?, Tuning::of(&model)?);
        output.put(&header.into_bytes())?;
        for (name, ty, tensor) in &named {
            let convert = |values| tensors::convert(name, values, tensor.shape[0], config);
            let tuned = tuning.read(tensor)?;
            ty.write(
                &tensor.name,
                &convert(tuned.values),
                tuned.base.map(convert).as_deref(),
                &mut output,
            )?;
        }
        divisors
            .iter()
            .try_for_each(|(name, values)| F32.write(name, values, None, &mut output))?;
        Ok(output.finish()?)
    })?;
    notices.extend(modelfile::write(out, tokenizer)?);
    Ok(notices)
}

/// Says how many matrices have rows that the wanted type's blocks do not fit.
fn fallbacks(
    wanted: GgufType,
    types: impl Iterator<Item = TensorType> + Clone,
) -> impl Iterator<Item = String> {
    let count = |these: &[TensorType]| types.clone().filter(|ty| these.contains(ty)).count();
    let (halves, wider) =
        (count(&[TensorType::Float(Float::F16)]), count(&[TensorType::Q5_0, TensorType::Q8_0]));
    let notices = [
        (halves > 0 && !matches!(wanted, GgufType::Float(_)))
            .then(|| format!("{halves} matrices stay in f16: quantising needs rows of a multiple of {}.", blocks::SMALL)),
        (wider > 0 && wanted == GgufType::Q4_K_M).then(|| {
            format!("{wider} matrices take 5 or 8 bits, as llama.cpp gives them: Q4_K needs rows of a multiple of {}.", blocks::LARGE)
        }),
    ];
    notices.into_iter().flatten()
}

fn is_marked(path: &Path) -> bool {
    let first_key = Source::open(path).and_then(|source| source.bytes(MARK_OFFSET, MARK.len()));
    first_key.is_ok_and(|key| key == MARK.as_bytes())
}
