//! A model on a device, ready to continue prompts or to hold a conversation.

use std::fmt;

use anetrain_formats::StoredModel;
use anetrain_ir::{Decoder, Program};
use anetrain_text::{Message, Tokenizer};

use super::{Batcher, GenerateOptions, Generation, Prompt, Prompter, Sampler, default_sequences};
use crate::{Device, Error, Model, Result, memory};

/// The least room for a conversation. Outgrowing it loads the model again with twice as much, so
/// a model with a very long context does not take all of that memory for a short chat.
const CONVERSATION_TOKENS: usize = 2048;

impl Model {
    /// Continues `prompt`. `on_text` hears each piece of new text as soon as it is whole.
    ///
    /// ```
    /// use anetrain::{Device, DeviceKind, GenerateOptions, Model};
    ///
    /// let mut options = GenerateOptions::default();
    /// options.max_tokens = 8;
    /// let device = Device::new(DeviceKind::CPU)?;
    /// let story = Model::load("tiny")?.generate(&device, "Once", &options, |_| ())?;
    /// assert_eq!(story.token_ids.len(), 8);
    /// # Ok::<(), anetrain::Error>(())
    /// ```
    pub fn generate(
        &self,
        device: &Device,
        prompt: &str,
        options: &GenerateOptions,
        on_text: impl FnMut(&str),
    ) -> Result<Generation> {
        self.generator(device, options)?.complete(prompt, on_text)
    }

    /// Keeps the model on the device for several prompts, or for a conversation.
    pub fn generator<'a>(
        &self,
        device: &'a Device,
        options: &GenerateOptions,
    ) -> Result<Generator<'a>> {
        Sampler::new(options, 0)?;
        let model = self.for_inference(device)?;
        Ok(Generator {
            program: model.program()?,
            model,
            tokenizer: self.tokenizer.clone(),
            device,
            prefill_device: None,
            options: options.clone(),
            prompts: 0,
            loaded: None,
        })
    }
}

/// A model on a device, from [`Model::generator`].
///
/// It loads the weights when the first prompt has been checked, with a cache of the size that it needs.
pub struct Generator<'a> {
    model: StoredModel,
    pub(crate) program: Program,
    tokenizer: Option<Tokenizer>,
    pub(super) device: &'a Device,
    prefill_device: Option<&'a Device>,
    options: GenerateOptions,
    /// How many it has continued with those options, so that each draws anew.
    prompts: u64,
    loaded: Option<Batcher<'static, usize>>,
}

impl<'a> Generator<'a> {
    /// Reads the first prompt on another device, such as the GPU, which hands its cache over.
    pub fn prefill_on(self, device: &'a Device) -> Self {
        Self { prefill_device: (device.kind() != self.device.kind()).then_some(device), ..self }
    }

    /// Continues `prompt`, and gives `on_text` each piece of new text as it is completed. What it
    /// shares with the prompt before it is not read again.
    pub fn complete(&mut self, prompt: &str, mut on_text: impl FnMut(&str)) -> Result<Generation> {
        let prompt = Prompter::new(self.tokenizer.as_ref())?.text(prompt)?;
        self.generate(prompt, 0, &mut on_text)
    }

    /// Continues each prompt with these `options`, several at a time, which is much faster than one by one.
    /// `on_text` hears each piece of new text, after the index of its prompt.
    pub fn continue_all(
        &mut self,
        prompts: &[Prompt],
        options: &GenerateOptions,
        mut on_text: impl FnMut(usize, &str),
    ) -> Result<Vec<Generation>> {
        Sampler::new(options, 0)?;
        prompts.iter().try_for_each(|it| it.check(self.program.vocabulary(), self.context()))?;
        let context = |prompt: &Prompt| self.context_for(prompt.ids.len(), options);
        let runs: Vec<_> = prompts.chunk_by(|a, b| context(a) == context(b)).collect();
        let mut done = Vec::new();
        for alike in runs {
            let (first, batcher) = (done.len(), self.batcher_for(alike, options, 0)?);
            let mut on_text = |index, text: &str| on_text(first + index, text);
            done.extend(batcher.continue_all(alike, options, first as u64, &mut on_text)?);
        }
        Ok(done)
    }

    /// The context in which a prompt of so many tokens continues. Under LongRoPE there are two, with
    /// frequencies of their own, and only prompts in the same one can share a decoder.
    pub(crate) fn context_for(&self, tokens: usize, options: &GenerateOptions) -> usize {
        self.model.config().context_for(tokens.saturating_add(options.max_tokens))
    }

