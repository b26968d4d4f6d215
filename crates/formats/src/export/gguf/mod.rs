//! A model as llama.cpp names and orders it.

mod container;
mod go_template;
mod keys;
mod modelfile;
mod prompting;
mod tensors;
mod vocabulary;

use std::path::Path;

use anetrain_disk::Output;
use anetrain_text::Tokenizer;
pub use container::GgufType;
use container::{BLOCK, Header};

use super::destination::export_file;
use super::refuse_custom_layers;
use crate::layout::Joined;
use crate::source::Source;
use crate::tensors::shape;
use crate::{Float, Result, StoredModel};

/// The first key of every file that we write.
const MARK: &str = "anetrain.export_version";
/// The magic, the version, two counts, and the length of the first key.
const MARK_OFFSET: u64 = 32;
const F32: GgufType = GgufType::Float(Float::F32);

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
    let (config, program) = (model.config(), model.program()?);
    keys::refuse_what_llama_cpp_ignores(config)?;
    let (mut header, mut notices) = (Header::default(), Vec::new());
    header.key(MARK, 1u32);
    header.key("general.architecture", config.family.gguf);
    header.key(
        "general.name",
        &*vocabulary::model_name(&out.file_stem().unwrap_or_default().to_string_lossy(), tokenizer),
    );
    header.key("general.file_type", ty.file_code());
    header.key("general.quantization_version", 2u32);
    notices.extend(keys::describe_model(&mut header, config));
    notices.extend(vocabulary::describe(&mut header, tokenizer, config.vocabulary)?);

    let mut joined = Joined::all(&model.architecture().build()?.1, |it| {
        !tensors::is_taken_apart(&it.param.name)
    });
    let apart = program.each_param().filter(|(_, param)| tensors::is_taken_apart(&param.name));
    joined.extend(apart.map(|(id, param)| Joined::whole(param.name.clone(), shape(param.ty), id)));
    let named: Vec<_> = joined
        .iter()
        .map(|it| (tensors::name(&it.name, config), type_of(&it.shape, ty), it))
        .collect();
    for (name, ty, tensor) in &named {
        // A convolution's weight has a middle axis of one, which llama.cpp leaves out.
        let shape = if let [channels, 1, taps] = tensor.shape[..] {
            &[channels, taps]
        } else {
            &tensor.shape[..]
        };
        header.tensor(name, shape, *ty);
    }
    if let count @ 1.. = named.iter().filter(|(_, own, _)| ![F32, ty].contains(own)).count() {
        let reason = format!("Q8_0 needs rows of a multiple of {BLOCK}");
        notices.push(format!("{count} matrices stay in f16: {reason}."));
    }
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
        let (mut output, weights) = (Output::create(path, out)?, model.weights(&program));
        output.put(&header.into_bytes())?;
        for (name, ty, tensor) in &named {
            let values = tensors::convert(name, tensor.values(&weights)?, tensor.shape[0], config);
            ty.write(&tensor.name, &values, &mut output)?;
        }
        divisors.iter().try_for_each(|(name, values)| F32.write(name, values, &mut output))?;
        Ok(output.finish()?)
    })?;
    notices.extend(modelfile::write(out, tokenizer)?);
    Ok(notices)
}

fn is_marked(path: &Path) -> bool {
    let first_key = Source::open(path).and_then(|source| source.bytes(MARK_OFFSET, MARK.len()));
    first_key.is_ok_and(|key| key == MARK.as_bytes())
}

/// llama.cpp takes vectors and convolutions in f32 only.
fn type_of(shape: &[usize], wanted: GgufType) -> GgufType {
    match *shape {
        [_] | [_, _, _] => F32,
        [_, columns] if wanted == GgufType::Q8_0 && !columns.is_multiple_of(BLOCK) => {
            GgufType::Float(Float::F16)
        }
        _ => wanted,
    }
}
