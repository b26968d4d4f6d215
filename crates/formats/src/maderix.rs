//! The checkpoints of maderix/ANE's dynamic pipeline, converted to the standard model.
//!
//! That model pairs neighbours in RoPE, divides each branch by `sqrt(2 · layers)` before the
//! residual add, and gives query head `h` the key/value head `h mod key_value`.

use std::sync::Arc;

use anetrain_ir::Heads;
use anetrain_models::{Config, EMBEDDING, Linear};

use crate::Result;
use crate::llama2c::{ATTENTION, FFN, NORMS, Part, locate};
use crate::source::Source;
use crate::tensors::Tensors;

pub(crate) const MAGIC: i64 = 0x424c_5a54;
const HEADER_BYTES: u64 = 96;

/// Also returns what the user should know about the conversion.
pub(crate) fn read(source: &Arc<Source>) -> Result<(Config, Tensors, String)> {
    let header = source.header::<24>()?;
    let [_, version, _, _, layers, vocabulary, width, hidden, heads, context, ..] = header;
    let [.., key_value, head_size, _] = header;
    let (key_value, head_size, caveat) = match version {
        4 => (key_value, Some(head_size), ""),
        3 => (heads, None, "; version 3 is assumed to compute what version 4 does"),
        2 => {
            return Err(source.problem(
                "a version 2 checkpoint of maderix/ANE's static pipeline, which trains with no \
                 RoPE, so no standard model equals it; use a version 4 checkpoint from its dynamic \
                 pipeline, or start from stories110M.bin",
            ));
        }
        _ => {
            return Err(source.problem(format!(
                "a maderix/ANE checkpoint of version {version}; use one of version 3 or 4"
            )));
        }
    };
    let sizes = [width, hidden, layers, heads, key_value, vocabulary, context];
    let config = Config::llama2c(sizes, head_size, true).map_err(|error| {
        source.problem(format!("the checkpoint's header is damaged ({error}); copy it again"))
    })?;
    let mut tensors = locate(source, &config, HEADER_BYTES, layout(&config))?;
    standardize(&config, &mut tensors);
    let notice = format!(
        "converted a maderix/ANE checkpoint to the standard model, without its optimizer state. \
         Its losses were over the ids in its data alone; ours are over the whole vocabulary{caveat}"
    );
    Ok((config, tensors, notice))
}

/// Each group of tensors is followed by Adam's two moments for all of them.
fn layout(config: &Config) -> Vec<(Part, u64)> {
    let layer = |layer| -> Vec<Part> {
        let linears =
            ATTENTION.into_iter().chain(FFN).map(|linear| Part::linear(config, linear, layer));
        linears.chain(NORMS.map(|module| Part::gain(config, module, layer))).collect()
    };
    let ends = [vec![Part::final_gain(config)], vec![Part::table(config, EMBEDDING)]];
    let mut parts = Vec::new();
    for group in (0..config.layers).map(layer).chain(ends) {
        let mut sizes: Vec<u64> = group.iter().map(|part| part.bytes(config)).collect();
        sizes[group.len() - 1] += 2 * sizes.iter().sum::<u64>();
        parts.extend(group.into_iter().zip(sizes));
    }
    parts
}

fn standardize(config: &Config, tensors: &mut Tensors) {
    let Heads { query, key_value, size, .. } = config.heads;
    let group = config.heads.group();
    let stored_channel = |channel: usize| {
        let head = channel / size;
        (head % group * key_value + head / group) * size + channel % size
    };
    let residual = (2.0 * config.layers as f32).sqrt().recip();
    for (name, stored) in tensors {
        let is = |linear: Linear| name.contains(linear.name());
        if is(Linear::Query) {
            let paired = stored.rows.take();
            stored.rows = paired.map(|rows| rows.iter().copied().map(stored_channel).collect());
        }
        if is(Linear::Output) {
            stored.columns = Some((0..query * size).map(stored_channel).collect());
        }
        if is(Linear::Output) || is(Linear::Down) {
            stored.factor = residual;
        }
    }
}
