//! The text that a run generates at each evaluation.

use anetrain_events::{Sample, size};
use anetrain_formats::{Trained, TrainedOn};
use anetrain_ir::{Decoder, Device, Param};
use anetrain_text::Tokenizer;

use super::inputs::Inputs;
use crate::{Error, GenerateOptions, Result, Session, generate};

/// Continues one prompt from one seed, so that samples differ only as the model does.
pub(crate) struct SampleMaker {
    tokenizer: Tokenizer,
    prompt: Vec<u32>,
    options: GenerateOptions,
    /// The memory that the run leaves free.
    spare_bytes: u64,
}

impl SampleMaker {
    /// `None` if there is no tokenizer, or no sample is wanted.
    pub fn new(inputs: &Inputs, spare_bytes: u64) -> Option<Self> {
        let Inputs { settings, model, prompt, .. } = inputs;
        let (tokenizer, prompt) = (model.tokenizer.clone()?, prompt.clone());
        let (max_tokens, seed) = (settings.sample_tokens, settings.seed);
        let options = GenerateOptions { max_tokens, seed, ..Default::default() };
        let wanted = max_tokens > 0 && !prompt.is_empty();
        wanted.then_some(Self { tokenizer, prompt, options, spare_bytes })
    }

    pub fn sample(&self, session: &mut Session) -> Result<Sample> {
        let Session { model, program, executable, steps, .. } = session;
        let Self { tokenizer, prompt, options, .. } = self;
        let (capacity, vocabulary) = (prompt.len() + options.max_tokens, program.vocabulary());
        let shown = prompt.strip_prefix(tokenizer.around()[0]).unwrap_or(prompt);
        let from = |decoder: Box<dyn Decoder + '_>| {
            let mut sample = Sample::default();
            (sample.step, sample.prompt) = (*steps, tokenizer.decode(shown));
            sample.text = generate::sample(decoder, tokenizer, vocabulary, prompt, options)?;
            Ok(sample)
        };
        if let Some(decoder) = executable.decoder(capacity)? {
            return from(decoder);
        }
        // The copy lives only as long as the sample takes, and must leave room to spare.
        let copy: u64 = program.params.iter().map(Param::stored_bytes).sum();
        if copy > self.spare_bytes / 2 {
            let need = format!("on this device they need a copy of the model ({})", size(copy));
            return Err(Error::memory(format!("{need}, and memory is short")));
        }
        let host = anetrain_cpu::Cpu::new(rayon::current_num_threads());
        from(host.load_decoder(
            program,
            capacity,
            &TrainedOn(Trained(&**executable), model.weights(program)),
        )?)
    }
}
