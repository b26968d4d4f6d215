//! GGUF's keys for how a prompt starts, how a chat is written, and where generation stops.

use std::collections::BTreeMap;

use anetrain_text::{Chat, Conversation, Message, Tokenizer};

use super::container::Header;

/// llama.cpp stops at the token in each of these.
const STOP_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];

/// Adds the keys, and returns what the user should know.
pub(super) fn describe(header: &mut Header, tokenizer: &Tokenizer) -> Vec<String> {
    describe_templates(header, tokenizer);
    describe_start(header, tokenizer).into_iter().chain(describe_stops(header, tokenizer)).collect()
}

/// Every token that ends generation, the most needed first: the end of a text, which templates
/// know as `eos_token`, and then the end of a turn.
pub(super) fn stop_tokens(tokenizer: &Tokenizer) -> Vec<u32> {
    let end_of_turn = Chat::new(tokenizer).ok().and_then(|chat| chat.end_of_turn());
    let first = tokenizer.end().into_iter().chain(end_of_turn);
    let mut stops = Vec::new();
    for id in first.chain(tokenizer.stop_tokens().iter().copied()) {
        if !stops.contains(&id) {
            stops.push(id);
        }
    }
    stops
}

fn describe_stops(header: &mut Header, tokenizer: &Tokenizer) -> Option<String> {
    let mut stops = stop_tokens(tokenizer);
    if stops.is_empty() {
        // Left unnamed, it would be id 11, which is a comma in many vocabularies.
        stops.push(0);
    }
    STOP_KEYS.into_iter().zip(&stops).for_each(|(key, &id)| header.key(key, id));
    // Ollama's own engine reads this list in place of the second and third keys.
    let ids: Vec<_> = stops.iter().map(|&id| id as i32).collect();
    header.key("tokenizer.ggml.eos_token_ids", ids);
    let count = STOP_KEYS.len();
    let left_out: Vec<_> = stops.iter().skip(count).map(|&id| tokenizer.decode(&[id])).collect();
    let limit = format!("llama.cpp reads {count} stop tokens from a file");
    (!left_out.is_empty()).then(|| format!("{limit}, so it may run on past {left_out:?}."))
}

fn describe_start(header: &mut Header, tokenizer: &Tokenizer) -> Option<String> {
    let start = tokenizer.around()[0];
    // llama.cpp has one setting for texts and chats. A model with a template is there for chats, so
    // it gets no start token that its template does not write.
    let question = Conversation { messages: vec![Message::new("user", "?")], ..Default::default() };
    let prompt = Chat::new(tokenizer).and_then(|chat| chat.prompt(&question));
    let is_added =
        start.first().is_some_and(|id| prompt.map_or(true, |ids| ids.first() == Some(id)));
    header.key("tokenizer.ggml.bos_token_id", tokenizer.start().or(tokenizer.end()).unwrap_or(0));
    header.key("tokenizer.ggml.add_bos_token", is_added);
    // A tokenizer may end each whole text with a token, but a prompt is only the start of one.
    // llama.cpp aborts on a model that generates and has this set.
    header.key("tokenizer.ggml.add_eos_token", false);

    let missing = &start[usize::from(is_added)..];
    (!missing.is_empty()).then(|| {
        let missing = tokenizer.decode(missing);
        format!("In llama.cpp and Ollama, begin a prompt that is not a chat with {missing:?}.")
    })
}

/// The keys are those that llama.cpp's `gguf` package writes.
fn describe_templates(header: &mut Header, tokenizer: &Tokenizer) {
    let spelt = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    // llama.cpp refuses a file that has a key twice, so names that are spelt alike become one.
    let mut named: BTreeMap<_, _> =
        tokenizer.chat_templates().map(|(name, source)| (spelt(name), source)).collect();
    if let Some(source) = named.remove("default") {
        header.key("tokenizer.chat_template", source);
    }
    for (name, &source) in &named {
        header.key(&format!("tokenizer.chat_template.{name}"), source);
    }
    if !named.is_empty() {
        let names: Vec<_> = named.keys().map(String::as_str).collect();
        header.key("tokenizer.chat_templates", names);
    }
}
