//! One answer on its way to a client. Text is held back while it could be a stop string or a tool call.

use std::ops::ControlFlow;
use std::sync::Arc;

use anetrain_text::{CallSyntax, ToolCall};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::{Finish, Generation, Result};

/// What the choices of one request share.
pub struct Rules {
    pub stops: Vec<String>,
    /// If the model may call tools: how it would, and the list of them.
    pub tools: Option<(CallSyntax, Value)>,
    /// The start of a call, which the prompt has already written for the model.
    pub forced: String,
    pub most_calls: usize,
}

pub enum Update {
    Text(String),
    End(Result<Ending>),
}

pub struct Ending {
    pub reason: &'static str,
    pub calls: Vec<ToolCall>,
    pub generation: Generation,
}

pub struct Choice {
    index: usize,
    rules: Arc<Rules>,
    held: String,
    has_met_stop: bool,
    /// The context bounds what one answer can put into it.
    updates: UnboundedSender<(usize, Update)>,
    _place: OwnedSemaphorePermit,
}

impl Choice {
    pub fn new(
        index: usize,
        rules: Arc<Rules>,
        updates: UnboundedSender<(usize, Update)>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            index,
            held: rules.forced.clone(),
            rules,
            has_met_stop: false,
            updates,
            _place: place,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.updates.is_closed()
    }

    /// Takes new text, and breaks at a stop string.
    pub fn push(&mut self, text: &str) -> ControlFlow<()> {
        self.held.push_str(text);
        let (held, Rules { stops, tools, .. }) = (&self.held, &*self.rules);
        if let Some(at) = stops.iter().filter_map(|stop| held.find(stop)).min() {
            self.held.truncate(at);
            self.has_met_stop = true;
            return ControlFlow::Break(());
        }
        let may_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&held[at..]));
        let stop = held.char_indices().map(|(at, _)| at).find(may_stop);
        let call = tools.as_ref().and_then(|(syntax, _)| syntax.possible_start(held));
        self.release(stop.into_iter().chain(call).min().unwrap_or(held.len()));
        ControlFlow::Continue(())
    }

    /// A stop string interrupts the batch's work on a choice, and is an end like a stop token.
    pub fn with_its_finish(&self, generation: Generation) -> Generation {
        Generation {
            finish: if self.has_met_stop { Finish::StopToken } else { generation.finish },
            ..generation
        }
    }

    pub fn end(mut self, generation: Result<Generation>) {
        let ending = generation.map(|generation| {
            let found = self
                .rules
                .tools
                .as_ref()
                .and_then(|(syntax, tools)| syntax.parse(&self.held, tools));
            let (text_bytes, mut calls) = found.unwrap_or((self.held.len(), Vec::new()));
            self.release(text_bytes);
            calls.truncate(self.rules.most_calls);
            let reason = match generation.finish == Finish::StopToken {
                false => "length",
                true if calls.is_empty() => "stop",
                true => "tool_calls",
            };
            Ending { reason, calls, generation }
        });
        self.send(Update::End(ending));
    }

    fn release(&mut self, bytes: usize) {
        if bytes > 0 {
            let text = self.held.drain(..bytes).collect();
            self.send(Update::Text(text));
        }
    }

    /// The engine notices a client that has left at its next step.
    fn send(&self, update: Update) {
        let _ = self.updates.send((self.index, update));
    }
}
