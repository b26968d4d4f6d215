//! The one tokenizer type, over the three kinds that there are.

use std::fmt;
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::Xxh3;

use crate::hugging_face::HuggingFace;
use crate::llama2c::{self, Llama2c};
use crate::settings::{DEFAULT, Settings};
use crate::{Result, byte_level};

pub(crate) const JSON_FILE: &str = "tokenizer.json";
/// A saved llama2.c tokenizer keeps its own file too, which has the scores.
pub(crate) const LLAMA2C_FILE: &str = "tokenizer.bin";
/// What ends a text when no file says.
const USUAL_END_MARKERS: [&str; 4] = ["</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>"];

/// Turns text into ids and back. Clones share one copy.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    model: Arc<Model>,
    settings: Settings,
    start: Option<u32>,
    end: Option<u32>,
    stop: Vec<u32>,
    json: Arc<OnceLock<String>>,
}

pub(crate) enum Model {
    Bytes,
    Llama2c(Llama2c),
    HuggingFace(Box<HuggingFace>),
}

impl Tokenizer {
    /// The tokenizer whose ids are the 256 byte values. It has no special tokens.
    pub fn bytes() -> Self {
        Self::assemble(Model::Bytes, Settings::default(), OnceLock::new())
    }

    pub(crate) fn assemble(model: Model, settings: Settings, json: OnceLock<String>) -> Self {
        Self::from_parts(Arc::new(model), settings, Arc::new(json))
    }

    /// The same ids under other settings.
    pub(crate) fn with_settings(&self, settings: Settings) -> Self {
        Self::from_parts(self.0.model.clone(), settings, self.0.json.clone())
    }

    fn from_parts(model: Arc<Model>, mut settings: Settings, json: Arc<OnceLock<String>>) -> Self {
        let (start, end, stop) = match &*model {
            Model::Bytes => (None, None, Vec::new()),
            Model::Llama2c(_) => {
                settings.named_tokens.insert("bos_token".into(), llama2c::START_MARKER.into());
                settings.named_tokens.insert("eos_token".into(), llama2c::END_MARKER.into());
                // llama2.c's models end a text by starting the next.
                (Some(llama2c::START), Some(llama2c::END), vec![llama2c::END, llama2c::START])
            }
            Model::HuggingFace(model) => special_ids(model, &settings),
        };
        settings.complete(start, &stop);
        Self(Arc::new(Parts { model, settings, start, end, stop, json }))
    }

