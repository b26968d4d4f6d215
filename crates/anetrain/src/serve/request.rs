//! A request's body, checked and made into prompts.

use std::ops::RangeInclusive;

use anetrain_text::Message;
use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Service;
use super::choice::Rules;
use super::refusal::Refusal;
use crate::generate::Request;
use crate::{Prompt, Prompter};

/// The most answers to one request: its prompts times `n`.
const MOST_CHOICES: usize = 32;
const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;
/// A longer prompt is refused before it is tokenized, which takes a hundred times its size in memory.
const MOST_BYTES_A_TOKEN: usize = 32;
/// OpenAI's default for a plain completion. A chat's answer may fill the context.
const COMPLETION_TOKENS: usize = 16;

type Checked<T> = Result<T, Refusal>;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Completions,
    Chat,
}

/// What a client asks for.
pub struct Order {
    /// One for each choice. Those of one prompt are neighbours.
    pub requests: Vec<Request>,
    pub choices_a_prompt: usize,
    pub rules: Rules,
    pub streams: bool,
    pub streams_usage: bool,
}

/// The fields that have not been read yet. A null is a field that is not there.
struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
        expected: &str,
    ) -> Checked<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value)
            .map_err(|_| Refusal::invalid(name, format!("{name} must be {expected}")))
    }

    fn number(&mut self, name: &'static str, range: RangeInclusive<f64>) -> Checked<Option<f64>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        match self.take(name, &expected)? {
            Some(number) if !range.contains(&number) => {
                Err(Refusal::invalid(name, format!("{name} must be {expected}")))
            }
            number => Ok(number),
        }
    }

    fn count(&mut self, name: &'static str) -> Checked<Option<usize>> {
        Ok(self.take(name, "a whole number of at least 1")?.map(std::num::NonZeroUsize::get))
    }

    /// Refuses what would change the answer, unless it has the value that changes nothing.
    fn refuse_unsupported(&self) -> Checked<()> {
        let unsupported = [
            ("logprobs", json!(false)),
            ("top_logprobs", json!(0)),
            ("logit_bias", json!({})),
            ("echo", json!(false)),
            ("suffix", json!("")),
            ("best_of", json!(1)),
            ("response_format", json!({ "type": "text" })),
            ("functions", json!([])),
            ("modalities", json!(["text"])),
        ];
        let is_set = |(name, idle): &&(&str, Value)| {
            self.0.get(*name).is_some_and(|it| !it.is_null() && it != idle)
        };
        unsupported.iter().find(is_set).map_or(Ok(()), |(name, _)| {
            Err(Refusal::invalid(
                name,
                format!("this server does not support {name}; leave it out"),
            )
            .with_code("unsupported_parameter"))
        })
    }

    fn stops(&mut self) -> Checked<Vec<String>> {
        let expected =
            format!("a text or up to {MOST_STOPS} texts, each of up to {LONGEST_STOP} bytes");
        if let Some(one @ Value::String(_)) = self.0.get_mut("stop") {
            *one = json!([one]);
        }
        let mut stops: Vec<String> = self.take("stop", &expected)?.unwrap_or_default();
        if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
            return Err(Refusal::invalid("stop", format!("stop must be {expected}")));
        }
        stops.retain(|stop| !stop.is_empty());
        Ok(stops)
    }
}

impl Service {
    pub fn read(&self, endpoint: Endpoint, body: &[u8]) -> Checked<Order> {
        let mut fields = serde_json::from_slice(body).map(Fields).map_err(|cause| {
            Refusal::new(
                StatusCode::BAD_REQUEST,
                "invalid_json",
                format!("the body must be a JSON object: {cause}"),
            )
        })?;
        fields.refuse_unsupported()?;
        let mut options = self.defaults.clone();
        options.temperature =
            fields.number("temperature", 0.0..=2.0)?.unwrap_or(options.temperature);
        options.top_p = fields.number("top_p", 0.0..=1.0)?.unwrap_or(options.top_p);
        // Other servers' clients say "no limit" with -1.
        options.top_k =
            fields.take::<i64>("top_k", "a whole number")?.map_or(0, |k| k.max(0) as usize);
        options.seed = fields
            .take::<i128>("seed", "a whole number")?
            .map_or_else(rand::random, |seed| seed as u64);
        let most = fields.count("max_completion_tokens")?.or(fields.count("max_tokens")?);
        options.max_tokens =
            most.unwrap_or(if endpoint == Endpoint::Chat { usize::MAX } else { COMPLETION_TOKENS });
        let presence = fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        let frequency = fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        let choices_a_prompt = fields.count("n")?.unwrap_or(1);
        let streams = fields.take("stream", "true or false")?.unwrap_or(false);
        let stream_options: Map<_, _> =
            fields.take("stream_options", "an object")?.unwrap_or_default();

        let mut rules = Rules {
            stops: fields.stops()?,
            tools: None,
            forced: String::new(),
            most_calls: usize::MAX,
        };
        let prompts = match endpoint {
            Endpoint::Completions => self.prompts(&mut fields)?,
            Endpoint::Chat => vec![self.chat(&mut fields, &mut rules)?],
        };
        if prompts.len().saturating_mul(choices_a_prompt) > MOST_CHOICES {
            return Err(too_many("n"));
        }
        let repeated = prompts.into_iter().flat_map(|prompt| vec![prompt; choices_a_prompt]);
        let request = |(number, prompt)| -> Checked<Request> {
            let mut request = Request::new(prompt, &options, number)?;
            request.sampler.penalize_repeats(presence as f32, frequency as f32);
            request
                .shown_markers
                .extend(rules.tools.iter().flat_map(|(syntax, _)| &syntax.markers));
            Ok(request)
        };
        let requests = (0..).zip(repeated).map(request).collect::<Checked<_>>()?;
        let streams_usage = stream_options.get("include_usage") == Some(&Value::Bool(true));
        Ok(Order { requests, choices_a_prompt, rules, streams, streams_usage })
    }

