//! All that comes before a run's first step: taking the folder, and loading the model.
//!
//! Cheap checks come first, and nothing is recorded in a new folder until the model has loaded, or
//! its teacher has.

use std::path::Path;

use anetrain_events::{End, Event, Outcome, Start};
use anetrain_power::Meter;

use super::folder::Folder;
use super::inputs::Inputs;
use super::job::Job;
use super::resume::Earlier;
use super::sample::SampleMaker;
use super::scoring::Scorer;
use super::teacher::Teacher;
use super::training::{Output, Run};
use crate::int8::{Calibration, Qat};
use crate::session::Trace;
use crate::store::record::{HashedWeights, Identity, Record};
use crate::{Device, Error, Model, Objective, Ranks, Result, Session, TrainOptions, memory};

impl Model {
    /// Trains on the file or folder `data`, and keeps the run in the folder `out`, which
    /// [`Model::load`] then opens. `on_event` hears each event as it is recorded there.
    ///
    /// A run that [`TrainOptions::stop`] interrupts is no error: see [`End::outcome`].
    pub fn train(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        out: impl AsRef<Path>,
        options: &TrainOptions,
        on_event: impl FnMut(&Event),
    ) -> Result<End> {
        self.train_on(&mut Ranks::alone(), device, data, out, options, on_event)
    }

    /// The same, with each step shared among `ranks`. Only rank 0 writes `out` and hears events.
    pub fn train_on(
        &self,
        ranks: &mut Ranks,
        device: &Device,
        data: impl AsRef<Path>,
        out: impl AsRef<Path>,
        options: &TrainOptions,
        mut on_event: impl FnMut(&Event),
    ) -> Result<End> {
        let (data, out, threads) = (data.as_ref(), out.as_ref(), rayon::current_num_threads());
        train(&Job { model: self, device, data, out, options, threads }, ranks, &mut on_event)
    }
}

fn train(job: &Job, ranks: &mut Ranks, observer: &mut dyn FnMut(&Event)) -> Result<End> {
    let earlier = job.options.resume.then(|| Earlier::open(job, ranks)).transpose()?;
    match &earlier {
        Some(earlier @ Earlier { result: Some(end), .. }) => {
            return earlier.repeat_result(job, end.clone(), observer);
        }
        None if ranks.is_first() => Folder::check_unused(job.out)?,
        _ => {}
    }
    let inputs = Inputs::read(job, earlier.as_ref().map(|earlier| &earlier.record), ranks.size())?;
    agree_on_inputs(&inputs, ranks)?;
    let header = earlier.as_ref().and_then(|earlier| earlier.header.as_ref());
    let mut end = header.map(|header| header.progress.end(&inputs.settings)).unwrap_or_default();
    let is_first = ranks.is_first();
    if let Some(mut run) = load(job, inputs, earlier, ranks, observer)? {
        return run.train();
    }
    end.outcome = Outcome::Interrupted;
    if is_first {
        observer(&Event::End(end.clone()));
    }
    Ok(end)
}

/// `None` if the run was asked to stop while its data was scored.
fn load<'a>(
    job: &'a Job<'a>,
    inputs: Inputs,
    mut earlier: Option<Earlier>,
    ranks: &'a mut Ranks,
    observer: &'a mut dyn FnMut(&Event),
) -> Result<Option<Run<'a>>> {
    let Inputs { settings, model, .. } = &inputs;
    let limit = job.options.memory_limit;
    let spare_bytes =
        memory::check_training(&*job.device.inner, &model.stored, settings, ranks.size(), limit)?;
    let teacher = named_teacher(job, &inputs, earlier.as_ref())?;
    let qat = settings.qat.map(|_| calibrate(&inputs, earlier.as_ref(), ranks)).transpose()?;
    let folder = match &mut earlier {
        Some(earlier) => earlier.folder.take(),
        None => ranks.is_first().then(|| Folder::create(job.out)).transpose()?,
    };
    let trace = job.options.trace.as_deref().filter(|_| ranks.is_first());
    let trace = trace.map(|path| Trace::create(path, job.device)).transpose()?;

    let mut record = Record::new(job.origin(), settings.clone(), inputs.identity.clone());
    let mut notices = inputs.notices.clone();
    notices.extend(qat.as_ref().map(|qat| qat.report.clone()));
    if let Some(earlier) = &earlier {
        record.continue_from(&earlier.record);
        notices.extend(earlier.notices(job));
    }
    let mut scores = None;
    // The teacher comes and goes before the student loads, so that they never share memory.
    if settings.objective == Objective::Distill {
        let Some(all) = Scorer::new(job, &inputs, folder.as_ref(), &mut record, ranks, observer)
            .with_teacher(teacher, &mut notices)?
        else {
            return Ok(None);
        };
        scores = Some(all);
    }

    let (mut session, identity) = load_session(job, &inputs, qat.as_ref())?;
    (session.trace, session.tokenizer, session.spare_bytes) =
        (trace, model.tokenizer.clone(), spare_bytes);
    earlier.iter().try_for_each(|earlier| earlier.check_weights(job, &identity.weights))?;
    if record.identity.weights.is_empty() {
        record.identity.weights.clone_from(&identity.weights);
    }
    ranks.agree(&[("the model's weights".into(), record.identity.weights.clone())])?;
    // Until a checkpoint is restored, the model is its own reference.
    if let Some(hash) = &identity.scorer {
        let has_checkpoint = earlier.as_ref().is_some_and(|earlier| earlier.header.is_some());
        let all = Scorer::new(job, &inputs, folder.as_ref(), &mut record, ranks, observer)
            .with_reference(&mut *session.executable, hash, has_checkpoint)?;
        let Some(all) = all else { return Ok(None) };
        scores = Some(all);
    }
    let restore = |earlier: Earlier| earlier.restore(&identity, &mut session, ranks);
    let progress = earlier.map(restore).transpose()?.flatten();

    let saved = progress.as_ref().map(|progress| progress.step);
    Ok(Some(Run {
        output: folder.map(|folder| Output::open(folder, &record, saved, observer)).transpose()?,
        notices: first_notices(job, notices, saved.is_none(), ranks)?,
        start: start_event(job, &inputs, &record, &session, ranks.size()),
        sample_maker: SampleMaker::new(&inputs),
        meter: Meter::start(&job.device.kind().to_string()),
        progress: progress.unwrap_or_default(),
        split: inputs.split,
        job,
        session,
        ranks,
        saved,
        qat,
        scores,
    }))
}

