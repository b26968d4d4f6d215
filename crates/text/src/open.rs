//! Finds a tokenizer's file, and tells which kind it is.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anetrain_disk as disk;

use crate::hugging_face::HuggingFace;
use crate::llama2c::Llama2c;
use crate::settings::Settings;
use crate::tokenizer::{JSON_FILE, LLAMA2C_FILE, Model};
use crate::{Error, Result, Tokenizer, byte_level};

impl Tokenizer {
    /// Reads a `tokenizer.json` with the files beside it, a folder that holds one, or a llama2.c
    /// tokenizer.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let mut files = [JSON_FILE, LLAMA2C_FILE].map(|name| path.join(name)).into_iter();
            let missing =
                || Error::file(path, "this folder has no tokenizer.json; give another --tokenizer");
            return Self::open(&files.find(|file| file.is_file()).ok_or_else(missing)?);
        }
        let file = disk::read_file_or_pipe(path)?;
        // The second byte of a llama2.c file is 0, since its longest piece is short.
        let is_json = file.starts_with(b"{") && file.get(1) != Some(&0);
        if is_json || path.extension().is_some_and(|extension| extension == "json") {
            return Self::from_json(path, disk::into_text(path, file)?);
        }
        Self::from_llama2c(file).map_err(|cause| Error::file(path, cause))
    }

    /// Reads the contents of a llama2.c tokenizer file.
    pub fn from_llama2c(file: Vec<u8>) -> Result<Self> {
        let model = Llama2c::parse(file).map_err(|cause| {
            Error::Tokenizer(format!(
                "this is neither a tokenizer.json nor a llama2.c tokenizer ({cause}); convert it to \
                 the first with `save_pretrained` in transformers, or fetch it again"
            ))
        })?;
        Ok(Self::assemble(Model::Llama2c(model), Settings::default(), OnceLock::new()))
    }

    /// The llama2.c tokenizer with `vocabulary` pieces in the folder of the file `model`, unless
    /// there is none or there are several that differ.
    pub fn find_beside(model: &Path, vocabulary: usize) -> Option<PathBuf> {
        // A piece takes 8 bytes and its text, which rules out nearly every model by size alone.
        let sizes = 8 * vocabulary as u64..64 * vocabulary as u64;
        let mut candidates: Vec<_> = std::fs::read_dir(folder_of(model))
            .ok()?
            .filter_map(|entry| Some(entry.ok()?.path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "bin"))
            .filter(|path| path.metadata().is_ok_and(|file| sizes.contains(&file.len())))
            .filter_map(|path| Some((Llama2c::parse(disk::read(&path).ok()?).ok()?, path)))
            .filter(|(found, _)| found.len() == vocabulary)
            .collect();
        let (chosen, path) = candidates.pop()?;
        candidates.iter().all(|(other, _)| other.file == chosen.file).then_some(path)
    }

    fn from_json(path: &Path, json: String) -> Result<Self> {
        let folder = folder_of(path);
        let settings = Settings::read(folder)?;
        let saved_llama2c = || {
            let model = Llama2c::parse(disk::read(&folder.join(LLAMA2C_FILE)).ok()?).ok()?;
            (model.tokenizer_json() == json).then_some(model)
        };
        let model = if json == byte_level::tokenizer_json() {
            Model::Bytes
        } else if let Some(model) = saved_llama2c() {
            Model::Llama2c(model)
        } else {
            let invalid = |cause| {
                let remedy = "correct it or fetch it again";
                Error::file(path, format!("not a valid tokenizer.json ({cause}); {remedy}"))
            };
            let model = HuggingFace::parse(&json, &settings.markers).map_err(invalid)?;
            Model::HuggingFace(Box::new(model))
        };
        Ok(Self::assemble(model, settings, json.into()))
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
