//! A failed request, in OpenAI's form.

use std::fmt::Display;

use hyper::StatusCode;
use serde_json::{Value, json};

use crate::Error;

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
    /// The request's field that is at fault.
    param: Option<&'static str>,
    code: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: Some(code) }
    }

    pub fn invalid(param: &'static str, message: impl Display) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: message.to_string(),
            param: Some(param),
            code: None,
        }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

/// A request has been checked by the time that it can fail like this, so the fault is not the client's.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", error)
    }
}