/// The teacher of a new run, or one that a resume names in place of the run's own.
fn named_teacher(job: &Job, inputs: &Inputs, earlier: Option<&Earlier>) -> Result<Option<Teacher>> {
    let recorded = earlier.and_then(|earlier| earlier.record.origin.teacher.clone());
    if inputs.settings.objective == Objective::Distill
        && recorded.is_none()
        && job.options.teacher.is_none()
    {
        let rule = "--objective distill needs --teacher, a model with the same tokenizer";
        return Err(Error::options(rule));
    }
    let name = job.options.teacher.as_deref().filter(|_| job.origin().teacher != recorded);
    name.map(|name| Teacher::open(name, inputs, job)).transpose()
}

/// The int8 scales that a run with `--qat` starts from: saved ones, or else calibrated ones.
fn calibrate(inputs: &Inputs, earlier: Option<&Earlier>, ranks: &mut Ranks) -> Result<Qat> {
    let calibration = Calibration::from_rows(&inputs.split.train, inputs.settings.seq)?;
    let saved = earlier.and_then(|earlier| earlier.header.as_ref());
    Qat::start(&inputs.settings.trainee(&inputs.model.stored)?, calibration, saved, ranks)
}

/// Puts the model on the device. Also returns the inputs' identity, with the hashes of the weights.
fn load_session(job: &Job, inputs: &Inputs, qat: Option<&Qat>) -> Result<(Session, Identity)> {
    let settings = inputs.settings.clone();
    let model =
        settings.trainee(&inputs.model.stored)?.with_int8(qat.map(|qat| qat.scales.clone()));
    let program = model.program()?;
    let weights = model.weights(&program);
    let hashed = HashedWeights::new(&weights, &program);
    let executable = job.device.inner.load(&program, &settings.workload(), &hashed)?;
    let weights = hashed.finish(&program, settings.lora_rank.is_some());
    let scorer = settings.objective.has_reference().then(|| hashed.finish(&program, false));
    let identity = Identity { weights, scorer, ..inputs.identity.clone() };
    Ok((Session::new(settings, model, program, executable), identity))
}

/// The notices that a run starts with. Rank 0 has those that hold for all ranks, and any other rank
/// has one only if its device differs.
fn first_notices(
    job: &Job,
    common: Vec<String>,
    is_new: bool,
    ranks: &mut Ranks,
) -> Result<Vec<String>> {
    let mine = job.device.kind().to_string();
    let first = &ranks.gather(&mine)?[0];
    Ok(match ranks.is_first() {
        true if is_new => [job.model.notices(), common].concat(),
        true => common,
        false if mine == *first => Vec::new(),
        false => vec![format!("It trains on {mine}, not on {first}.")],
    })
}

/// Compares all but the weights, which wait until a device has read them. The config and the data
/// come first, as they decide some settings.
fn agree_on_inputs(inputs: &Inputs, ranks: &mut Ranks) -> Result<()> {
    let config = xxhash_rust::xxh3::xxh3_64(inputs.identity.config.to_string().as_bytes());
    ranks.agree(&[
        ("the model's config".into(), format!("{config:016x}")),
        ("the data".into(), inputs.identity.data.clone()),
    ])?;
    ranks.agree(&inputs.settings.shared_by_ranks())
}

fn start_event(
    job: &Job,
    inputs: &Inputs,
    record: &Record,
    session: &Session,
    ranks: usize,
) -> Start {
    let Session { settings, program, .. } = session;
    let mut start = Start::default();
    start.step = session.steps;
    start.total_steps = settings.steps;
    start.model = job.model.name.clone();
    for param in &program.params {
        start.parameters += param.elements() as u64;
        start.trained_parameters += param.elements() as u64 * u64::from(param.trainable);
    }
    start.device = job.device.kind().to_string();
    start.simulated = job.device.is_simulated();
    start.ranks = ranks;
    start.placement = session.placement();
    start.data = Some(inputs.summary.clone());
    start.settings = settings.by_name();
    start.settings.insert("data".into(), job.data.display().to_string().into());
    start
        .settings
        .extend(job.origin().precision.map(|precision| ("precision".into(), precision.into())));
    start
        .settings
        .extend(record.origin.teacher.clone().map(|name| ("teacher".into(), name.into())));
    start.settings.insert("threads".into(), job.threads.into());
    start
}
