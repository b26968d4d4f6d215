//! The weights that a model has in its files, before any adapter, and their fingerprint.
//!
//! An adapter is right only on the weights that it was trained on, so it is saved with a hash of
//! each of its base's tensors. A tensor is hashed as it is read, which costs no pass over the
//! files. The hash is of the f32 values, so a base may be moved, sharded or widened.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anetrain_disk as disk;
use anetrain_models::Config;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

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

    /// Fills `into` with a tensor that the base has. `is_adapted` says that its hash will be wanted.
    pub fn read(&self, name: &str, is_adapted: bool, into: &mut [f32]) -> Result<()> {
        let stored = &self.tensors[name];
        stored.read(name, into)?;
        if !is_adapted && self.expected.is_none() {
            return Ok(());
        }
        let hash = format!("{:016x}", xxh3_64(bytemuck::cast_slice(into)));
        if let Some((fingerprint, path)) = &self.expected
            && fingerprint.tensors[name] != hash
        {
            return Err(changed(path, stored, name));
        }
        // A save records what the run started from, even if the file has been written to since.
        self.seen().entry(name.into()).or_insert(hash);
        Ok(())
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
        self.read(name, true, &mut vec![0.0; self.tensors[name].elements()])
    }

    fn seen(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `stored` is any tensor of the file to name.
fn changed(fingerprint: &Path, stored: &StoredTensor, tensor: &str) -> Error {
    Error::Refused(format!(
        "the adapter's base has changed since the adapter was trained: {} differs in {tensor}. \
         Set `base_model_name_or_path` in its adapter_config.json to the original base, or delete \
         {} to use it on this one all the same",
        stored.source.path.display(),
        fingerprint.display()
    ))
}
