//! Keeps int8 scales in step with the weights during quantisation-aware training.

use anetrain_formats::{StoredModel, Trained};
use anetrain_ir::{Executable, ParamId, Program, Slot};
use anetrain_models::Scales;

use super::{Calibration, choose};
use crate::checkpoint::Header;
use crate::{Ranks, Result};

/// In training a scale moves only if it is off by this factor, because a move undoes what the
/// weights have learnt about their grid.
const TOLERATED_DRIFT: f32 = 1.25;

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
        model: &StoredModel,
        calibration: Calibration,
        saved: Option<&Header>,
        ranks: &mut Ranks,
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
    /// weights move fast, and never in the last tenth, so that they can adapt to their final grid.
    pub fn refresh_is_due(step: u64, steps: u64) -> bool {
        let on_schedule = step >= 8 && step.is_power_of_two() || step.is_multiple_of(128);
        on_schedule && step < steps - steps / 10
    }

    /// Calibrates the weights as they now are, and moves the scales that have drifted.
    pub fn refresh(
        &mut self,
        program: &Program,
        executable: &mut dyn Executable,
        ranks: &mut Ranks,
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
