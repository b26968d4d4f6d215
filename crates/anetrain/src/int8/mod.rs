//! Decides which of a model's linears run in int8, and at what scales.

mod qat;
mod report;

use anetrain_calibration::{Finding, calibrate};
use anetrain_data::Rows;
use anetrain_formats::StoredModel;
use anetrain_ir::{Program, Weights};
use anetrain_models::Scales;

use crate::{Error, Result};
pub(crate) use qat::Qat;

/// Calibration reads this many tokens, from rows that are spread over the data.
const CALIBRATION_TOKENS: usize = 1024;
/// A site stays in floating point if int8 would put a larger relative error on its results.
const TOLERATED_ERROR: f32 = 0.1;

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
            for at in (0..seq.min(CALIBRATION_TOKENS)).filter(|&at| !row.is_padding(at)) {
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
    fn scales(&self, model: &StoredModel) -> Result<Scales> {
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
    model: StoredModel,
    calibration: impl FnOnce() -> Result<Calibration>,
) -> Result<(StoredModel, String)> {
    let (scales, report) = choose(&model, calibration)?;
    Ok((model.with_int8(Some(scales)), report))
}

fn choose(
    model: &StoredModel,
    calibration: impl FnOnce() -> Result<Calibration>,
) -> Result<(Scales, String)> {
    let (scales, origin) = match &model.scales {
        Some(scales) => (scales.clone(), "that the model was trained with".into()),
        None => {
            let calibration = calibration()?;
            let origin = format!("calibrated on {} tokens", calibration.tokens.len());
            (calibration.scales(model)?, origin)
        }
    };
    if scales.0.is_empty() {
        return Err(Error::model(
            "every linear of this model has outliers that int8 cannot hold; use it in floating point",
        ));
    }
    let report = report::describe(&scales, model.config().layers, &origin);
    Ok((scales, report))
}