    /// The name and contents of each file from which `transformers` and [`Tokenizer::open`] get
    /// this tokenizer back.
    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let beside = self.0.settings.files.iter().map(|(name, text)| (&**name, text.as_bytes()));
        let original = self.llama2c_file().map(|file| (LLAMA2C_FILE, file));
        beside.chain([(JSON_FILE, self.json().as_bytes())]).chain(original)
    }

    /// The tokenizer as a `tokenizer.json`: the original, if it was read from one.
    pub fn json(&self) -> &str {
        self.0.json.get_or_init(|| match self.model() {
            Model::Llama2c(model) => model.tokenizer_json(),
            Model::Bytes | Model::HuggingFace(_) => byte_level::tokenizer_json(),
        })
    }

    /// The llama2.c file, if the tokenizer came from one.
    pub fn llama2c_file(&self) -> Option<&[u8]> {
        match self.model() {
            Model::Llama2c(model) => Some(&model.file),
            Model::Bytes | Model::HuggingFace(_) => None,
        }
    }

    /// One more than the largest id.
    #[expect(clippy::len_without_is_empty, reason = "no tokenizer is empty")]
    pub fn len(&self) -> usize {
        match self.model() {
            Model::Bytes => 256,
            Model::Llama2c(model) => model.len(),
            Model::HuggingFace(model) => model.len,
        }
    }

    /// A hash of what each id stands for. Token files store it, so it must never change.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        for piece in self.spelt_pieces() {
            hash.update(piece.unwrap_or_default().as_bytes());
            hash.update(&[0xFF]);
        }
        hash.digest()
    }

    /// The token that marks the start of a text, whether or not encoding adds it.
    pub fn start(&self) -> Option<u32> {
        self.0.start
    }

    /// The token that marks the end of a text.
    pub fn end(&self) -> Option<u32> {
        self.0.end
    }

    /// The tokens that end generation.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.stop
    }

    /// Whether [`Tokenizer::encode`] puts a start token before a text.
    pub fn adds_start(&self) -> bool {
        !self.around()[0].is_empty()
    }

    /// The source of the default chat template.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_templates().find(|(name, _)| *name == DEFAULT).map(|(_, source)| source)
    }

    /// The name and source of each chat template. The usual one is named `default`.
    pub fn chat_templates(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.0.settings.templates.iter().map(|(name, source)| (&**name, &**source));
        all.filter(|(_, source)| !source.trim().is_empty())
    }

    /// Whether it is a `tokenizer.json` of a model's own, rather than bytes or llama2.c's.
    pub fn is_hugging_face(&self) -> bool {
        matches!(self.model(), Model::HuggingFace(_))
    }

    /// Encodes the beginning of a text. It has one start token if the tokenizer adds one, even
    /// where the text already has the marker, and no end token but its own.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (ids, before) = (self.encode_bare(text)?, self.around()[0]);
        Ok(if ids.starts_with(before) { ids } else { [before, &ids].concat() })
    }

    /// Encodes a text and adds nothing to it.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        match self.model() {
            Model::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Model::Llama2c(model) => Ok(model.encode(text)),
            Model::HuggingFace(model) => model.encode(text),
        }
    }

    /// The ids that the tokenizer's own rule puts before a whole text, and after it.
    pub fn around(&self) -> [&[u32]; 2] {
        match self.model() {
            Model::Bytes => [&[], &[]],
            Model::Llama2c(_) => [&[llama2c::START], &[]],
            Model::HuggingFace(model) => model.around.each_ref().map(Vec::as_slice),
        }
    }

    /// Whether `id` is a marker rather than text.
    pub fn is_special(&self, id: u32) -> bool {
        match self.model() {
            Model::Bytes => false,
            Model::Llama2c(_) => id == llama2c::START || id == llama2c::END,
            Model::HuggingFace(model) => model.special.contains(&id),
        }
    }

    /// Whether `id` was added to the vocabulary, as special tokens and chat markers are.
    pub fn is_added(&self, id: u32) -> bool {
        matches!(self.model(), Model::HuggingFace(model) if model.is_added(id))
    }

    /// The bytes that `id` stands for, as the first token of a text or as a later one.
    pub(crate) fn bytes_of(&self, id: u32, first: bool) -> Vec<u8> {
        match self.model() {
            Model::Bytes => u8::try_from(id).into_iter().collect(),
            Model::Llama2c(model) => model.bytes_of(id, first),
            Model::HuggingFace(model) => model.bytes_of(id, first),
        }
    }

    /// The piece of each id, as a `tokenizer.json` spells it.
    pub(crate) fn spelt_pieces(&self) -> Vec<Option<String>> {
        match self.model() {
            Model::Bytes => byte_level::pieces().map(Some).collect(),
            Model::Llama2c(model) => model.spelt_pieces().map(Some).collect(),
            Model::HuggingFace(model) => (0..model.len as u32).map(|id| model.piece(id)).collect(),
        }
    }

    pub(crate) fn model(&self) -> &Model {
        &self.0.model
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tokenizer({} ids)", self.len())
    }
}

/// The start token, the end token and the stop tokens.
fn special_ids(model: &HuggingFace, settings: &Settings) -> (Option<u32>, Option<u32>, Vec<u32>) {
    let named = |name| model.id(settings.named_token(name)?);
    let exists = |id: &u32| (*id as usize) < model.len;
    let mut stop: Vec<u32> = settings.stop_ids.iter().copied().filter(exists).collect();
    let added = model.around[0].first().copied();
    let start = added.or(named("bos_token")).or(settings.start_id.filter(exists));
    let usual = || USUAL_END_MARKERS.iter().find_map(|marker| model.id(marker));
    let end = named("eos_token").or(stop.first().copied()).or_else(usual);
    stop.extend(end.filter(|end| !stop.contains(end)));
    (start, end, stop)
}
