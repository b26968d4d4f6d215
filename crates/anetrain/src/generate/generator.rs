//! A model on a device, ready to continue prompts or to hold a conversation.

use std::fmt;

use anetrain_formats::StoredModel;
use anetrain_ir::{Decoder, Program};
use anetrain_text::{Chat, Message, Tokenizer};

use super::sampler::Sampler;
use super::sequence::{Request, Sequence};
use super::{GenerateOptions, Generation};
use crate::{Device, Error, Model, Result};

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
        let model = self.for_inference(device)?;
        Ok(Generator {
            program: model.program()?,
            model,
            tokenizer: self.tokenizer.clone(),
            device,
            prefill_device: None,
            options: options.clone(),
            sampler: Sampler::new(options)?,
            loaded: None,
        })
    }
}

/// A model on a device, from [`Model::generator`].
///
/// It loads the weights when the first prompt has been checked, with a cache of the size that it needs.
pub struct Generator<'a> {
    model: StoredModel,
    pub(super) program: Program,
    tokenizer: Option<Tokenizer>,
    pub(super) device: &'a Device,
    prefill_device: Option<&'a Device>,
    options: GenerateOptions,
    sampler: Sampler,
    loaded: Option<Sequence<'static>>,
}

impl<'a> Generator<'a> {
    /// Reads the first prompt on another device, such as the GPU, which hands its cache over.
    pub fn prefill_on(self, device: &'a Device) -> Self {
        Self { prefill_device: (device.kind() != self.device.kind()).then_some(device), ..self }
    }

    /// Continues `prompt`, and gives `on_text` each piece of new text as it is completed. What it
    /// shares with the prompt before it is not read again.
    pub fn complete(&mut self, prompt: &str, mut on_text: impl FnMut(&str)) -> Result<Generation> {
        let tokenizer = self.tokenizer()?;
        let mut ids = tokenizer.encode(prompt)?;
        // A model needs a token to go on from: one that comes before a text in its training data.
        if ids.is_empty() {
            ids.extend(tokenizer.start().or(tokenizer.end()));
        }
        if ids.is_empty() {
            ids = tokenizer.encode("\n")?;
        }
        if ids.is_empty() {
            return Err(Error::model("this tokenizer has no start token; give a --prompt"));
        }
        self.generate(&ids, None, 0, &mut on_text)
    }

    /// Starts a conversation, with a system message or with the template's own.
    pub fn conversation(self, system: Option<&str>) -> Result<Conversation<'a>> {
        let chat = Chat::new(&self.tokenizer()?)?;
        let messages = system.map(|text| Message::new("system", text)).into_iter().collect();
        let so_far = anetrain_text::Conversation { messages, ..Default::default() };
        Ok(Conversation { generator: self, chat, so_far })
    }

    /// The most tokens that the model can attend to.
    pub fn context(&self) -> usize {
        self.model.config().context
    }

    /// Continues `prompt`. If the model has to load, its cache holds `least_capacity` tokens.
    pub(crate) fn generate(
        &mut self,
        prompt: &[u32],
        end_of_turn: Option<u32>,
        least_capacity: usize,
        on_text: &mut dyn FnMut(&str),
    ) -> Result<Generation> {
        let (tokenizer, options) = (&self.tokenizer()?, &self.options.clone());
        let stop_tokens = &[tokenizer.stop_tokens(), end_of_turn.as_slice()].concat();
        let request = Request { prompt, tokenizer, stop_tokens, context: self.context(), options };
        request.check(self.program.vocabulary())?;

        let capacity = self.loaded.as_ref().map_or(0, |loaded| loaded.capacity);
        let mut prefill = None;
        let most = self.model.config().context_for(request.longest());
        if !(request.longest()..=most).contains(&capacity) {
            self.loaded = None;
            let wanted = request.longest().max(least_capacity).max(2 * capacity).min(most);
            self.program = self.model.clone().for_length(wanted).program()?;
            self.loaded = Some(self.load(wanted)?);
            prefill = self.load_prefill(prompt.len())?;
        }
        let sequence = self.loaded.as_mut().expect("it was just loaded");
        sequence.generate(prefill.as_deref_mut(), &request, &mut self.sampler, on_text)
    }

    pub(super) fn load(&self, capacity: usize) -> Result<Sequence<'static>> {
        let decoder = self.decoder_on(self.device, capacity)?;
        Ok(Sequence::new(decoder, self.program.vocabulary(), capacity))
    }

    pub(super) fn load_prefill(&self, tokens: usize) -> Result<Option<Box<dyn Decoder>>> {
        self.prefill_device.map(|device| self.decoder_on(device, tokens)).transpose()
    }

    fn decoder_on(&self, device: &Device, capacity: usize) -> Result<Box<dyn Decoder>> {
        let weights = self.model.weights(&self.program);
        Ok(device.inner.load_decoder(&self.program, capacity, &weights)?)
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        self.tokenizer.clone().ok_or_else(|| {
            Error::model(
                "generating text needs a tokenizer, and the model has none; give --tokenizer a \
                 tokenizer.json, a llama2.c tokenizer or `bytes`",
            )
        })
    }
}

/// A chat in the model's own template. Each turn reads only what the cache does not hold.
pub struct Conversation<'a> {
    generator: Generator<'a>,
    chat: Chat,
    so_far: anetrain_text::Conversation,
}

impl Conversation<'_> {
    /// Answers the user's `text`. After an error the conversation is as it was before.
    pub fn reply(&mut self, text: &str, mut on_text: impl FnMut(&str)) -> Result<Generation> {
        let mut so_far = self.so_far.clone();
        so_far.messages.push(Message::new("user", text));
        let (prompt, context) = (self.chat.prompt(&so_far)?, self.generator.context());
        if prompt.len() >= context {
            return Err(Error::data(format!(
                "the conversation has {} tokens, which leaves no room in the model's context of \
                 {context}; start a new one, or shorten the message",
                prompt.len()
            )));
        }
        let end_of_turn = self.chat.end_of_turn();
        let answer =
            self.generator.generate(&prompt, end_of_turn, CONVERSATION_TOKENS, &mut on_text)?;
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
