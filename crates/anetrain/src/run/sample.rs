//! The text that a run generates at each evaluation.

use anetrain_events::Sample;

use super::inputs::Inputs;
use crate::{GenerateOptions, Prompt, Result, Session};

/// Continues one prompt from one seed, so that samples differ only as the model does.
pub(crate) struct SampleMaker {
    prompt: Prompt,
    /// The prompt's text, without a start token.
    shown: String,
    options: GenerateOptions,
}

impl SampleMaker {
    /// `None` if there is no tokenizer, or no sample is wanted.
    pub fn new(inputs: &Inputs) -> Option<Self> {
        let Inputs { settings, model, prompt, .. } = inputs;
        let tokenizer = model.tokenizer.as_ref()?;
        let shown = tokenizer.decode(prompt.strip_prefix(tokenizer.around()[0]).unwrap_or(prompt));
        let (max_tokens, seed) = (settings.sample_tokens, settings.seed);
        let options = GenerateOptions { max_tokens, seed, ..Default::default() };
        let wanted = max_tokens > 0 && !prompt.is_empty();
        wanted.then(|| Self { prompt: prompt.clone().into(), shown, options })
    }

    pub fn sample(&self, session: &mut Session) -> Result<Sample> {
        let Self { prompt, shown, options } = self;
        let context = prompt.ids().len() + options.max_tokens;
        let mut sample = Sample::default();
        (sample.step, sample.prompt) = (session.steps, shown.clone());
        sample.text =
            session.sample_within(context, std::slice::from_ref(prompt), options)?.remove(0).text;
        Ok(sample)
    }
}
