//! Which split a file belongs to, by the names that the `datasets` library goes by.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub const TRAIN: &str = "train";
pub const VALID: &str = "valid";
pub const TEST: &str = "test";

/// Held-out splits come first: a name that could mean two splits must not train.
const KEYWORDS: [(&str, &[&str]); 3] = [
    (TEST, &["test", "testing", "eval", "evaluation"]),
    (VALID, &["valid", "validation", "val", "dev"]),
    (TRAIN, &["train", "training"]),
];

/// Files by the name of their split.
pub type Splits = BTreeMap<String, Vec<PathBuf>>;

/// The usual name of the split that a user or a file calls `name`.
pub fn canonical(name: &str) -> String {
    let known = KEYWORDS.iter().find(|(_, words)| words.contains(&&*name.to_lowercase()));
    known.map_or(name, |(split, _)| split).into()
}

/// Sorts relative paths into splits. Also returns the files that belong to none.
pub fn sort(files: Vec<PathBuf>) -> (Splits, Vec<PathBuf>) {
    let is_sharded = files.iter().any(|file| shard_of(file).is_some());
    let (mut splits, mut unnamed) = (Splits::new(), Vec::new());
    for file in files {
        let split = if is_sharded { shard_of(&file) } else { split_of(&file).map(String::from) };
        match split {
            Some(split) => splits.entry(split).or_default().push(file),
            None => unnamed.push(file),
        }
    }
    if !is_sharded && !splits.contains_key(TRAIN) && !unnamed.is_empty() {
        splits.insert(TRAIN.into(), std::mem::take(&mut unnamed));
    }
    (splits, unnamed)
}

/// The split of `data/NAME-00000-of-00001.*`, as the hub writes it. It may have any name.
fn shard_of(file: &Path) -> Option<String> {
    let name = file.strip_prefix("data").ok()?.to_str().filter(|name| !name.contains('/'))?;
    let (start, count) = name.split_once("-of-")?;
    let (split, number) = start.rsplit_once('-')?;
    let is_number = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count() == 5;
    (is_number(number) && is_number(count)).then(|| canonical(split))
}

fn split_of(file: &Path) -> Option<&'static str> {
    let folders = file.parent().into_iter().flatten().map(|name| name.to_string_lossy());
    let folders: Vec<_> = folders.map(|name| name.to_lowercase()).collect();
    let exactly = |name: &String| KEYWORDS.iter().find(|(_, words)| words.contains(&&**name));
    if let Some((split, _)) = folders.iter().find_map(exactly) {
        return Some(split);
    }
    // A folder such as `train_test_split` says nothing about the files in it.
    let of_folders = folders.iter().map(|name| mentioned(name)).filter(|splits| splits.len() == 1);
    let name = file.file_name()?.to_string_lossy().to_lowercase();
    let all: Vec<_> = of_folders.flatten().chain(mentioned(&name)).collect();
    KEYWORDS.iter().map(|(split, _)| *split).find(|split| all.contains(split))
}

/// The splits whose keywords stand as words in `name`.
fn mentioned(name: &str) -> Vec<&'static str> {
    let words = name.split(|c: char| "-._ ".contains(c) || c.is_ascii_digit());
    let is_mentioned = |keywords: &[&str]| words.clone().any(|word| keywords.contains(&word));
    KEYWORDS.iter().filter(|(_, words)| is_mentioned(words)).map(|(split, _)| *split).collect()
}
