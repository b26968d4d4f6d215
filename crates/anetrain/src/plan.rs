//! What a run would compile and allocate, found without doing either.

use std::path::Path;

use anetrain_events::Placement;

use crate::options::Settings;
use crate::run::{Prepared, Teacher};
use crate::session::placement_event;
use crate::{Device, Estimate, LoadOptions, Model, Result, TrainOptions, memory};

/// The cost of one micro-batch of a run, from [`Model::plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Its rows.
    pub batch: usize,
    /// The tokens in each.
    pub seq: usize,
    /// Where each part of the work runs. Each part on `ane` is one compiled program.
    pub placement: Vec<Placement>,
    /// Bytes of memory by purpose, such as `weights` or `activations`.
    pub memory: Vec<(&'static str, u64)>,
    /// Bytes of activations that the host copies between Neural Engine programs.
    pub host_activation_bytes: u64,
    /// The file name and MIL of each Neural Engine program.
    pub sources: Vec<(String, String)>,
    /// Likewise for what each stage of the lowering made of them. These texts are for people to read.
    pub stages: Vec<(String, String)>,
    /// The time that a cost model expects on an M4, if the device is a Neural Engine or its simulator.
    pub estimate: Option<Estimate>,
    /// Why the run would be refused, such as for lack of memory, and what to change.
    pub warning: Option<String>,
}

impl Model {
    /// Plans a run. Its `data` decides the default shape of a batch, and can be left out.
    pub fn plan(
        &self,
        device: &Device,
        data: Option<&Path>,
        options: &TrainOptions,
    ) -> Result<Plan> {
        let (model, settings) = match data {
            Some(data) => {
                let Prepared { model, settings, .. } = Prepared::new(self, data, options, 1)?;
                (model, settings)
            }
            None => (self.clone(), Settings::new(options, &self.stored, None, 1)?),
        };
        let teaches = options.teacher.as_deref().map_or(Ok(()), |name| {
            let opening = LoadOptions { skip_weights: true, ..Default::default() };
            Teacher::checked(name, &opening, (&model, &settings), device, options.memory_limit)
                .map(drop)
        });
        let model = model.stored;
        let plan =
            device.inner.plan(&settings.trainee(&model)?.program()?, &settings.workload())?;
        let fits =
            memory::check_training(&*device.inner, &model, &settings, 1, options.memory_limit);
        Ok(Plan {
            batch: settings.batch,
            seq: settings.row_tokens(),
            placement: plan.placement.into_iter().map(placement_event).collect(),
            memory: plan.memory,
            host_activation_bytes: plan.host_activation_bytes,
            sources: plan.sources,
            stages: plan.stages,
            estimate: plan.estimate,
            warning: fits.and(teaches).err().map(|error| error.to_string()),
        })
    }
}
