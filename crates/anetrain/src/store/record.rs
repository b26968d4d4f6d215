//! `run.json`: what a run was started with, so that a resume can repeat it or report a change.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;

use anetrain_disk as disk;
use anetrain_ir::{Param, ParamId, Program, Weights};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use crate::options::Settings;
use crate::{Error, Ranks, Result};

pub(crate) const FILE_NAME: &str = "run.json";
const VERSION: u64 = 2;

/// The contents of `run.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u64,
    /// What the user named.
    pub origin: Origin,
    /// Every setting.
    pub settings: Settings,
    /// What the names stood for.
    pub(crate) identity: Identity,
}

/// The inputs of a run, in the form of their options. Paths are absolute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub model: String,
    pub tokenizer: Option<String>,
    pub data: String,
    pub valid: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub teacher: Option<String>,
    pub device: String,
    pub ane_form: String,
    pub strict: bool,
    pub weight_grads: String,
    /// `None` if it was f32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub precision: Option<String>,
    /// `None` if the run took all cores.
    pub threads: Option<usize>,
}

/// Hashes are in hexadecimal, since many JSON readers would round them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub config: Value,
    /// The hash of the base of an adapter, or of all weights at the start. It is empty until the model
    /// has loaded, which is after a teacher has scored the data.
    pub weights: String,
    /// The hash of all weights of the reference or the teacher, once its scoring has begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scorer: Option<String>,
    /// The hash of the tokens.
    pub data: String,
    pub training_rows: usize,
    /// Whether the data has chats.
    pub chats: bool,
}

impl Record {
    pub(crate) fn new(origin: Origin, settings: Settings, identity: Identity) -> Self {
        Self { version: VERSION, origin, settings, identity }
    }

    /// Takes what a resume does not find again by itself.
    pub(crate) fn continue_from(&mut self, earlier: &Self) {
        self.origin.valid = self.origin.valid.take().or(earlier.origin.valid.clone());
        self.origin.teacher = self.origin.teacher.take().or(earlier.origin.teacher.clone());
        self.identity.weights.clone_from(&earlier.identity.weights);
        self.identity.scorer.clone_from(&earlier.identity.scorer);
    }

    /// Reads the record of the run in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let text = match disk::read_text(&path) {
            Err(disk::Error::Io { cause, .. })
                if matches!(cause.kind(), NotFound | NotADirectory) =>
            {
                let missing = format!("there is no run to resume in {}", folder.display());
                let remedy = "check --out, or leave out --resume to start one";
                return Err(Error::run(format!("{missing}; {remedy}")));
            }
            text => text?,
        };
        let damaged = |cause: &dyn Display| {
            Error::run(format!(
                "{} is damaged ({cause}); restore it, or give the run's folder as --model to \
                 train on in a new --out",
                path.display()
            ))
        };
        let mut json: Value = serde_json::from_str(&text).map_err(|cause| damaged(&cause))?;
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(Error::run(format!(
                "{} has format version {version}, and this release reads {VERSION}; update anetrain",
                path.display()
            )));
        }
        if json["version"] == 1 {
            migrate_version_1(&mut json);
        }
        let record: Self = serde_json::from_value(json).map_err(|cause| damaged(&cause))?;
        record.settings.check().map_err(|cause| damaged(&cause))?;
        Ok(record)
    }

    /// Whether anetrain 0.1 wrote it, and no later release has resumed it since.
    pub(crate) fn is_from_first_release(&self) -> bool {
        self.version == 1
    }

    /// Reads the record on rank 0, and gives it to every rank.
    pub fn read_shared(folder: &Path, ranks: &mut Ranks) -> Result<Self> {
        let mine = ranks.is_first().then(|| Self::read(folder)).transpose()?;
        ranks.broadcast_value(mine)?.ok_or_else(|| Error::run("rank 0 sent no settings"))
    }
}

/// Version 1 had no settings for what it always did: it held out the end of the data, and joined
/// prompts and completions with no template.
fn migrate_version_1(record: &mut Value) {
    let mut add = |part: &str, key: &str, value: Value| {
        record.get_mut(part).and_then(Value::as_object_mut)?.insert(key.into(), value)
    };
    add("settings", "hold_out", "end".into());
    add("settings", "chat_template", "none".into());
    add("identity", "chats", false.into());
}

/// Hashes weights as a device reads them, which spares a pass over the model's files.
pub(crate) struct HashedWeights<'a> {
    weights: &'a dyn Weights,
    hashes: RefCell<Vec<u64>>,
}

impl<'a> HashedWeights<'a> {
    pub fn new(weights: &'a dyn Weights, program: &Program) -> Self {
        Self { weights, hashes: vec![0; program.params.len()].into() }
    }

    /// One hash, whatever the order of the parameters.
    pub fn finish(&self, program: &Program, frozen_only: bool) -> String {
        let named = program.params.iter().zip(self.hashes.borrow().clone());
        // An int8 scale is frozen too, but the run moves it, and its checkpoint holds it.
        let is_scale = |param: &Param| !param.trainable && param.name.ends_with("_scale");
        let counted =
            named.filter(|(param, _)| !(frozen_only && param.trainable || is_scale(param)));
        let hashes = counted.map(|(param, hash)| xxh3_64_with_seed(param.name.as_bytes(), hash));
        format!("{:016x}", hashes.fold(0, u64::wrapping_add))
    }
}

impl Weights for HashedWeights<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> anetrain_ir::Result<()> {
        self.weights.read(param, into)?;
        self.hashes.borrow_mut()[param.0] = xxh3_64(bytemuck::cast_slice(into));
        Ok(())
    }

    fn read_blocks(
        &self,
        id: ParamId,
        elements: usize,
        each: &mut dyn FnMut(&[f32]),
    ) -> anetrain_ir::Result<()> {
        let mut hasher = Xxh3::new();
        self.weights.read_blocks(id, elements, &mut |values| {
            hasher.update(bytemuck::cast_slice(values));
            each(values);
        })?;
        self.hashes.borrow_mut()[id.0] = hasher.digest();
        Ok(())
    }

    /// The hash is of the values, so that it does not depend on the type that they are kept in.
    fn read_words(
        &self,
        id: ParamId,
        param: &Param,
        each: &mut dyn FnMut(&[u32]),
    ) -> anetrain_ir::Result<()> {
        let (storage, mut hasher, mut values) = (param.storage, Xxh3::new(), Vec::new());
        self.weights.read_words(id, param, &mut |words| {
            values.resize(words.len() / storage.words(storage.unit()) * storage.unit(), 0.0);
            storage.widen(words, &mut values);
            hasher.update(bytemuck::cast_slice(&values));
            each(words);
        })?;
        self.hashes.borrow_mut()[id.0] = hasher.digest();
        Ok(())
    }
}
