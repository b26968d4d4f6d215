//! Hides the absolute paths outside `/System`, since the system's errors name the user's folders.

use std::path::Path;

use serde_json::Value;

/// `text` with `<path>` in place of each private path.
pub fn without_paths(text: &str, home: Option<&Path>) -> String {
    // A home folder may have spaces in its name, which would end a path early.
    let home = home.and_then(Path::to_str).filter(|home| home.contains(' '));
    let text = home.map_or_else(|| text.into(), |home| text.replace(home, "/home"));
    let ends_word = |c: char| c.is_whitespace() || "\"'`()=,".contains(c);
    let hide = |piece: &str| match private_path(piece.trim_end_matches(ends_word)) {
        Some(path) => piece.replacen(path, "<path>", 1),
        None => piece.into(),
    };
    text.split_inclusive(ends_word).map(hide).collect()
}

/// The end of `word` that is a private path, which may follow a mark such as `:` or `[`.
fn private_path(word: &str) -> Option<&str> {
    let mut slashes = word.match_indices('/').map(|(at, _)| word.split_at(at));
    let (_, path) = slashes.find(|(before, _)| !before.ends_with(char::is_alphanumeric))?;
    let from_root = path.trim_start_matches('/');
    (!from_root.is_empty() && !from_root.starts_with("System/")).then_some(path)
}

/// Hides them in each string of `json`. In its text, an escape such as `\n` would disguise a path.
pub fn hide_paths(json: &mut Value, home: Option<&Path>) {
    match json {
        Value::String(text) => *text = without_paths(text, home),
        Value::Array(items) => items.iter_mut().for_each(|item| hide_paths(item, home)),
        Value::Object(fields) => fields.values_mut().for_each(|field| hide_paths(field, home)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn private_paths_are_hidden_in_text_and_in_json() {
        let home = Some(Path::new("/Users/A B"));
        let public = "(/System/Library/X) file:///System/X 1 / 2 a/b/c @model_path/w.bin";
        for (error, hidden) in [
            ("at \"/var/folders/x1/T/AB\", then", "at \"<path>\", then"),
            ("URL=file:///Users/A B/run", "URL=file:<path>"),
            ("cannot open\n/Users/c/run", "cannot open\n<path>"),
            ("path:/Users/c/run [/Users/c/run", "path:<path> [<path>"),
            (public, public),
        ] {
            assert_eq!(without_paths(error, home), hidden);
            let mut report = json!({"probes": [{"detail": error}]});
            hide_paths(&mut report, home);
            assert_eq!(report, json!({"probes": [{"detail": hidden}]}));
        }
    }
}
