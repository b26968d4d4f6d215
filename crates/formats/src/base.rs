//! The weights that a model has in its files, before any adapter, and their fingerprint.
//!
//! An adapter is right only on the weights that it was trained on, so it is saved with a hash of
//! each of its base's tensors. A tensor is hashed as it is read, which costs no pass over the
//! files. The hash is of the f32 values, so a base may be moved, sharded or widened.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anetrain_disk as disk;
use anetrain_ir::Type;
use anetrain_models::Config;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::kept::blocks;
use crate::llama2c::ROPE_TABLES;
use crate::outer_model::Surroundings;
use crate::tensors::{StoredTensor, Tensors};
use crate::{Error, Result};

/// A file of its own, because PEFT warns of keys in its config that it does not know.
const FINGERPRINT: &str = "base_fingerprint.json";
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Fingerprint {
    version: u32,
    /// In hexadecimal, since many JSON readers would round them.
    tensors: BTreeMap<String, String>,
}

#[derive(Debug)]
pub(crate) struct Base {
    /// As the files have it. The model's may have a larger vocabulary, or be untied.
    pub config: Config,
    pub tensors: Tensors,
    pub surroundings: Surroundings,
    /// The fingerprint that an adapter holds these weights to, and its file.
    expected: Option<(Fingerprint, PathBuf)>,
    /// The hashes of the tensors that were read under an adapter.
    seen: Mutex<BTreeMap<String, String>>,
}

impl Base {
    pub fn new(config: Config, tensors: Tensors, surroundings: Surroundings) -> Self {
        Self { config, tensors, surroundings, expected: None, seen: Mutex::default() }
    }

    /// Holds every later read to the fingerprint in an adapter's folder, if it has one.
    pub fn expect_fingerprint(&mut self, adapter: &Path) -> Result<()> {
        let path = adapter.join(FINGERPRINT);
        if !path.exists() {
            return Ok(());
        }
        let fingerprint: Fingerprint = disk::read_json(&path)?;
        if fingerprint.version > VERSION {
            let problem = format!("it has version {}; update anetrain", fingerprint.version);
            return Err(Error::file(&path, problem));
        }
        let then: BTreeSet<&String> = fingerprint.tensors.keys().collect();
        if let Some(odd) = then.symmetric_difference(&self.weight_names().collect()).next() {
            return Err(changed(&path, &self.tensors[self.config.final_norm()], odd));
        }
        self.expected = Some((fingerprint, path));
        // This tensor is small and nearly any training moves it, so most changes show at once.
        self.read_whole(self.config.final_norm())
    }

    /// Starts on a tensor that the base has. `is_adapted` says that its hash will be wanted.
    pub fn reader<'a>(&'a self, name: &'a str, is_adapted: bool) -> Reader<'a> {
        let hasher = (is_adapted || self.expected.is_some()).then(Xxh3::new);
        Reader { base: self, name, tensor: &self.tensors[name], done: 0, hasher }
    }

    /// Writes the fingerprint into an adapter's folder. It reads only the tensors with no hash yet.
    pub fn write_fingerprint(&self, adapter: &Path) -> Result<()> {
        for name in self.weight_names() {
            let is_seen = self.seen().contains_key(name);
            if !is_seen {
                self.read_whole(name)?;
            }
        }
        let fingerprint = Fingerprint { version: VERSION, tensors: self.seen().clone() };
        Ok(disk::write_json(&adapter.join(FINGERPRINT), &serde_json::json!(fingerprint))?)
    }

    fn weight_names(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys().filter(|name| *name != ROPE_TABLES)
    }

    fn read_whole(&self, name: &str) -> Result<()> {
        let mut reader = self.reader(name, true);
        let (elements, width) =
            (reader.tensor.elements(), reader.tensor.shape.last().copied().unwrap_or(1));
        for block in blocks(Type::Matrix(elements / width, width)) {
            reader.read(&mut vec![0.0; block.len()])?;
        }
        reader.finish()
    }

    fn seen(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reads a tensor from start to end, a few rows at a time.
pub(crate) struct Reader<'a> {
    base: &'a Base,
    name: &'a str,
    pub tensor: &'a StoredTensor,
    done: usize,
    hasher: Option<Xxh3>,
}

impl Reader<'_> {
    pub fn read(&mut self, into: &mut [f32]) -> Result<()> {
        self.tensor.read_from(self.name, self.done, into).map(|()| self.advance(into))
    }

    /// Also makes `words` the same values in the tensor's own type.
    pub fn read_words(&mut self, words: &mut Vec<u32>, into: &mut [f32]) -> Result<()> {
        self.tensor.read_words(self.name, self.done, words, into).map(|()| self.advance(into))
    }

    fn advance(&mut self, values: &[f32]) {
        self.done += values.len();
        self.hasher.iter_mut().for_each(|hasher| hasher.update(bytemuck::cast_slice(values)));
    }

    /// Holds the whole tensor to any fingerprint.
    pub fn finish(self) -> Result<()> {
        let Some(hash) = self.hasher.map(|hasher| format!("{:016x}", hasher.digest())) else {
            return Ok(());
        };
        if let Some((fingerprint, path)) = &self.base.expected
            && fingerprint.tensors[self.name] != hash
        {
            return Err(changed(path, self.tensor, self.name));
        }
        // A save records what the run started from, even if the file has been written to since.
        self.base.seen().entry(self.name.into()).or_insert(hash);
        Ok(())
    }
}

/// `stored` is any tensor of the file to name.
fn changed(fingerprint: &Path, stored: &StoredTensor, tensor: &str) -> Error {
    Error::Refused(format!(
        "the adapter's base has changed since the adapter was trained: {} differs in {tensor}. \
         Name the original base in its adapter_config.json, or delete \
         {} to use it on this one all the same",
        stored.source.path.display(),
        fingerprint.display()
    ))
}
