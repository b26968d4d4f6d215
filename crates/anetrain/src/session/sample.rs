//! Generating from the weights that a session has at present.

use anetrain_events::size;
use anetrain_formats::{Trained, TrainedOn};
use anetrain_ir::{Decoder, Device, Param};

use crate::generate::{Batcher, default_sequences};
use crate::{
    DeviceKind, Error, GenerateOptions, Generation, Prompt, Prompter, Result, Session, memory,
};

impl Session {
    /// Continues each prompt with the present weights, several at a time. It changes nothing that training
    /// depends on. On a device other than the CPU, the CPU generates from a copy that lasts for this call.
    pub fn sample(
        &mut self,
        prompts: &[Prompt],
        options: &GenerateOptions,
    ) -> Result<Vec<Generation>> {
        self.sample_within(self.model.config().context, prompts, options)
    }

    pub(crate) fn sample_within(
        &mut self,
        context: usize,
        prompts: &[Prompt],
        options: &GenerateOptions,
    ) -> Result<Vec<Generation>> {
        let Self { model, program, executable, tokenizer, spare_bytes, .. } = self;
        let (tokenizer, vocabulary) =
            (Prompter::new(tokenizer.as_ref())?.tokenizer, program.vocabulary());
        prompts.iter().try_for_each(|prompt| prompt.check(vocabulary, context))?;
        if prompts.is_empty() {
            return Ok(Vec::new());
        }
        let capacity = options.capacity_for(prompts, context);
        let fitting = *spare_bytes / 2 / memory::sequence_bytes(program, capacity).max(1);
        let from = |decoder: Box<dyn Decoder + '_>| {
            let mut batcher = Batcher::new(decoder, &tokenizer, vocabulary, capacity);
            batcher
                .widen(default_sequences(DeviceKind::CPU).min(prompts.len()).min(fitting as usize));
            batcher.continue_all(prompts, options, 0, &mut |_, _| ())
        };
        if let Some(decoder) = executable.decoder(capacity)? {
            return from(decoder);
        }
        let copy: u64 = program.params.iter().map(Param::stored_bytes).sum();
        if copy > *spare_bytes / 2 {
            let need = format!("on this device samples need a copy of the model ({})", size(copy));
            return Err(Error::memory(format!("{need}, and memory is short")));
        }
        let weights = TrainedOn(Trained(&**executable), model.weights(program));
        from(
            anetrain_cpu::Cpu::new(rayon::current_num_threads())
                .load_decoder(program, capacity, &weights)?,
        )
    }
}
