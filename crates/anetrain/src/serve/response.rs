//! Answers in OpenAI's JSON, whole or as a stream of events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{SystemTime, UNIX_EPOCH};

use anetrain_text::ToolCall;
use hyper::body::{Body, Bytes, Frame};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::choice::{Ending, Update};
use super::refusal::Refusal;
use super::request::{Endpoint, Order};

/// The answer to one request, as its choices are written. Dropping it abandons them.
pub struct Reply {
    endpoint: Endpoint,
    /// The fields that the answer and each of its events start with.
    head: Value,
    updates: UnboundedReceiver<(usize, Update)>,
    choices_a_prompt: usize,
    streams_usage: bool,
    /// For each choice: whether a stream has begun it.
    begun: Vec<bool>,
    unfinished: usize,
    usage: Usage,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl Reply {
    pub fn new(
        endpoint: Endpoint,
        model: &str,
        order: &Order,
        updates: UnboundedReceiver<(usize, Update)>,
    ) -> Self {
        let (prefix, object) = match endpoint {
            Endpoint::Completions => ("cmpl", "text_completion"),
            Endpoint::Chat if order.streams => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
        };
        let (id, created) = (format!("{prefix}-{}", random_letters(24)), now());
        Self {
            head: json!({ "id": id, "object": object, "created": created, "model": model }),
            choices_a_prompt: order.choices_a_prompt,
            streams_usage: order.streams_usage,
            begun: vec![false; order.requests.len()],
            unfinished: order.requests.len(),
            usage: Usage::default(),
            endpoint,
            updates,
        }
    }

    /// Waits for all choices.
    pub async fn whole(mut self) -> Result<Value, Refusal> {
        let (mut texts, mut choices) =
            (vec![String::new(); self.unfinished], vec![Value::Null; self.unfinished]);
        while self.unfinished > 0 {
            match self.updates.recv().await.ok_or_else(stopping)? {
                (index, Update::Text(text)) => texts[index] += &text,
                (index, Update::End(ending)) => {
                    let Ending { reason, calls, .. } = self.count(index, ending?);
                    let text = std::mem::take(&mut texts[index]);
                    let mut message = json!({ "role": "assistant", "content": text });
                    if !calls.is_empty() {
                        message["content"] = json!((!text.is_empty()).then_some(&text));
                        message["tool_calls"] = calls_as_json(calls);
                    }
                    choices[index] = self.choice(index, &text, ("message", message), Some(reason));
                }
            }
        }
        Ok(self.with(choices, true))
    }

    /// A prompt counts once, however many choices it has.
    fn count(&mut self, index: usize, ending: Ending) -> Ending {
        self.unfinished -= 1;
        self.usage.completion += ending.generation.token_ids.len();
        if index.is_multiple_of(self.choices_a_prompt) {
            self.usage.prompt += ending.generation.prompt_tokens;
            self.usage.cached += ending.generation.cached_tokens;
        }
        ending
    }

    /// A completion has `text`, and a chat the other field.
    fn choice(
        &self,
        index: usize,
        text: &str,
        in_a_chat: (&str, Value),
        reason: Option<&str>,
    ) -> Value {
        let (key, value) =
            if self.endpoint == Endpoint::Chat { in_a_chat } else { ("text", text.into()) };
        json!({ "index": index, key: value, "logprobs": null, "finish_reason": reason })
    }

    fn with(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let (mut all, Usage { prompt, cached, completion }) = (self.head.clone(), &self.usage);
        all["choices"] = choices.into();
        if has_usage {
            all["usage"] = json!({
                "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
                "prompt_tokens_details": { "cached_tokens": cached },
            });
        }
        all
    }

    /// The events of a stream that an update gives.
    fn events(&mut self, index: usize, update: Update) -> Result<Vec<Value>, Refusal> {
        let mut deltas = Vec::new();
        if !std::mem::replace(&mut self.begun[index], true) && self.endpoint == Endpoint::Chat {
            deltas.push((json!({ "role": "assistant", "content": "" }), None));
        }
        match update {
            Update::Text(text) => deltas.push((json!({ "content": text }), None)),
            Update::End(ending) => {
                let Ending { reason, calls, .. } = self.count(index, ending?);
                if !calls.is_empty() {
                    deltas.push((json!({ "tool_calls": calls_as_json(calls) }), None));
                }
                deltas.push((json!({}), Some(reason)));
            }
        }
        let event = |(delta, reason): (Value, _)| {
            let text = delta["content"].as_str().unwrap_or_default().to_owned();
            self.with(vec![self.choice(index, &text, ("delta", delta), reason)], false)
        };
        let usage =
            (self.unfinished == 0 && self.streams_usage).then(|| self.with(Vec::new(), true));
        Ok(deltas.into_iter().map(event).chain(usage).collect())
    }
}

/// As server-sent events. A failure midway is the last of them.
impl Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.unfinished == 0 {
            return Poll::Ready(None);
        }
        let update = ready!(self.updates.poll_recv(context)).ok_or_else(stopping);
        let events = update.and_then(|(index, update)| self.events(index, update)).unwrap_or_else(
            |refusal| {
                self.unfinished = 0;
                vec![refusal.to_json()]
            },
        );
        let end = (self.unfinished == 0).then(|| "[DONE]".to_owned());
        // A client may split lines at any of Unicode's separators, which this form escapes.
        let lines = events.iter().map(anetrain_events::printable_json).chain(end);
        Poll::Ready(Some(Ok(Frame::data(
            lines.map(|line| format!("data: {line}\n\n")).collect::<String>().into(),
        ))))
    }
}

fn calls_as_json(calls: Vec<ToolCall>) -> Value {
    let call = |(index, ToolCall { name, arguments }): (usize, _)| {
        let function = json!({ "name": name, "arguments": Value::Object(arguments).to_string() });
        // Mistral's templates insist on nine letters or digits, when the id comes back in a later request.
        json!({ "index": index, "id": random_letters(9), "type": "function", "function": function })
    };
    calls.into_iter().enumerate().map(call).collect()
}

pub fn model_as_json(name: &str) -> Value {
    json!({ "id": name, "object": "model", "created": now(), "owned_by": "anetrain" })
}

pub fn stopping() -> Refusal {
    Refusal::new(hyper::StatusCode::SERVICE_UNAVAILABLE, "server_error", "the server is stopping")
}

fn random_letters(count: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), count)
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
