//! The model files of llama2.c: version 0, which has no magic number, and version 1.

use std::sync::Arc;

use anetrain_models::{CLASSIFIER, Config, EMBEDDING, FINAL_NORM, Linear};

use crate::source::Source;
use crate::tensors::{StoredTensor, Tensors};
use crate::{Float, Result};

/// Starts every version but 0.
pub(crate) const MAGIC: i64 = 0x616b_3432;

/// The name under which a model keeps the place of its file's RoPE tables.
pub(crate) const ROPE_TABLES: &str = "rope_tables";

/// One stretch of the file's body.
pub(crate) enum Part {
    /// A tensor's name and shape, and which linear's weight it is, if any.
    Tensor(String, Vec<usize>, Option<Linear>),
    /// RoPE's cosines and then its sines, each `[context, head size / 2]`. Readers skip them.
    RopeTables,
}

impl Part {
    pub fn linear(config: &Config, linear: Linear, layer: usize) -> Self {
        let (rows, columns) = config.shape(linear);
        Self::Tensor(linear.weight(layer), vec![rows, columns], Some(linear))
    }

    pub fn gain(config: &Config, module: &str, layer: usize) -> Self {
        Self::Tensor(format!("model.layers.{layer}.{module}.weight"), vec![config.width], None)
    }

    pub fn final_gain(config: &Config) -> Self {
        Self::Tensor(FINAL_NORM.into(), vec![config.width], None)
    }

    pub fn table(config: &Config, name: &str) -> Self {
        Self::Tensor(name.into(), vec![config.vocabulary, config.width], None)
    }

    pub fn bytes(&self, config: &Config) -> u64 {
        4 * match self {
            Self::Tensor(_, shape, _) => shape.iter().product::<usize>() as u64,
            Self::RopeTables => (config.context * config.heads.size) as u64,
        }
    }
}

pub(crate) const NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];
pub(crate) const ATTENTION: [Linear; 4] =
    [Linear::Query, Linear::Key, Linear::Value, Linear::Output];
pub(crate) const FFN: [Linear; 3] = [Linear::Gate, Linear::Down, Linear::Up];

/// The body of a file, in which each kind of tensor holds all of the layers.
pub(crate) fn layout(config: &Config, version: i64) -> Vec<Part> {
    let layers = || 0..config.layers;
    let gains =
        |module| layers().map(|layer| Part::gain(config, module, layer)).collect::<Vec<_>>();
    let linears = |linears: &[Linear]| -> Vec<Part> {
        let of_kind = |&linear| layers().map(move |layer| Part::linear(config, linear, layer));
        linears.iter().flat_map(of_kind).collect()
    };
    let [attention_norms, ffn_norms] = NORMS.map(gains);
    let (attention, ffn) = (linears(&ATTENTION), linears(&FFN));
    let (embedding, last) = (vec![Part::table(config, EMBEDDING)], vec![Part::final_gain(config)]);
    let groups = if version == 0 {
        vec![embedding, attention_norms, attention, ffn_norms, ffn, last, vec![Part::RopeTables]]
    } else {
        vec![attention_norms, ffn_norms, last, embedding, attention, ffn]
    };
    let classifier = (!config.tied).then(|| Part::table(config, CLASSIFIER));
    groups.into_iter().flatten().chain(classifier).collect()
}

/// For each row of a query or key weight in Hugging Face's order, where RoPE pairs channel `i`
/// with `i + size / 2`, its row in a file that pairs neighbours.
pub(crate) fn neighbour_rows(rows: usize, head_size: usize) -> Vec<usize> {
    let half = head_size / 2;
    let row_of = |row: usize| row - row % head_size + 2 * (row % half) + row % head_size / half;
    (0..rows).map(row_of).collect()
}

/// Finds each part in a file whose RoPE pairs neighbours. A part comes with the bytes that it
/// takes up, which may include data that follows it.
pub(crate) fn locate(
    source: &Arc<Source>,
    config: &Config,
    header: u64,
    parts: Vec<(Part, u64)>,
) -> Result<Tensors> {
    let expected = header + parts.iter().map(|(_, bytes)| bytes).sum::<u64>();
    if expected != source.length {
        return Err(source.problem(format!(
            "the file has {} bytes, but its header describes a model of {expected}; if it is a \
             model, download or copy it again",
            source.length
        )));
    }
    let (mut offset, mut tensors) = (header, Tensors::new());
    for (part, bytes) in parts {
        let (name, shape, linear) = match part {
            Part::Tensor(name, shape, linear) => (name, shape, linear),
            Part::RopeTables => (ROPE_TABLES.into(), vec![config.context, config.heads.size], None),
        };
        let mut stored = StoredTensor::new(source, offset, Float::F32, shape);
        if matches!(linear, Some(Linear::Query | Linear::Key)) {
            stored.rows = Some(neighbour_rows(stored.shape[0], config.heads.size).into());
        }
        tensors.insert(name, stored);
        offset += bytes;
    }
    Ok(tensors)
}

pub(crate) fn read(source: &Arc<Source>) -> Result<(Config, Tensors)> {
    let (version, header, mut sizes, tied) = match source.header::<10>()? {
        [MAGIC, 1, sizes @ .., flag] => (1, 256, sizes, flag & 0xff != 0),
        [MAGIC, version, ..] => {
            return Err(source.problem(format!(
                "a llama2.c file of version {version}, and anetrain reads the f32 versions 0 and \
                 1; export it again with `--version 0`"
            )));
        }
        [sizes @ .., _, _, _] => (0, 28, sizes, sizes[5] > 0),
    };
    sizes[5] = sizes[5].abs();
    let config = Config::llama2c(sizes, None, tied).map_err(|error| {
        source.problem(format!(
            "not a model that anetrain knows (read as a llama2.c header, {error}); name a Hugging \
             Face folder, a llama2.c model or a maderix/ANE checkpoint"
        ))
    })?;
    let parts = layout(&config, version);
    let bytes: Vec<_> = parts.iter().map(|part| part.bytes(&config)).collect();
    let tensors = locate(source, &config, header, parts.into_iter().zip(bytes).collect())?;
    Ok((config, tensors))
}
