//! The Modelfile with which Ollama writes a model's prompts as they were trained.
//!
//! Ollama does not run the chat template in a GGUF file. It takes the most similar of its own, which
//! may lack the default system message, or else none at all.

use std::io::ErrorKind;
use std::path::Path;

use anetrain_disk as disk;
use anetrain_text::{Chat, Tokenizer};
use xxhash_rust::xxh3::xxh3_64;

use super::{go_template, prompting};
use crate::Result;

/// The first line, which ends with a hash of the rest. A file that has been edited is thus the
/// user's own.
const MARK: &str = "# Written by anetrain, which replaces this file unless you edit it. ";

/// Writes `GGUF.Modelfile` if the tokenizer has a chat template, and returns what the user should
/// know about it.
pub(super) fn write(gguf: &Path, tokenizer: Option<&Tokenizer>) -> Result<Vec<String>> {
    let path = gguf.with_added_extension("Modelfile");
    let tokenizer = tokenizer.filter(|tokenizer| tokenizer.chat_template().is_some());
    let exists = !path.symlink_metadata().is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
    if exists && !is_ours(&path) {
        let notice = format!(
            "{} is not as an export left it, so it is kept; remove it and export again for a \
             Modelfile that fits this model.",
            path.display()
        );
        return Ok(tokenizer.map(|_| notice).into_iter().collect());
    }
    if exists {
        // It was for the model that has just been replaced.
        std::fs::remove_file(&path).map_err(disk::Error::writing(&path))?;
    }
    let Some(tokenizer) = tokenizer else { return Ok(Vec::new()) };
    let (body, limits) = match compose(gguf, tokenizer) {
        Ok(composed) => composed,
        Err(cause) => {
            return Ok(vec![format!(
                "There is no Modelfile, so Ollama would not write prompts as they were trained: \
                 {cause}. llama.cpp runs the chat template itself."
            )]);
        }
    };
    disk::replace_file(&path, |file| file.put(signed(&body).as_bytes()))?;
    let usage = format!(
        "For Ollama, use `ollama create NAME -f {}`, which keeps the prompt as it was trained.",
        path.display()
    );
    Ok(std::iter::once(usage).chain(limits).collect())
}

fn signed(body: &str) -> String {
    format!("{MARK}{:016x}\n{body}", xxh3_64(body.as_bytes()))
}

fn is_ours(path: &Path) -> bool {
    let is_signed =
        |text: String| text.split_once('\n').is_some_and(|(_, body)| text == signed(body));
    disk::read_text(path).is_ok_and(is_signed)
}

/// The file without its first line, and what it cannot do; or else why there can be none.
fn compose(gguf: &Path, tokenizer: &Tokenizer) -> Result<(String, Vec<String>), String> {
    let name = gguf.file_name().and_then(|name| name.to_str()).filter(|name| is_plain(name));
    let name = name.ok_or("a Modelfile cannot spell the name of this file")?;
    let chat = Chat::new(tokenizer).map_err(|error| error.to_string())?;
    // Ollama adds the start token itself.
    let start = tokenizer.decode(tokenizer.around()[0].get(..1).unwrap_or_default());
    let template = go_template::translate(&chat, &start)?;

    let mut body = format!("FROM ./{name}\nTEMPLATE \"\"\"{}\"\"\"\n", template.source);
    // The GGUF file names the stop tokens too, so one that cannot be spelt here still stops.
    let stops = prompting::stop_tokens(tokenizer).into_iter();
    let stops = stops.filter(|&id| tokenizer.is_special(id)).map(|id| tokenizer.decode(&[id]));
    body.extend(
        stops.filter(|text| is_plain(text)).map(|text| format!("PARAMETER stop \"{text}\"\n")),
    );

    let mentions_tools = tokenizer.chat_templates().any(|(_, source)| source.contains("tools"));
    let no_system = "The chat template has no system message, so Ollama leaves one out.";
    let no_tools =
        "The Modelfile is for chats without tools, so Ollama refuses a request with tools.";
    let limits = [(!template.has_system).then_some(no_system), mentions_tools.then_some(no_tools)];
    Ok((body, limits.into_iter().flatten().map(String::from).collect()))
}

/// Whether Ollama reads `text` back as it is. Its parser has no escapes, and drops what it cannot
/// print.
fn is_plain(text: &str) -> bool {
    let is_kept = |c: char| c == ' ' || !(c.is_control() || c.is_whitespace() || c == '"');
    !text.is_empty() && text.trim() == text && text.chars().all(is_kept)
}
