//! A model, and what the commands do with one.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anetrain::cli::options::DeviceArgs;
use anetrain::events::{Event, Notice};
use anetrain::{
    AnswerOptions, Answering, Device, DeviceKind, DeviceOptions, Generation, Generator,
    LoadOptions, Prompt, Prompter, Ranks, SavedRun,
};
use anetrain_views::TensorBoard;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::options::{self, parse};
use crate::session::Session;
use crate::worker::{self, Caller, OnInterrupt};
use crate::{exception, raised};

#[pyclass(frozen, module = "anetrain._native")]
pub struct Model {
    opened: Opened,
    /// The model as `generate` last loaded it. Any other work unloads it, to have its memory.
    loaded: Arc<Mutex<Option<Loaded>>>,
}

#[derive(Clone)]
struct Opened {
    name: PathBuf,
    options: LoadOptions,
    model: anetrain::Model,
}

struct Loaded {
    /// The options that it was loaded with.
    key: String,
    generator: Generator<'static>,
    prompter: Prompter,
}

impl Opened {
    /// The seed of a call also decides random weights, as it does in a command.
    fn seeded(mut self, seed: Option<u64>) -> anetrain::Result<anetrain::Model> {
        match seed.filter(|&seed| seed != self.options.seed) {
            Some(seed) => self.options.seed = seed,
            None => return Ok(self.model),
        }
        anetrain::Model::load_with(&self.name, &self.options)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(name: PathBuf, keywords: &str, listener: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options::Load { tokenizer, seed } = parse("Model", keywords)?;
        let mut options = LoadOptions::default();
        (options.tokenizer, options.seed) = (tokenizer, seed.unwrap_or(0));
        let opened = worker::run(listener, None, OnInterrupt::Leave, move |caller| {
            let model = anetrain::Model::load_with(&name, &options)?;
            caller.notify(model.notices());
            Ok(Opened { name, options, model })
        })?;
        Ok(Self { opened, loaded: Arc::default() })
    }

    fn encode(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        py.detach(|| self.opened.model.encode(text)).map_err(raised)
    }

    fn decode(&self, ids: Vec<u32>) -> PyResult<String> {
        Ok(self.opened.model.prompter().map_err(raised)?.decode(&ids))
    }

    /// With no `data`, it is that of the run which is resumed.
    fn train(
        &self,
        data: Option<PathBuf>,
        out: PathBuf,
        keywords: &str,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let options::Train { resume, accept_changes, training, common } = parse("train", keywords)?;
        let saved = resume
            .then(|| SavedRun::open(&out, &mut Ranks::alone()))
            .transpose()
            .map_err(raised)?;
        let data = data.or_else(|| Some(saved.as_ref()?.data().into()));
        let data =
            data.ok_or_else(|| exception("Options", "give the data to train on, or resume=True"))?;
        let threads = common.threads.or_else(|| saved.as_ref()?.threads());
        let opened = self.unloaded();
        worker::run(listener, threads, OnInterrupt::Wait, move |caller| {
            let own_seed = Some(opened.options.seed).filter(|&seed| seed != 0);
            let mut options = training.options(common.seed.or(own_seed));
            (options.resume, options.accept_changes, options.stop) =
                (resume, accept_changes, caller.stop.clone());
            let (kind, mut device_options) =
                training.device(saved.as_ref().map(SavedRun::device).transpose()?);
            device_options.report_dir = Some(out.join("refused"));
            let model = match &saved {
                // The model may have been opened from the run itself.
                Some(saved) if opened.name.canonicalize().ok() == out.canonicalize().ok() => {
                    saved.model(None, None)?
                }
                Some(saved) => {
                    saved.model(Some(&opened.name), opened.options.tokenizer.as_deref())?
                }
                None => opened.seeded(common.seed)?,
            };
            let (device, mut tensorboard) =
                (open(kind, &device_options, caller)?, TensorBoard::new(&out));
            let tell = |event: &Event| {
                caller.report(json!(event));
                if let Err(error) = tensorboard.write(event) {
                    caller.report(json!(Event::Notice(Notice::new(format!(
                        "TensorBoard's file stops here ({error})"
                    )))));
                }
            };
            model.train(&device, data, &out, &options, tell).map(drop)
        })
    }

    fn evaluate(
        &self,
        data: PathBuf,
        keywords: &str,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<String> {
        let options::Evaluate { generate, options, base, device, common } =
            parse("evaluate", keywords)?;
        let opened = self.unloaded();
        worker::run(listener, common.threads, OnInterrupt::Leave, move |caller| {
            let model = opened.seeded(common.seed)?.with_base_dtype(base.base_dtype)?;
            let kind = if generate {
                kind_to_generate(&device, &model, caller)?
            } else {
                device.device.unwrap_or_default()
            };
            let (device, mut advance) =
                (open(kind, &device.options(), caller)?, |done, total| caller.advance(done, total));
            let matches = generate
                .then(|| model.exact_match_with_progress(&device, &data, &options, &mut advance))
                .transpose()?;
            let score = model.evaluate_with_progress(&device, &data, &options, &mut advance)?;
            caller.notify(score.notices.iter().chain(matches.iter().flat_map(|it| &it.notices)));
            Ok(anetrain::cli::score_as_json(&score, matches.as_ref(), &device).to_string())
        })
    }

    /// Each of the JSON `prompts` is a text, a chat or token ids. With `reports_text`, the listener hears each piece.
    fn generate(
        &self,
        prompts: &str,
        reports_text: bool,
        keywords: &str,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<String> {
        let options::Generate { sampling, reading, text_field, base, device, threads } =
            parse("generate", keywords)?;
        if [&reading.prompt_field, &reading.split, &reading.subset, &text_field]
            .iter()
            .any(|it| it.is_some())
        {
            return Err(exception("Options", "the options for fields and splits need data="));
        }
        let (prompts, model, slot) =
            (prompts_in(prompts)?, self.opened.model.clone(), self.loaded.clone());
        worker::run(listener, threads, OnInterrupt::Leave, move |caller| {
            let options = sampling.options(caller);
            let key = format!(
                "{:?}",
                (&reading.chat_template, &reading.chat_template_kwargs, &base, &device, threads)
            );
            // It is out of its place while it is in use, so another thread that generates loads its own.
            let kept = locked(&slot).take().filter(|loaded| loaded.key == key);
            let load = || -> anetrain::Result<Loaded> {
                let model = model.with_base_dtype(base.base_dtype)?.with_chat_template(&reading)?;
                let device = lasting_device(
                    kind_to_generate(&device, &model, caller)?,
                    &device.options(),
                    caller,
                )?;
                Ok(Loaded {
                    key,
                    prompter: model.prompter()?,
                    generator: model.generator(device, &options)?,
                })
            };
            let mut loaded = kept.map_or_else(load, Ok)?;
            let prompts = prompts
                .into_iter()
                .map(|it| it.prompt(&loaded.prompter))
                .collect::<Result<Vec<_>, _>>()?;
            let all = loaded.generator.continue_all(&prompts, &options, |index, text| {
                if reports_text {
                    caller.report(json!({ "event": "text", "index": index, "text": text }));
                }
            })?;
            *locked(&slot) = Some(loaded);
            Ok(generations_as_json(&prompts, &all, caller))
        })
    }

    /// The answer to each row of `data`, or null for a row that is skipped.
    fn answer(
        &self,
        data: PathBuf,
        keywords: &str,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<String> {
        let options::Generate { sampling, reading, text_field, base, device, threads } =
            parse("generate", keywords)?;
        let model = self.unloaded().model;
        worker::run(listener, threads, OnInterrupt::Leave, move |caller| {
            let model = model.with_base_dtype(base.base_dtype)?;
            let device =
                open(kind_to_generate(&device, &model, caller)?, &device.options(), caller)?;
            let mut options = AnswerOptions::default();
            (options.data, options.text_field, options.generate) =
                (reading, text_field, sampling.options(caller));
            let (mut all, mut done, mut total) = (Vec::new(), 0, 0);
            model.answer(&device, data, &options, |event| match event {
                Answering::Start { rows, notices, .. } => {
                    total = rows;
                    caller.notify(notices);
                }
                Answering::Answer(answer) => {
                    let mut row = generation_as_json(&answer.generation, caller);
                    row["expected"] = json!(answer.expected);
                    all.push(row);
                    done += 1;
                    caller.advance(done, total);
                }
                Answering::Skipped { .. } => all.push(Value::Null),
                _ => {}
            })?;
            Ok(Value::from(all).to_string())
        })
    }

    fn export(&self, out: PathBuf, keywords: &str, listener: &Bound<'_, PyAny>) -> PyResult<()> {
        let options::Export { format, options, base, common } = parse("export", keywords)?;
        let opened = self.unloaded();
        worker::run(listener, common.threads, OnInterrupt::Wait, move |caller| {
            let model = opened.seeded(common.seed)?.with_base_dtype(base.base_dtype)?;
            model.export(format, out, &options).map(|notices| caller.notify(notices))
        })
    }

    fn session(&self, keywords: &str, listener: &Bound<'_, PyAny>) -> PyResult<Session> {
        let options::Train { resume, training, common, .. } = parse("session", keywords)?;
        let opened = self.unloaded();
        worker::run(listener, common.threads, OnInterrupt::Leave, move |caller| {
            let mut options = training.options(common.seed.or(Some(opened.options.seed)));
            options.resume = resume;
            let model = opened.seeded(common.seed)?.with_chat_template(&options.data)?;
            let (kind, device_options) = training.device(None);
            let session = model.session(&open(kind, &device_options, caller)?, &options)?;
            Ok(Session::new(session, model, common.threads))
        })
    }
}

impl Model {
    fn unloaded(&self) -> Opened {
        locked(&self.loaded).take();
        self.opened.clone()
    }
}

/// A panic has reached Python by then, and leaves nothing here half done that a later call relies on.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open(
    kind: DeviceKind,
    options: &DeviceOptions,
    caller: &Caller<'_>,
) -> anetrain::Result<Device> {
    // A notice about the machine would otherwise come again with every call.
    static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let device = Device::with_options(kind, options)?;
    caller.notify(device.notice().filter(|&notice| locked(&TOLD).insert(notice.into())));
    Ok(device)
}

/// A generator borrows its device. One is kept for each set of options, and holds no weights itself.
fn lasting_device(
    kind: DeviceKind,
    options: &DeviceOptions,
    caller: &Caller<'_>,
) -> anetrain::Result<&'static Device> {
    static DEVICES: Mutex<Vec<(String, &Device)>> = Mutex::new(Vec::new());
    let key = format!("{:?}", (kind, options, rayon::current_num_threads()));
    if let Some((_, device)) = locked(&DEVICES).iter().find(|(other, _)| *other == key) {
        return Ok(device);
    }
    let device = Box::leak(Box::new(open(kind, options, caller)?));
    locked(&DEVICES).push((key, device));
    Ok(device)
}

fn kind_to_generate(
    device: &DeviceArgs,
    model: &anetrain::Model,
    caller: &Caller<'_>,
) -> anetrain::Result<DeviceKind> {
    let (kind, notice) = device.kind_to_generate(model)?;
    caller.notify(notice);
    Ok(kind)
}

/// A prompt as Python gives it.
pub enum Asked {
    Text(String),
    Ids(Vec<u32>),
    Chat(Value),
}

impl Asked {
    pub fn new(value: Value) -> Self {
        match value {
            Value::String(text) => Self::Text(text),
            other => serde_json::from_value(other.clone()).map_or(Self::Chat(other), Self::Ids),
        }
    }

    pub fn prompt(self, prompter: &Prompter) -> anetrain::Result<Prompt> {
        match self {
            Self::Text(text) => prompter.text(&text),
            Self::Ids(ids) => Ok(ids.into()),
            Self::Chat(messages) => prompter.chat(messages),
        }
    }
}

pub fn prompts_in(json: &str) -> PyResult<Vec<Asked>> {
    let all: Vec<Value> = serde_json::from_str(json)
        .map_err(|cause| exception("Data", &format!("in the prompts: {cause}")))?;
    Ok(all.into_iter().map(Asked::new).collect())
}

pub fn generations_as_json(prompts: &[Prompt], all: &[Generation], caller: &Caller<'_>) -> String {
    let with_prompt = |(prompt, generation): (&Prompt, _)| {
        let mut json = generation_as_json(generation, caller);
        json["prompt_ids"] = prompt.ids().into();
        json
    };
    prompts.iter().zip(all).map(with_prompt).collect::<Value>().to_string()
}

fn generation_as_json(generation: &Generation, caller: &Caller<'_>) -> Value {
    let Generation { text, token_ids, finish, prompt_tokens, notices, .. } = generation;
    caller.notify(notices);
    json!({ "text": text, "token_ids": token_ids, "finish": finish, "prompt_tokens": prompt_tokens })
}
