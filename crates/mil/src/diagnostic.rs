//! What a check says about a program.

use crate::{Rule, Severity, Span};

/// One place where a program breaks a rule.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{severity}[{}]: {message}; {}", .rule.id, .rule.remedy)]
pub struct Diagnostic {
    /// How sure it is that the program fails.
    pub severity: Severity,
    /// The rule, which holds the remedy.
    pub rule: &'static Rule,
    /// What is wrong, by name and by size.
    pub message: String,
    /// Where, if the program was parsed.
    pub span: Span,
}

impl Diagnostic {
    pub(crate) fn error(rule: &'static Rule, span: Span, message: impl Into<String>) -> Self {
        Self { severity: Severity::Error, rule, message: message.into(), span }
    }

    /// Whether the compiler refuses the program. An error may instead be one of wrong numbers.
    pub fn is_refusal(&self) -> bool {
        self.is_error() && !self.rule.is_silent()
    }

    /// Whether the program must not go to a driver.
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}
