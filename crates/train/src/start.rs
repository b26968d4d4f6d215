//! All that comes before a run's first step: taking the folder, loading, and resuming.
//!
//! Cheap checks come first, and nothing is recorded in a new folder until the model has loaded.

use std::fs::File;
use std::path::Path;

use anetrain_events::{End, Event, Start};
use anetrain_ir::{Device, Program};
use anetrain_power::Meter;

use crate::checkpoint::{self, Checkpoint, Header, Progress};
use crate::folder::Folder;
use crate::inputs::{Inputs, check_finished, model_changed};
use crate::int8::{Calibration, Qat};
use crate::record::{HashedWeights, Identity, Record};
use crate::run::{Output, Run, placement};
use crate::sample::Sampler;
use crate::trace::Trace;
use crate::{Error, Optimizer, Origin, Ranks, Result, Settings, Subject, TrainOptions, memory};

const FINISHED: &str =
    "This run has already finished. To train on, give more --steps and --accept-changes.";

/// Everything that a run is given.
pub struct Job<'a> {
    /// The model to start from.
    pub subject: &'a Subject,
    /// Where it trains.
    pub device: &'a dyn Device,
    /// Whether that is the simulator.
    pub simulated: bool,
    /// Generates samples when `device` has no decoder for a model that it is training.
    pub host: &'a dyn Device,
    /// The threads of both.
    pub threads: usize,
    /// The data.
    pub data: &'a Path,
    /// The run folder.
    pub out: &'a Path,
    /// The settings that the user gave.
    pub options: &'a TrainOptions,
    /// How a resume finds the inputs again.
    pub origin: Origin,
}

/// What a resume finds. Rank 0 alone has the files.
struct Earlier {
    record: Record,
    header: Option<Header>,
    checkpoint: Option<Checkpoint<File>>,
}

/// Trains, and tells `observer` each event; on rank 0 alone if there are several.
pub fn train<'a>(
    job: &'a Job<'a>,
    ranks: &'a mut dyn Ranks,
    observer: &'a mut dyn FnMut(&Event),
) -> Result<End> {
    let (mut folder, mut earlier, mut changes) = (None, None, Vec::new());
    if job.options.resume {
        let mut record = Record::read_shared(job.out, ranks)?;
        let rows = record.identity.training_rows;
        (record.settings, changes) = record.settings.resumed(job.options, rows, ranks.size())?;
        folder = ranks.is_first().then(|| Folder::open(job.out)).transpose()?;
        let checkpoint = folder.as_ref().map(Folder::read_checkpoint).transpose()?.flatten();
        let header = ranks.broadcast_value(checkpoint.as_ref().map(|file| file.header.clone()))?;
        let progress = header.as_ref().map(|header| &header.progress);
        if let Some(progress) = progress.filter(|progress| progress.step >= record.settings.steps) {
            check_finished(job, &record)?;
            return already_finished(progress, &record.settings, folder, observer);
        }
        earlier = Some(Earlier { record, header, checkpoint });
    } else if ranks.is_first() {
        Folder::check_unused(job.out)?;
    }

    let inputs = Inputs::read(job, earlier.as_ref().map(|earlier| &earlier.record), ranks.size())?;
    let mut run = load(job, inputs, earlier, folder, ranks, observer)?;
    run.notices.extend(changes.into_iter().map(|change| format!("{change}.")));
    run.train()
}

fn already_finished(
    progress: &Progress,
    settings: &Settings,
    folder: Option<Folder>,
    observer: &mut dyn FnMut(&Event),
) -> Result<End> {
    let mut end = progress.end();
    let Some(folder) = folder else { return Ok(end) };
    end.path = Some(folder.latest(settings).display().to_string());
    let event = Event::End(end.clone());
    // A kill may have come between the last save and the last event.
    if !matches!(folder.rewind_events(Some(progress.step))?, Some(Event::End(_))) {
        let written = folder.open_events()?.write(&event);
        written.map_err(|cause| Error::writing(&folder.join(anetrain_events::FILE_NAME), cause))?;
    }
    observer(&Event::Notice(anetrain_events::Notice::new(FINISHED)));
    observer(&event);
    Ok(end)
}

