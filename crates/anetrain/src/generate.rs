//! Generating text.

use std::fmt;

use anetrain_train::generate::{self, GenerateOptions, Generation};

use crate::{Device, Error, Model, Result};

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
        let generator = generate::Generator::new(&self.subject, &*device.inner, options);
        generator.map(Generator).map_err(Error::new)
    }
}

/// A model on a device, from [`Model::generator`]. It loads the weights at the first prompt.
pub struct Generator<'a>(generate::Generator<'a>);

impl<'a> Generator<'a> {
    /// Reads the first prompt on another device, such as the GPU, which hands its cache over.
    pub fn prefill_on(self, device: &'a Device) -> Self {
        Self(self.0.prefill_on(&*device.inner))
    }

    /// Continues `prompt`. What it shares with the prompt before it is not read again.
    pub fn complete(&mut self, prompt: &str, mut on_text: impl FnMut(&str)) -> Result<Generation> {
        self.0.complete(prompt, &mut on_text).map_err(Error::new)
    }

    /// Starts a chat in the model's own template, with this system message if one is given.
    pub fn conversation(self, system: Option<&str>) -> Result<Conversation<'a>> {
        self.0.conversation(system).map(Conversation).map_err(Error::new)
    }
}

/// A chat that keeps its cache from turn to turn, from [`Generator::conversation`].
pub struct Conversation<'a>(generate::Conversation<'a>);

impl Conversation<'_> {
    /// Answers the user's `message`. After an error the conversation is as it was before.
    pub fn reply(&mut self, message: &str, mut on_text: impl FnMut(&str)) -> Result<Generation> {
        self.0.reply(message, &mut on_text).map_err(Error::new)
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