    /// Starts a conversation, with a system message or with the template's own.
    pub fn conversation(self, system: Option<&str>) -> Result<Conversation<'a>> {
        let prompter = Prompter::new(self.tokenizer.as_ref())?;
        prompter.template()?;
        let messages = system.map(|text| Message::new("system", text)).into_iter().collect();
        let so_far = anetrain_text::Conversation { messages, ..Default::default() };
        Ok(Conversation { generator: self, prompter, so_far })
    }

    /// The most tokens that the model can attend to.
    pub fn context(&self) -> usize {
        self.model.config().context
    }

    /// Continues `prompt`. If the model has to load, it takes sequences of `least_capacity` tokens.
    fn generate(
        &mut self,
        prompt: Prompt,
        least_capacity: usize,
        on_text: &mut dyn FnMut(&str),
    ) -> Result<Generation> {
        prompt.check(self.program.vocabulary(), self.context())?;
        let (prompts, options, number) = ([prompt], self.options.clone(), self.prompts);
        self.prompts += 1;
        let batcher = self.batcher_for(&prompts, &options, least_capacity)?;
        Ok(batcher
            .continue_all(&prompts, &options, number, &mut |_, text| on_text(text))?
            .remove(0))
    }

    /// Loads the model unless it has room for these checked prompts, which share a context.
    fn batcher_for(
        &mut self,
        prompts: &[Prompt],
        options: &GenerateOptions,
        least_capacity: usize,
    ) -> Result<&mut Batcher<'static, usize>> {
        let longest = options.capacity_for(prompts, self.context());
        let capacity = self.loaded.as_ref().map_or(0, |loaded| loaded.capacity);
        let most = self.model.config().context_for(longest);
        let mut batcher = match self.loaded.take().filter(|_| (longest..=most).contains(&capacity))
        {
            Some(batcher) => batcher,
            None => {
                let mut batcher =
                    self.batcher(longest.max(least_capacity).max(2 * capacity).min(most))?;
                if let [only] = prompts {
                    batcher.prefill = self.load_prefill(only.ids.len(), batcher.capacity)?;
                }
                batcher
            }
        };
        if prompts.len() > 1 {
            batcher.widen(self.sequences(longest).min(prompts.len()));
        }
        Ok(self.loaded.insert(batcher))
    }

    /// How many sequences of so many tokens should decode together.
    pub(crate) fn sequences(&self, tokens: usize) -> usize {
        default_sequences(self.device.kind()).min(memory::sequences_that_fit(&self.program, tokens))
    }

    /// Loads the model for sequences of `capacity` tokens.
    pub(crate) fn batcher<T>(&self, capacity: usize) -> Result<Batcher<'static, T>> {
        let tokenizer = Prompter::new(self.tokenizer.as_ref())?.tokenizer;
        Ok(Batcher::new(
            self.load(self.device, capacity, capacity)?,
            &tokenizer,
            self.program.vocabulary(),
            capacity,
        ))
    }

    pub(super) fn load_prefill(
        &self,
        tokens: usize,
        longest: usize,
    ) -> Result<Option<Box<dyn Decoder>>> {
        self.prefill_device.map(|device| self.load(device, tokens, longest)).transpose()
    }

    /// `longest` is what the sequence may come to on any device, which can decide its RoPE.
    pub(super) fn load(
        &self,
        device: &Device,
        capacity: usize,
        longest: usize,
    ) -> Result<Box<dyn Decoder>> {
        let program = self.model.clone().for_length(longest).program()?;
        Ok(device.inner.load_decoder(&program, capacity, &self.model.weights(&program))?)
    }
}

/// A chat in the model's own template. Each turn reads only what the cache does not hold.
pub struct Conversation<'a> {
    generator: Generator<'a>,
    prompter: Prompter,
    so_far: anetrain_text::Conversation,
}

impl Conversation<'_> {
    /// Answers the user's `text`. After an error the conversation is as it was before.
    pub fn reply(&mut self, text: &str, mut on_text: impl FnMut(&str)) -> Result<Generation> {
        let mut so_far = self.so_far.clone();
        so_far.messages.push(Message::new("user", text));
        let (prompt, context) = (self.prompter.conversation(&so_far)?, self.generator.context());
        if prompt.ids.len() >= context {
            return Err(Error::data(format!(
                "the conversation has {} tokens, which leaves no room in the model's context of \
                 {context}; start a new one, or shorten the message",
                prompt.ids.len()
            )));
        }
        let answer = self.generator.generate(prompt, CONVERSATION_TOKENS, &mut on_text)?;
        so_far.messages.push(Message::new("assistant", &answer.text));
        self.so_far = so_far;
        Ok(answer)
    }
}

impl fmt::Debug for Generator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").finish_non_exhaustive()
    }
}

impl fmt::Debug for Conversation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").finish_non_exhaustive()
    }
}