fn load<'a>(
    job: &'a Job<'a>,
    inputs: Inputs,
    earlier: Option<Earlier>,
    mut folder: Option<Folder>,
    ranks: &'a mut dyn Ranks,
    observer: &'a mut dyn FnMut(&Event),
) -> Result<Run<'a>> {
    let Inputs { settings, mut model, mut program, split, prompt, mut identity, mut notices } =
        inputs;
    let limit = job.options.memory_limit.unwrap_or_else(memory::available);
    // Summing across ranks keeps one more copy of the gradients.
    let summed = program.params.iter().filter(|param| param.trainable && ranks.size() > 1);
    let limit = limit.saturating_sub(summed.map(|param| 4 * param.elements() as u64).sum());
    let needed = memory::check_training(job.device, &job.subject.model, &settings, limit)?;
    let qat = settings.qat.map(|_| {
        let saved = earlier.as_ref().and_then(|earlier| earlier.header.as_ref());
        Qat::start(&model, Calibration::from_rows(&split.train, settings.seq)?, saved, ranks)
    });
    let qat = qat.transpose()?;
    if let Some(qat) = &qat {
        model = model.with_int8(Some(qat.scales.clone()));
        program = model.program()?;
        notices.push(qat.report.clone());
    }
    if ranks.is_first() && folder.is_none() {
        folder = Some(Folder::create(job.out)?);
    }
    let trace = job.options.trace.as_deref().filter(|_| ranks.is_first());
    let trace = trace.map(|path| Trace::create(path, &job.device.name(), job.simulated));
    let trace = trace.transpose()?;

    let (mut executable, hash) = {
        let weights = model.weights(&program);
        let weights = HashedWeights::new(&weights, &program);
        let executable = job.device.load(&program, &settings.workload(), &weights)?;
        (executable, weights.finish(&program, settings.lora_rank.is_some()))
    };
    identity.weights = hash;
    let mut progress = None;
    if let Some(earlier) = earlier {
        earlier.check_weights(job, &identity.weights)?;
        let Earlier { record, header, checkpoint } = earlier;
        identity = record.identity;
        notices.extend(resume_notice(job, header.as_ref()));
        if let Some(header) = header {
            checkpoint::restore(&header, checkpoint, &program, &mut *executable, ranks)?;
            progress = Some(header.progress);
        }
    }
    ranks.agree(&facts(&settings, &identity))?;

    let record = Record::new(job.origin.clone(), settings.clone(), identity);
    let saved = progress.as_ref().map(|progress| progress.step);
    let output = folder.map(|folder| Output::open(folder, &record, saved, observer)).transpose()?;
    if progress.is_none() {
        notices.splice(0..0, job.subject.notices());
    }
    let devices = ranks.gather(&job.device.name())?;
    if !ranks.is_first() {
        // Rank 0 tells what all ranks have in common.
        notices.clear();
        let (mine, first) = (job.device.name(), &devices[0]);
        notices.extend((mine != *first).then(|| format!("It trains on {mine}, not on {first}.")));
    }
    let mut start = start_event(job, &settings, &program, ranks.size());
    (start.step, start.placement) = (saved.unwrap_or(0), placement(&*executable));
    let moments = settings.optimizer == Optimizer::AdamW;
    let mut header = Header::new(&program, moments, job.device.name(), job.threads);
    header.progress = progress.unwrap_or_default();
    let sampler = Sampler::new(job, &settings, prompt, limit - needed);
    let stop = &job.options.stop;
    Ok(Run {
        settings,
        model,
        program,
        executable,
        split,
        ranks,
        output,
        header,
        saved,
        qat,
        sampler,
        trace,
        stop,
        start,
        notices,
        meter: Meter::start(&job.device.name()),
    })
}

impl Earlier {
    /// A checkpoint of full training replaces every weight, so those of the source may have
    /// changed. Another source is still checked, unless it is the run's own.
    fn check_weights(&self, job: &Job, hash: &str) -> Result<()> {
        let (record, model) = (&self.record, &job.origin.model);
        let is_own = job.out.canonicalize().is_ok_and(|out| Path::new(model).starts_with(out));
        let is_other = *model != record.origin.model && !is_own;
        let matters = record.settings.lora_rank.is_some() || self.header.is_none() || is_other;
        if matters && record.identity.weights != hash {
            return Err(model_changed(job, "weights"));
        }
        Ok(())
    }
}

fn resume_notice(job: &Job, header: Option<&Header>) -> Option<String> {
    let Some(Header { device, threads, .. }) = header else {
        return Some("The run stopped before its first save, so it starts again.".into());
    };
    let (now, threads_now) = (job.device.name(), job.threads);
    (now != *device || threads_now != *threads).then(|| {
        format!(
            "The run was saved on {device} with --threads {threads} and continues on {now} with \
             --threads {threads_now}, so rounding may differ from an unbroken run."
        )
    })
}

/// What all ranks must have in common.
fn facts(settings: &Settings, identity: &Identity) -> Vec<(String, String)> {
    let config = xxhash_rust::xxh3::xxh3_64(identity.config.to_string().as_bytes());
    let mut facts = vec![
        ("the version of anetrain".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        ("the model's config".into(), format!("{config:016x}")),
        ("the model's weights".into(), identity.weights.clone()),
        ("the data".into(), identity.data.clone()),
    ];
    let settings = serde_json::json!(settings);
    for (name, value) in settings.as_object().into_iter().flatten() {
        facts.push((format!("--{}", name.replace('_', "-")), value.to_string()));
    }
    facts
}

fn start_event(job: &Job, settings: &Settings, program: &Program, ranks: usize) -> Start {
    let mut start = Start::default();
    start.total_steps = settings.steps;
    start.model = job.subject.name.clone();
    for param in &program.params {
        start.parameters += param.elements() as u64;
        start.trained_parameters += param.elements() as u64 * u64::from(param.trainable);
    }
    (start.device, start.simulated, start.ranks) = (job.device.name(), job.simulated, ranks);
    start.settings = settings.by_name();
    start.settings.insert("data".into(), job.data.display().to_string().into());
    start.settings.insert("threads".into(), job.threads.into());
    start
}
