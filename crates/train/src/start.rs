//! All that comes before a run's first step: taking the folder, and loading the model.
//!
//! Cheap checks come first, and nothing is recorded in a new folder until the model has loaded.

use std::path::Path;

use anetrain_events::{End, Event, Start};
use anetrain_ir::{Device, Executable, Program};
use anetrain_power::Meter;

use crate::checkpoint::Header;
use crate::folder::Folder;
use crate::inputs::Inputs;
use crate::int8::{Calibration, Qat};
use crate::record::{HashedWeights, Record};
use crate::resume::Earlier;
use crate::run::{Output, Run, placement};
use crate::sample::SampleMaker;
use crate::trace::Trace;
use crate::{Optimizer, Origin, Ranks, Result, Settings, Subject, TrainOptions, memory};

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

/// Trains, and tells `observer` each event; on rank 0 alone if there are several.
pub fn train<'a>(
    job: &'a Job<'a>,
    ranks: &'a mut dyn Ranks,
    observer: &'a mut dyn FnMut(&Event),
) -> Result<End> {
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
    load(job, inputs, earlier, ranks, observer)?.train()
}

fn load<'a>(
    job: &'a Job<'a>,
    mut inputs: Inputs,
    mut earlier: Option<Earlier>,
    ranks: &'a mut dyn Ranks,
    observer: &'a mut dyn FnMut(&Event),
) -> Result<Run<'a>> {
    let device = job.device.name();
    let spare_bytes = check_memory(job, &inputs, ranks.size())?;
    let qat = calibrate(&mut inputs, earlier.as_ref(), ranks)?;
    let folder = match &mut earlier {
        Some(earlier) => earlier.folder.take(),
        None => ranks.is_first().then(|| Folder::create(job.out)).transpose()?,
    };
    let trace = job.options.trace.as_deref().filter(|_| ranks.is_first());
    let trace = trace.map(|path| Trace::create(path, &device, job.simulated)).transpose()?;

    let mut origin = job.origin.clone();
    origin.valid =
        origin.valid.or(earlier.as_ref().and_then(|run| run.record.origin.valid.clone()));

    let mut executable = load_model(job, &mut inputs)?;
    let progress = match earlier {
        Some(earlier) => earlier.restore(job, &mut inputs, &mut *executable, ranks)?,
        None => None,
    };
    let Inputs {
        settings,
        model,
        tokenizer,
        program,
        split,
        summary,
        prompt,
        identity,
        notices,
        ..
    } = inputs;
    ranks.agree(&[("the model's weights".into(), identity.weights.clone())])?;

    let record = Record::new(origin, settings.clone(), identity);
    let saved = progress.as_ref().map(|progress| progress.step);
    let output = folder.map(|folder| Output::open(folder, &record, saved, observer)).transpose()?;
    let mut start = start_event(job, &settings, &program, ranks.size());
    (start.step, start.placement) = (saved.unwrap_or(0), placement(&*executable));
    start.data = Some(summary);
    let moments = settings.optimizer == Optimizer::AdamW;
    let mut header = Header::new(&program, moments, device.clone(), job.threads);
    header.progress = progress.unwrap_or_default();
    Ok(Run {
        notices: first_notices(job, notices, saved.is_none(), ranks)?,
        sample_maker: SampleMaker::new(job.host, tokenizer, &settings, prompt, spare_bytes),
        meter: Meter::start(&device),
        stop: &job.options.stop,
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
        trace,
        start,
    })
}

/// Fails unless the run fits, and returns the bytes that it leaves free.
fn check_memory(job: &Job, inputs: &Inputs, ranks: usize) -> Result<u64> {
    let limit = job.options.memory_limit.unwrap_or_else(memory::available);
    let model = &inputs.base;
    Ok(limit - memory::check_training(job.device, model, &inputs.settings, ranks, limit)?)
}

/// With `--qat`, replaces the model's stand-in scales with calibrated or saved ones.
fn calibrate(
    inputs: &mut Inputs,
    earlier: Option<&Earlier>,
    ranks: &mut dyn Ranks,
) -> Result<Option<Qat>> {
    if inputs.settings.qat.is_none() {
        return Ok(None);
    }
    let calibration = Calibration::from_rows(&inputs.split.train, inputs.settings.seq)?;
    let saved = earlier.and_then(|earlier| earlier.header.as_ref());
    let qat = Qat::start(&inputs.model, calibration, saved, ranks)?;
    inputs.model = inputs.model.clone().with_int8(Some(qat.scales.clone()));
    inputs.program = inputs.model.program()?;
    inputs.notices.push(qat.report.clone());
    Ok(Some(qat))
}

/// Puts the model on the device, and completes the run's identity with the hash of its weights.
fn load_model(job: &Job, inputs: &mut Inputs) -> Result<Box<dyn Executable>> {
    let Inputs { settings, model, program, identity, .. } = inputs;
    let weights = model.weights(program);
    let weights = HashedWeights::new(&weights, program);
    let executable = job.device.load(program, &settings.workload(), &weights)?;
    identity.weights = weights.finish(program, settings.lora_rank.is_some());
    Ok(executable)
}

/// Rank 0 tells what all ranks have in common, and each other rank only how it differs.
fn first_notices(
    job: &Job,
    common: Vec<String>,
    is_new: bool,
    ranks: &mut dyn Ranks,
) -> Result<Vec<String>> {
    let mine = job.device.name();
    let first = &ranks.gather(&mine)?[0];
    Ok(match ranks.is_first() {
        true if is_new => [job.subject.notices(), common].concat(),
        true => common,
        false if mine == *first => Vec::new(),
        false => vec![format!("It trains on {mine}, not on {first}.")],
    })
}

/// Compares all but the weights, which wait until a device has read them. The config and the data
/// come first, as they decide some settings.
fn agree_on_inputs(inputs: &Inputs, ranks: &mut dyn Ranks) -> Result<()> {
    let config = xxhash_rust::xxh3::xxh3_64(inputs.identity.config.to_string().as_bytes());
    ranks.agree(&[
        ("the model's config".into(), format!("{config:016x}")),
        ("the data".into(), inputs.identity.data.clone()),
    ])?;
    ranks.agree_on_settings(&inputs.settings)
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