    fn prompts(&self, fields: &mut Fields) -> Checked<Vec<Prompt>> {
        let mistyped = || {
            Refusal::invalid(
                "prompt",
                "prompt must be a text, a list of token ids, or a list of either",
            )
        };
        let all = match fields.0.remove("prompt").unwrap_or_default() {
            Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => {
                several
            }
            one => vec![one],
        };
        if all.len() > MOST_CHOICES {
            return Err(too_many("prompt"));
        }
        let prompt = |value: Value| match value {
            Value::String(text) => self.tokenized("prompt", &text, Prompter::text),
            ids => self.checked(
                "prompt",
                serde_json::from_value::<Vec<u32>>(ids).map_err(|_| mistyped())?.into(),
            ),
        };
        all.into_iter().map(prompt).collect()
    }

    fn chat(&self, fields: &mut Fields, rules: &mut Rules) -> Checked<Prompt> {
        let messages: Vec<Map<_, _>> =
            fields.take("messages", "a list of messages")?.unwrap_or_default();
        let mut tools: Vec<Map<_, _>> =
            fields.take("tools", "a list of tools")?.unwrap_or_default();
        let choice = fields.0.remove("tool_choice").unwrap_or_default();
        if choice == "none" {
            tools.clear();
        }
        if fields.take("parallel_tool_calls", "true or false")? == Some(false) {
            rules.most_calls = 1;
        }
        let arguments = fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
        let unfit = |cause: &dyn std::fmt::Display| Refusal::invalid("messages", cause);
        let mut chat =
            anetrain_data::conversation(json!(messages), json!(tools)).map_err(|it| unfit(&it))?;
        chat.arguments = arguments;
        // OpenAI's newer name for the role, which few templates know.
        for message in chat.messages.iter_mut().filter(|message| message.role() == "developer") {
            message.fields.insert("role".into(), "system".into());
        }
        let system = self.system.as_deref().filter(|_| chat.messages[0].role() != "system");
        chat.messages.splice(..0, system.map(|text| Message::new("system", text)));

        let template = self.prompter.template().map_err(|it| unfit(&it))?;
        if let Some(tools) = &chat.tools {
            let syntax =
                template.call_syntax().map_err(|cause| Refusal::invalid("tools", cause))?;
            rules.tools = Some((syntax.clone(), tools.clone()));
        }
        rules.forced = forced_call(&choice, rules)?;
        let text = template.prompt_text(&chat).map_err(|it| unfit(&it))? + &rules.forced;
        self.tokenized("messages", &text, Prompter::rendered_chat)
    }

    fn tokenized(
        &self,
        param: &'static str,
        text: &str,
        encode: fn(&Prompter, &str) -> crate::Result<Prompt>,
    ) -> Checked<Prompt> {
        if text.len() > MOST_BYTES_A_TOKEN * self.context {
            return Err(self.too_long(param, text.len(), "bytes"));
        }
        self.checked(
            param,
            encode(&self.prompter, text).map_err(|cause| Refusal::invalid(param, cause))?,
        )
    }

    fn checked(&self, param: &'static str, prompt: Prompt) -> Checked<Prompt> {
        if prompt.ids().len() >= self.context {
            return Err(self.too_long(param, prompt.ids().len(), "tokens"));
        }
        prompt
            .check(self.vocabulary, self.context)
            .map_err(|cause| Refusal::invalid(param, cause))?;
        Ok(prompt)
    }

    fn too_long(&self, param: &'static str, length: usize, unit: &str) -> Refusal {
        let message = format!(
            "the prompt has {length} {unit}, which leaves no room in a context of {} tokens; shorten it, or start \
             the server with a larger --context",
            self.context
        );
        Refusal::invalid(param, message).with_code("context_length_exceeded")
    }
}

fn too_many(param: &'static str) -> Refusal {
    Refusal::invalid(
        param,
        format!("a request may ask for {MOST_CHOICES} answers in all; split it"),
    )
}

/// The text that makes the model call a tool, if `choice` says that it must.
fn forced_call(choice: &Value, rules: &Rules) -> Checked<String> {
    let refuse = |message: &str| Err(Refusal::invalid("tool_choice", message));
    if choice.is_null() || choice == "auto" || choice == "none" {
        return Ok(String::new());
    }
    let Some((syntax, tools)) = &rules.tools else { return refuse("tool_choice needs tools") };
    let mut names =
        tools.as_array().into_iter().flatten().filter_map(|tool| tool["function"]["name"].as_str());
    match choice["function"]["name"].as_str() {
        None if choice == "required" => Ok(syntax.opening(None)),
        Some(name) if names.any(|offered| offered == name) => Ok(syntax.opening(Some(name))),
        _ => refuse("tool_choice must be none, auto, required, or one of the functions in tools"),
    }
}
