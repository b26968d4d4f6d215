//! A model on a device, which Python trains step by step.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anetrain::Prompter;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::model::{Asked, generations_as_json, locked, prompts_in};
use crate::options::{self, parse};
use crate::packing::{Example, Packed, pack};
use crate::worker::{self, Caller, OnInterrupt};
use crate::{exception, raised};

#[pyclass(frozen, module = "anetrain._native")]
pub struct Session {
    state: Arc<Mutex<State>>,
    /// An error if the model has no tokenizer, which examples of token ids do not need.
    prompter: anetrain::Result<Arc<Prompter>>,
    shape: (usize, usize),
    threads: Option<usize>,
}

struct State {
    session: anetrain::Session,
    /// Whether the device still has the activations of these batches, which it can for one.
    forwarded: Option<Arc<Vec<Packed>>>,
}

/// Examples that are ready for the device.
#[pyclass(frozen, module = "anetrain._native")]
pub struct Batches(Arc<Vec<Packed>>);

#[pymethods]
impl Batches {
    /// The number of tokens in each answer.
    fn lengths(&self) -> Vec<usize> {
        self.0.iter().flat_map(|packed| &packed.answers).map(|places| places.len()).collect()
    }
}

impl Session {
    pub fn new(session: anetrain::Session, model: anetrain::Model, threads: Option<usize>) -> Self {
        let (prompter, shape) = (model.prompter().map(Arc::new), session.shape());
        Self {
            state: Arc::new(Mutex::new(State { session, forwarded: None })),
            prompter,
            shape,
            threads,
        }
    }

    fn with_state<T: Send + 'static>(
        &self,
        listener: &Bound<'_, PyAny>,
        work: impl FnOnce(&mut State, &Caller<'_>) -> anetrain::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let state = self.state.clone();
        worker::run(listener, self.threads, OnInterrupt::Wait, move |caller| {
            let mut state = locked(&state);
            let result = work(&mut state, caller);
            caller.notify(state.session.take_notices());
            result
        })
    }

    fn example(&self, (prompt, answer): (Value, Value)) -> PyResult<Example> {
        let prompter = || self.prompter.clone().map_err(raised);
        let prompt = match Asked::new(prompt) {
            Asked::Ids(ids) => ids.into(),
            other => other.prompt(&*prompter()?).map_err(raised)?,
        };
        let answer = match Asked::new(answer) {
            Asked::Text(text) => prompter()?.answer(&prompt, &text).map_err(raised)?,
            Asked::Ids(ids) => ids,
            Asked::Chat(_) => {
                return Err(exception("Data", "an answer must be a text or a list of token ids"));
            }
        };
        Ok(Example { prompt: prompt.ids().into(), answer })
    }
}

#[pymethods]
impl Session {
    /// `examples` is a JSON list of prompts, each with its answer.
    fn pack(&self, py: Python<'_>, examples: &str) -> PyResult<Batches> {
        py.detach(|| {
            let given: Vec<_> = serde_json::from_str(examples)
                .map_err(|cause| exception("Data", &format!("in the examples: {cause}")))?;
            let examples =
                given.into_iter().map(|it| self.example(it)).collect::<PyResult<Vec<_>>>()?;
            Ok(Batches(Arc::new(
                pack(&examples, self.shape).map_err(|cause| exception("Data", &cause))?,
            )))
        })
    }

    /// The log-probability of each token of each answer. With `keeps`, a backward pass is to follow.
    fn score(
        &self,
        batches: &Batches,
        keeps: bool,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<Vec<f64>>> {
        let batches = batches.0.clone();
        self.with_state(listener, move |State { session, forwarded }, caller| {
            let (keeps, mut all) = (keeps && batches.len() == 1, Vec::new());
            *forwarded = None;
            for Packed { batch, answers } in batches.iter().take_while(|_| !caller.is_stopped()) {
                let scores = if keeps { session.forward(batch)? } else { session.score(batch)? };
                all.extend(answers.iter().map(|places| scores[places.clone()].to_vec()));
                *forwarded = keeps.then(|| batches.clone());
            }
            Ok(all)
        })
    }

    /// `weights` has one for each token of each answer. Batches whose activations are gone go forward again.
    fn backward(
        &self,
        batches: &Batches,
        weights: Vec<f32>,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let batches = batches.0.clone();
        self.with_state(listener, move |State { session, forwarded }, _| {
            let is_kept = forwarded.take().is_some_and(|kept| Arc::ptr_eq(&kept, &batches));
            let mut weights = weights.into_iter();
            for Packed { batch, answers } in batches.iter() {
                let mut placed = vec![0.0; batch.tokens.len()];
                answers
                    .iter()
                    .cloned()
                    .flatten()
                    .zip(&mut weights)
                    .for_each(|(place, weight)| placed[place] = weight);
                if !is_kept {
                    session.forward(batch)?;
                }
                session.backward(&placed)?;
            }
            Ok(())
        })
    }

    fn step(&self, listener: &Bound<'_, PyAny>) -> PyResult<String> {
        self.with_state(listener, |state, _| {
            state.forwarded = None;
            Ok(json!(anetrain::events::Event::Step(state.session.step()?)).to_string())
        })
    }

    fn sample(
        &self,
        prompts: &str,
        keywords: &str,
        listener: &Bound<'_, PyAny>,
    ) -> PyResult<String> {
        let sampling: options::Sample = parse("sample", keywords)?;
        let (prompts, prompter) = (prompts_in(prompts)?, self.prompter.clone().map_err(raised)?);
        self.with_state(listener, move |state, caller| {
            let prompts = prompts
                .into_iter()
                .map(|it| it.prompt(&prompter))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(generations_as_json(
                &prompts,
                &state.session.sample(&prompts, &sampling.options(caller))?,
                caller,
            ))
        })
    }

    fn save(&self, out: PathBuf, listener: &Bound<'_, PyAny>) -> PyResult<()> {
        self.with_state(listener, move |state, _| state.session.save(out))
    }
}
