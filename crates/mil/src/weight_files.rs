//! Gathers the weight files that a program names into the one that a driver takes.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use crate::graph::Graph;
use crate::{Data, Program, blob};

/// Reads each tensor that `program` keeps under `model_path` into one file, and points the
/// program at that. There is no file if the program has no such tensor.
pub fn join_weight_files(program: &mut Program, model_path: &Path) -> io::Result<Option<Vec<u8>>> {
    let (mut files, mut moved) = (HashMap::new(), HashMap::new());
    let mut joined = blob::Writer::default();
    for literal in program.literals_mut() {
        let Data::Blob { path, offset } = &mut literal.data else { continue };
        let file = match files.entry(path.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(read(path, model_path)?),
        };
        let data = blob::read(file, *offset, &literal.ty)
            .map_err(|error| io::Error::other(format!("{path:?}: {error}")))?;
        let source = (std::mem::replace(path, blob::PATH.into()), *offset);
        *offset = *moved.entry(source).or_insert_with(|| joined.push(&literal.ty, data));
    }
    Ok(joined.finish())
}

/// The weight files under `model_path` that a program names.
pub fn weight_files(graph: &Graph, model_path: &Path) -> HashSet<PathBuf> {
    let file = |(value, _)| match graph.data(value)? {
        Data::Blob { path, .. } => locate(path, model_path),
        _ => None,
    };
    graph.definitions().filter_map(file).collect()
}

/// The file that a `BLOBFILE` names, unless that is outside `model_path`.
fn locate(name: &str, model_path: &Path) -> Option<PathBuf> {
    let relative = Path::new(name.strip_prefix("@model_path/")?);
    let stays_inside = relative.components().all(|part| matches!(part, Component::Normal(_)));
    stays_inside.then(|| model_path.join(relative))
}

fn read(name: &str, model_path: &Path) -> io::Result<Vec<u8>> {
    let Some(path) = locate(name, model_path) else {
        return Err(io::Error::other(format!(
            "the weight file {name:?} is outside the program's folder; use a path such as {:?}",
            blob::PATH
        )));
    };
    let bytes = fs::metadata(&path).and_then(|found| match found.is_file() {
        true => fs::read(&path),
        false => Err(io::Error::other("it is not a plain file")),
    });
    bytes.map_err(|error| {
        let message = format!("cannot read the weight file {path:?}: {error}; put it there");
        io::Error::new(error.kind(), message)
    })
}
