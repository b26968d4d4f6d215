//! Decides which of a model's linears run in int8 and at what scales, and keeps those scales in
//! step with the weights during quantisation-aware training.

use std::str::FromStr;

use anetrain_calibration::{Finding, calibrate};
use anetrain_data::Rows;
use anetrain_formats::{Model, Trained};
use anetrain_ir::{Batch, Executable, ParamId, Program, Slot, Weights};
use anetrain_models::{Config, Linear, Scales, Site};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Header;
use crate::{Error, Ranks, Result};

/// Calibration reads this many tokens, from rows that are spread over the data.
const CALIBRATION_TOKENS: usize = 1024;
/// A site stays in floating point if int8 would put a larger relative error on its results.
const TOLERATED_ERROR: f32 = 0.1;
/// In training a scale moves only if it is off by this factor, because a move undoes what the
/// weights have learnt about their grid.
const TOLERATED_DRIFT: f32 = 1.25;

/// A way to round a model's linears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// Weights and activations in int8, with one scale a tensor. Linears whose inputs have huge
    /// outliers stay in floating point.
    Int8,
}

impl FromStr for Quantization {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        (name == "int8").then_some(Self::Int8).ok_or(format!("unknown type {name:?}; use int8"))
    }
}

/// The tokens that scales are calibrated on.
#[derive(Clone, Debug, Default)]
pub struct Calibration {
    /// Examples or windows end to end, with no padding.
    pub tokens: Vec<u32>,
    /// As in a batch.
    pub positions: Vec<u32>,
}

impl Calibration {
    /// Takes rows from all over the data. The result does not depend on the size of a batch.
    pub fn from_rows(rows: &Rows, seq: usize) -> Result<Self> {
        let mut sample = Self::default();
        let count = CALIBRATION_TOKENS.div_ceil(seq).min(rows.len());
        for index in 0..count {
            let row = rows.micro_batch((index * rows.len() / count) as u64, 1, 0, 1)?;
            let is_padding = |at: usize| {
                row.targets[at] == Batch::UNTRAINED
                    && row.positions[at..].iter().take(2).all(|&position| position == 0)
            };
            for at in (0..seq.min(CALIBRATION_TOKENS)).filter(|&at| !is_padding(at)) {
                sample.tokens.push(row.tokens[at]);
                sample.positions.push(row.positions[at]);
            }
        }
        Ok(sample)
    }

    fn run(&self, program: &Program, weights: &dyn Weights) -> Result<Vec<Finding>> {
        Ok(calibrate(program, weights, &self.tokens, &self.positions)?)
    }

    /// Scales for the sites of `model` that can take int8.
    fn scales(&self, model: &Model) -> Result<Scales> {
        let model = model.clone().merged().with_int8(Some(Scales::nominal(model.config())));
        let program = model.program()?;
        let findings = self.run(&program, &model.weights(&program))?;
        let sound = findings.into_iter().filter(|finding| finding.error <= TOLERATED_ERROR);
        let named = sound.flat_map(|finding| finding.scales);
        Ok(Scales(named.map(|(id, scale)| (program.param(id).name.clone(), scale)).collect()))
    }
}

/// `model` in int8, with a report for the user. It keeps the scales that it was trained with, and
/// only if it has none is `calibration` asked for tokens.
pub fn quantized(
    model: Model,
    calibration: impl FnOnce() -> Result<Calibration>,
) -> Result<(Model, String)> {
    let (scales, report) = choose(&model, calibration)?;
    Ok((model.with_int8(Some(scales)), report))
}

fn choose(
    model: &Model,
    calibration: impl FnOnce() -> Result<Calibration>,
) -> Result<(Scales, String)> {
    let (scales, origin) = match &model.scales {
        Some(scales) => (scales.clone(), "that the model was trained with".into()),
        None => {
            let calibration = calibration()?;
            (
                calibration.scales(model)?,
                format!("calibrated on {} tokens", calibration.tokens.len()),
            )
        }
    };
    if scales.0.is_empty() {
        return Err(Error::new(
            "every linear of this model has outliers that int8 cannot hold; use it in floating point",
        ));
    }
    let report = report(&scales, model.config(), &origin);
    Ok((scales, report))
}

fn report(scales: &Scales, config: &Config, origin: &str) -> String {
    let (all, mut kept, mut lists) = (config.layers * Linear::ALL.len(), 0, Vec::new());
    for site in Site::ALL {
        let layers: Vec<usize> =
            (0..config.layers).filter(|&layer| !scales.covers(site, layer)).collect();
        let span = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let spans: Vec<String> = layers.chunk_by(|a, b| a + 1 == *b).map(span).collect();
        let names: Vec<&str> = site.linears().iter().map(|linear| linear.name()).collect();
        let noun = if layers.len() == 1 { "layer" } else { "layers" };
        kept += layers.len() * names.len();
        lists.extend(
            (!layers.is_empty())
                .then(|| format!("{} in {noun} {}", names.join("/"), spans.join(", "))),
        );
    }
    let outliers = if kept == 0 {
        String::new()
    } else {
        format!(", and for their outliers {}", lists.join("; "))
    };
    format!(
        "{} of {all} linears run in int8, with scales {origin}. Left in floating point (fp16 on \
         the Neural Engine): the classifier{outliers}.",
        all - kept
    )
}

/// The scales of a run that trains for int8. Rank 0 finds them for all, since ranks with different
/// instruction sets might round to different ones.
pub(crate) struct Qat {
    pub scales: Scales,
    pub report: String,
    calibration: Calibration,
}

impl Qat {
    /// Takes the scales of the `saved` checkpoint, or else the model's, or else calibrates.
    pub fn start(
        model: &Model,
        calibration: Calibration,
        saved: Option<&Header>,
        ranks: &mut dyn Ranks,
    ) -> Result<Self> {
        let mut model = model.clone();
        if let Some(header) = saved {
            model.scales = Some(Scales(header.progress.int8_scales.clone()));
        }
        let chosen = ranks.is_first().then(|| choose(&model, || Ok(calibration.clone())));
        let chosen = chosen.transpose()?.map(|(scales, report)| (scales.0, report));
        let (scales, report) = ranks.broadcast_value(chosen)?.unwrap_or_default();
        Ok(Self { scales: Scales(scales), report, calibration })
    }

    /// Whether scales are measured again after this step of a run of `steps`: often while the
    /// weights move fast, and never in the last tenth, in which they settle on their grid.
    pub fn refresh_is_due(step: u64, steps: u64) -> bool {
        let on_schedule = step >= 8 && step.is_power_of_two() || step.is_multiple_of(128);
        on_schedule && step < steps - steps / 10
    }

    /// Calibrates the weights as they now are, and moves the scales that have drifted.
    pub fn refresh(
        &mut self,
        program: &Program,
        executable: &mut dyn Executable,
        ranks: &mut dyn Ranks,
    ) -> Result<()> {
        let findings =
            ranks.is_first().then(|| self.calibration.run(program, &Trained(executable)));
        let found = findings.transpose()?.map(|findings| {
            let scales = findings.into_iter().flat_map(|finding| finding.scales);
            scales.map(|(id, scale)| (id.0, scale)).collect::<Vec<_>>()
        });
        for (id, scale) in ranks.broadcast_value(found)?.unwrap_or_default() {
            if let Some(current) = self.scales.0.get_mut(&program.params[id].name)
                && (scale / *current).max(*current / scale) > TOLERATED_DRIFT
            {
                *current = scale;
                executable.write(Slot::Weight(ParamId(id)), &[scale])?;
            }
        }
        Ok(())
    }
}
