//! Texts and chats, as the tokens that a model goes on from.

use std::fmt;
use std::sync::OnceLock;

use anetrain_ir::Batch;
use anetrain_text::{Chat, Conversation, Tokenizer};
use serde_json::Value;

use crate::{Error, Model, Result};

/// What a model is to continue. A [`Prompter`] makes one, and so do token ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    pub(crate) ids: Vec<u32>,
    /// In a chat, the token that ends the answer.
    pub(crate) end_of_turn: Option<u32>,
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, end_of_turn: None }
    }
}

impl Prompt {
    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Fails unless a model of these sizes can go on from it.
    pub(crate) fn check(&self, vocabulary: usize, context: usize) -> Result<()> {
        if self.ids.is_empty() {
            return Err(Error::data("the prompt has no tokens; give at least one"));
        }
        check_room(self.ids.len(), context)?;
        Batch::check_ids(&self.ids, vocabulary).map_err(|cause| {
            Error::data(format!("in the prompt, {cause}; give the model's own tokenizer"))
        })
    }
}

pub fn check_room(prompt_tokens: usize, context: usize) -> Result<()> {
    if prompt_tokens < context {
        return Ok(());
    }
    Err(Error::data(format!(
        "the prompt has {prompt_tokens} tokens, which leaves no room in the model's context of \
         {context}; shorten it"
    )))
}

impl Model {
    /// Makes prompts with the model's tokenizer and chat template.
    pub fn prompter(&self) -> Result<Prompter> {
        Prompter::new(self.tokenizer.as_ref())
    }
}

/// Turns texts and chats into prompts, from [`Model::prompter`].
pub struct Prompter {
    pub(crate) tokenizer: Tokenizer,
    /// Compiled at the first chat.
    template: OnceLock<Result<Chat, String>>,
}

impl Prompter {
    pub(crate) fn new(tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let missing = "generating text needs a tokenizer, and the model has none; give --tokenizer a \
                       tokenizer.json, a llama2.c tokenizer or `bytes`";
        let tokenizer = tokenizer.ok_or_else(|| Error::model(missing))?.clone();
        Ok(Self { tokenizer, template: OnceLock::new() })
    }

    /// A text to continue. An empty one becomes a token that comes before a text in training data.
    pub fn text(&self, text: &str) -> Result<Prompt> {
        let tokenizer = &self.tokenizer;
        let mut ids = tokenizer.encode(text)?;
        if ids.is_empty() {
            ids.extend(tokenizer.start().or(tokenizer.end()));
        }
        if ids.is_empty() {
            ids = tokenizer.encode("\n")?;
        }
        if ids.is_empty() {
            return Err(Error::model("this tokenizer has no start token; give a --prompt"));
        }
        Ok(ids.into())
    }

    /// A chat to answer. `messages` is a JSON list in any spelling that training data may have.
    pub fn chat(&self, messages: Value) -> Result<Prompt> {
        self.conversation(&anetrain_data::conversation(messages, Value::Null).map_err(Error::data)?)
    }

    /// The tokens with which the model would answer `prompt` with `text`. In a chat they end its turn.
    pub fn answer(&self, prompt: &Prompt, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_bare(text)?.into_iter().chain(prompt.end_of_turn).collect())
    }

    /// The text of some tokens, special ones included.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids)
    }

    pub(crate) fn conversation(&self, conversation: &Conversation) -> Result<Prompt> {
        self.rendered_chat(&self.template()?.prompt_text(conversation).map_err(Error::data)?)
    }

    /// The prompt of a text that the template has written.
    pub(crate) fn rendered_chat(&self, text: &str) -> Result<Prompt> {
        Ok(Prompt {
            ids: self.tokenizer.encode_bare(text)?,
            end_of_turn: self.template()?.end_of_turn(),
        })
    }

    pub(crate) fn template(&self) -> Result<&Chat> {
        let compile = || Chat::new(&self.tokenizer).map_err(|cause| cause.to_string());
        self.template.get_or_init(compile).as_ref().map_err(Error::model)
    }
}

impl fmt::Debug for Prompter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prompter").finish_non_exhaustive()
    }
}
